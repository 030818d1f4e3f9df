"""Group relative policy optimization (Shao et al., 2024), with one update on each step's own samples."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, FiniteFloat, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from lorapipe.core.key_marks import OnResume
from lorapipe.objectives.base import Loss, Objective, RowKind
from lorapipe.objectives.policy import Completion, Experience, Policy, RewardSettings, Shown, length_metrics
from lorapipe.objectives.scores import SequenceScores

if TYPE_CHECKING:
    from lorapipe.core.batch import Row


class GRPO(Objective):
    rows = RowKind.PROMPTS

    rewards: tuple[str, ...] = Field(min_length=1)
    """GRPO's [reward functions](reinforcement.md#reward-functions), each as `'file.py:function'`."""
    reward_weights: tuple[FiniteFloat, ...] | None = None
    """A reward is the sum of the functions' results, times these. Default: 1 each."""
    reward_timeout_seconds: Annotated[PositiveFloat, OnResume.FREE] = 600
    """How long a reward function may take over one step's samples."""
    num_generations: Annotated[int, OnResume.RECIPE] = Field(default=8, ge=2)
    """The samples that GRPO draws for each prompt."""
    eval_num_generations: PositiveInt = 1
    """The same in an eval."""
    grpo_beta: Annotated[NonNegativeFloat, OnResume.RECIPE] = 0
    """The weight of GRPO's KL term, which holds the model to the one that it started as."""

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if self.reward_weights is not None and len(self.reward_weights) != len(self.rewards):
            raise ValueError(f"rl.reward_weights needs one entry for each of the {len(self.rewards)} rl.rewards.")
        return self

    @property
    def needs_reference(self) -> bool:  # type: ignore[override]
        return self.grpo_beta > 0

    @property
    def samples_per_row(self) -> int:
        return self.num_generations

    @property
    def reward_settings(self) -> RewardSettings:
        return RewardSettings(self.rewards, self.reward_timeout_seconds)

    @property
    def logit_scale(self) -> float:
        return 1 / self._sampling_temperature

    def collect_experience(self, rows: Sequence["Row"], policy: Policy) -> Experience:
        size = self.eval_num_generations if policy.is_eval else self.num_generations
        groups = policy.sample(rows, [len(row.sequences[0]) for row in rows], size)
        scored = policy.reward(rows, groups)
        rewards = [self._total(results) for results in zip(*scored.by_function.values(), strict=True)]
        completions = [completion for group in groups for completion in group]
        scalars = scored.metrics | _describe(rewards, scored.by_function) | length_metrics(completions)
        shown = [Shown(each, {"reward": rewards[n], **scored.about(n)}) for n, each in enumerate(completions)]
        if policy.is_eval:  # The best eval is the one with the lowest loss, so the reward is negated.
            loss = {"loss": -scalars["reward"]} if "reward" in scalars else {}
            return Experience([[] for _ in rows], scalars=scalars | loss)

        advantages = [group_advantages(rewards[start : start + size]) for start in range(0, len(rewards), size)]
        scalars["no_spread_share"] = fmean(not any(own) for own in advantages)
        trains_all = self.needs_reference or policy.has_other_loss
        trained = [
            [_as_row(row, *each) for each in zip(group, own, strict=True)] if any(own) or trains_all else []
            for row, group, own in zip(rows, groups, advantages, strict=True)
        ]
        return Experience(trained, sum(len(each.ids) for each in completions), scalars, shown[:size])

    def loss(self, scores: SequenceScores) -> Loss:
        log_probs = scores.token_log_probs
        # The ratio to the policy that sampled is one, and only its gradient matters.
        losses = -scores.token_values("advantage") * (log_probs - log_probs.detach()).exp()
        metrics = {"sampling_gap": (log_probs - scores.token_values("sampled_log_probs")).abs()}
        if self.needs_reference:
            log_ratios = scores.reference_token_log_probs - log_probs
            metrics["kl"] = log_ratios.expm1() - log_ratios
            losses = losses + self.grpo_beta * metrics["kl"]
        return Loss(losses, metrics)

    def _total(self, results: Sequence[float | None]) -> float | None:
        """A function gives None for a sample that it does not judge."""
        weights = self.reward_weights or [1.0] * len(results)
        terms = [weight * result for weight, result in zip(weights, results, strict=True) if result is not None]
        return math.fsum(terms) if terms else None


def group_advantages(rewards: Sequence[float | None]) -> list[float]:
    known = [reward for reward in rewards if reward is not None]
    if len(set(known)) < 2:
        return [0.0] * len(rewards)
    mean, deviation = fmean(known), stdev(known)
    return [0.0 if reward is None else (reward - mean) / (deviation + 1e-4) for reward in rewards]


def _as_row(prompt: "Row", completion: Completion, advantage: float) -> "Row":
    sequence = prompt.sequences[0]
    values = {"advantage": advantage, "sampled_log_probs": completion.log_probs}
    return replace(prompt, sequences=(sequence.continued(len(sequence), completion.ids),), values=values)


def _describe(rewards: list[float | None], by_function: dict[str, list[float | None]]) -> dict[str, float]:
    series = {"reward": rewards} | {f"rewards/{name}": results for name, results in by_function.items()}
    known = {name: [each for each in results if each is not None] for name, results in series.items()}
    return {
        **{name: fmean(results) for name, results in known.items() if results},
        "reward_std": stdev(known["reward"]) if len(known["reward"]) > 1 else 0.0,
    }
