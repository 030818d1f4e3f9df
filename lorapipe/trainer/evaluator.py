"""Evaluating each named set, every row once."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from lorapipe.config import Config
from lorapipe.core.batch import Step
from lorapipe.core.phases import phase
from lorapipe.core.state import Metrics
from lorapipe.dataloader import PipelineDataLoader
from lorapipe.engine import ForwardEngine
from lorapipe.trainer.metrics import MetricsReducer
from lorapipe.trainer.policy import Preparer

logger = logging.getLogger(__name__)

COSTLY_SHARE = 0.15


@dataclass(frozen=True)
class Evaluator:
    config: Config
    engine: ForwardEngine
    loaders: dict[str, PipelineDataLoader]
    preparer: Preparer
    reducer: MetricsReducer

    def is_due_first(self) -> bool:
        return self.config.eval_before_first_step

    def is_due(self, step: Step) -> bool:
        """Even with no eval set, since `sample_prompts` are answered at the same steps."""
        every = self.config.eval_steps
        return (every is not None and step.number % every == 0) or (step.is_last and self.config.eval_after_last_step)

    def run(self, steps_done: int = 0) -> tuple[dict[str, Metrics], float]:
        """Each set's metrics, and the seconds that they took together."""
        started = time.perf_counter()
        rows = sum(len(loader.rows) for loader in self.loaders.values())
        # Sampling takes most of the time, and finishes no row until it is over.
        with phase("Evaluating", None if self.config.objective.samples_per_row else rows, "rows") as advance:
            results = {name: self._evaluate(loader, steps_done, advance) for name, loader in self.loaders.items()}
        for name, metrics in results.items():
            if "loss" not in metrics.scalars:
                logger.warning("Nothing in the eval set %s got a score, so it does not count for best_loss.", name)
        return results, time.perf_counter() - started

    def _evaluate(self, loader: PipelineDataLoader, steps_done: int, advance: Callable[[int], None]) -> Metrics:
        window, losses, size = self.config.attention_window(), [], loader.micro_batches_per_step
        # The whole set is prepared at once, so that the length of a stretch plays no part.
        planned = [replace(each, window=window, wants_statistics=True) for each in loader.all_micro_batches()]
        micro_batches, experience = self.preparer.prepare(planned, steps_done, is_eval=True)
        for start in range(0, len(micro_batches), size):
            losses.append(self.preparer.loss_of(stretch := micro_batches[start : start + size]))
            self.engine.infer(stretch, losses[-1])
            advance(sum(len(micro_batch.rows) for micro_batch in stretch))
        return self.preparer.complete(self.reducer.reduce(losses) if losses else Metrics(), experience)

    def warn_if_costly(self, training: PipelineDataLoader, total_steps: int) -> None:
        config = self.config
        if not self.loaders or not config.eval_steps or not total_steps or config.objective.samples_per_row:
            return
        rounds = total_steps // config.eval_steps + config.eval_before_first_step
        rounds += config.eval_after_last_step and total_steps % config.eval_steps > 0
        eval_work = rounds * sum(map(_tokens, self.loaders.values()))
        # In forward passes: the backward pass costs one more, and so do weight gradients and recomputation.
        passes = 2 + config.full_fine_tune + bool(config.activation_checkpointing)
        share = eval_work / (eval_work + passes * _tokens(training) * total_steps / training.steps_per_epoch)
        if share > COSTLY_SHARE:
            logger.warning(
                "By its tokens, eval will take about %.0f%% of this run. Raise eval_steps or set eval_max_rows.",
                100 * share,
            )


def _tokens(loader: PipelineDataLoader) -> int:
    return sum(map(sum, loader.micro_batch_lengths()))
