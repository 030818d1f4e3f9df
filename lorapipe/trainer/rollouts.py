"""Sampling for an objective, and having the user's functions score the samples."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from lorapipe.config import Config
from lorapipe.core.batch import Row
from lorapipe.core.seeds import derive_seed
from lorapipe.dataloader import RowSet
from lorapipe.dataloader.prompts import PromptEncoder
from lorapipe.distributed.context import RankContext
from lorapipe.distributed.ranks import Ranks
from lorapipe.errors import StepAbandoned
from lorapipe.generation import Decoder, Reply
from lorapipe.objectives.policy import Completion, Rewards
from lorapipe.rewards.functions import RewardBatch, RewardFunctions


@contextmanager
def open_rewards(config: Config, context: RankContext) -> Iterator[RewardFunctions | None]:
    """Collective. Only rank 0 has them, and only if the objective needs any."""
    with ExitStack() as stack:
        functions = None
        with context.ranks.sync_errors():
            if (settings := config.objective.reward_settings) and context.ranks.is_main:
                functions = stack.enter_context(RewardFunctions(settings, context.progress, context.stop_requested))
        yield functions


def check_columns(rewards: RewardFunctions | None, sets: Iterable[RowSet], ranks: Ranks) -> None:
    """Collective."""
    with ranks.sync_errors():
        if rewards:
            rewards.check_columns(reward_columns(sets))


def reward_columns(sets: Iterable[RowSet]) -> list[str]:
    """Those of all datasets. A row that lacks one has None there."""
    names = {name for rows in sets for selection in rows.selections for name in selection.store.report.columns}
    return sorted(names - {"prompt", "completion", "completion_ids", "prompts", "completions"})


@dataclass(frozen=True)
class Rollouts:
    """Every method is collective. A request to stop does not wait for them, and raises `StepAbandoned`."""

    config: Config
    decoder: Decoder
    prompts: PromptEncoder
    rewards: RewardFunctions | None
    columns: Sequence[str]
    total_steps: int
    context: RankContext

    def sample(self, rows: Sequence[Row], lengths: Sequence[int], count: int, step: int) -> list[list[Reply]]:
        groups, copies = [], Counter[int]()
        for row, length in zip(rows, lengths, strict=True):
            prompt = self.prompts.to_continue(row.sequences[0].input_ids[:length].tolist(), self.config.sampled_tokens)
            # By what the row is and not where it stands, so that the cut into micro-batches plays no part.
            number = derive_seed(row.dataset, row.index)
            copies[number] += count
            samples = range(copies[number] - count, copies[number])
            identity = {"seed": self.config.seed, "row": number, "step": step}
            groups.append([Reply(prompt, self.prompts.tokenizer, sample=sample, **identity) for sample in samples])
        replies = [reply for group in groups for reply in group if not reply.is_finished]
        for _ in self.decoder.stream(replies, self.context.stop_requested):
            pass
        if not all(reply.is_finished for reply in replies):
            raise StepAbandoned
        return groups

    def reward(self, rows: Sequence[Row], groups: Sequence[Sequence[Completion]], steps_done: int) -> Rewards:
        def score() -> Rewards:
            assert self.rewards, "The objective has no reward_settings."
            pairs = [(row, completion) for row, group in zip(rows, groups, strict=True) for completion in group]
            keywords = {name: [row.values["columns"].get(name) for row, _ in pairs] for name in self.columns}
            keywords |= {
                "prompts": [row.values["prompt"] for row, _ in pairs],
                "completions": [_in_the_form_of(row.values["prompt"], each.text) for row, each in pairs],
                "completion_ids": [each.ids for _, each in pairs],
            }
            state = {"global_step": steps_done, "max_steps": self.total_steps}
            return self.rewards(RewardBatch(keywords, [row.name for row, _ in pairs]), state)

        return self.context.ranks.run_on_rank0(score)


def _in_the_form_of(prompt: Any, text: str) -> Any:
    return text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
