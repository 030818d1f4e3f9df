"""From the loader's micro-batches to those that are trained or evaluated, by way of the objective."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import chain, islice

from torch import Tensor

from lorapipe.config import Config
from lorapipe.core.batch import MicroBatch, Row, regrouped
from lorapipe.core.stages import Predictions
from lorapipe.core.state import Metrics, Sample
from lorapipe.distributed.ranks import Ranks
from lorapipe.engine import ForwardEngine
from lorapipe.objectives.policy import Completion, Experience, Rewards
from lorapipe.trainer.loss import StepLoss
from lorapipe.trainer.reference_cache import Reference, score_rows
from lorapipe.trainer.rollouts import Rollouts

SHOWN_SAMPLES = 8


@dataclass(frozen=True)
class Preparer:
    """Every method is collective."""

    config: Config
    engine: ForwardEngine
    ranks: Ranks
    context: int
    reference: Reference | None = None
    """Of rows that were known before the run."""
    start_model: Callable[[], AbstractContextManager[ForwardEngine]] | None = None
    """The reference for samples, which were not."""
    rollouts: Rollouts | None = None

    def prepare(
        self, micro_batches: Sequence[MicroBatch], steps_done: int, *, is_eval: bool
    ) -> tuple[list[MicroBatch], Experience]:
        """Of the next step, or of a whole eval set. It leaves out the micro-batches that have no rows left."""
        rows = [row for micro_batch in micro_batches for row in micro_batch.rows]
        experience = self.config.objective.collect_experience(rows, _Policy(self, micro_batches, steps_done, is_eval))
        taking_their_places = iter(experience.rows)
        prepared = [
            replace(each, rows=tuple(chain.from_iterable(islice(taking_their_places, len(each.rows)))))
            for each in micro_batches
        ]
        return [micro_batch for micro_batch in prepared if micro_batch.rows], experience

    def loss_of(self, micro_batches: Sequence[MicroBatch], count: int | None = None) -> StepLoss:
        reference_tokens: dict[tuple[int, int], Tensor] = {}

        def keep(predictions: Predictions, micro_batch: MicroBatch) -> Tensor:
            if micro_batch.rows:
                reference_tokens[micro_batch.place] = predictions.log_probs
            return predictions.log_probs.sum()

        if self.start_model:
            # The same micro-batches go to the same replicas in both passes, so each head keeps just its own.
            with self.start_model() as engine:
                engine.infer([replace(each, wants_statistics=False) for each in micro_batches], keep)
        return StepLoss(self.config, micro_batches, self.reference, reference_tokens, count)

    def complete(self, metrics: Metrics, experience: Experience) -> Metrics:
        """With what the objective has measured itself."""
        scalars = {**experience.scalars, **metrics.scalars}
        samples = [
            Sample(number, completion.prompt_text, {"prompt": completion.prompt_text, **completion.as_row(), **scores})
            for number, (completion, scores) in enumerate(experience.shown[:SHOWN_SAMPLES])
        ]
        return Metrics(
            scalars | self.config.objective.derived_metrics(scalars), metrics.histograms, {"completions": samples}
        )


class _Policy:
    def __init__(self, preparer: Preparer, micro_batches: Sequence[MicroBatch], steps_done: int, is_eval: bool) -> None:
        self._preparer, self._micro_batches = preparer, micro_batches
        self.is_eval, self.context, self._steps_done = is_eval, preparer.context, steps_done
        self.has_other_loss = preparer.config.load_balancing_loss_coef > 0
        # Every eval draws the same random numbers, so that they differ only by the model.
        self._step = 0 if is_eval else steps_done + 1

    def log_ratios(self, rows: Sequence[Row]) -> list[float]:
        preparer, micro_batches = self._preparer, regrouped(rows, self._micro_batches)
        assert preparer.reference, "The objective does not set needs_reference."
        now = Reference(score_rows(preparer.engine, preparer.ranks, micro_batches))
        pairs = (zip(now.look_up(each), preparer.reference.look_up(each), strict=True) for each in micro_batches)
        return [sum(own) - sum(start) for own, start in chain.from_iterable(pairs)]

    def sample(self, rows: Sequence[Row], prompt_lengths: Sequence[int], count: int) -> Sequence[Sequence[Completion]]:
        assert self._preparer.rollouts, "The objective has no samples_per_row."
        return self._preparer.rollouts.sample(rows, prompt_lengths, count, self._step)

    def reward(self, rows: Sequence[Row], groups: Sequence[Sequence[Completion]]) -> Rewards:
        assert self._preparer.rollouts, "The objective has no samples_per_row."
        return self._preparer.rollouts.reward(rows, groups, self._steps_done)
