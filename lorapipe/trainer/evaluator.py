"""Evaluating each named set, every row once."""

import logging
import time

from lorapipe.config import Config
from lorapipe.core.batch import Step
from lorapipe.core.state import Metrics
from lorapipe.dataloader import PipelineDataLoader
from lorapipe.engine import Engine
from lorapipe.reporting import Reporter
from lorapipe.trainer.scoring import ScoredPass, Scorer

logger = logging.getLogger(__name__)

COSTLY_SHARE = 0.15


class Evaluator:
    def __init__(
        self, config: Config, engine: Engine, scorer: Scorer, loaders: dict[str, PipelineDataLoader], reporter: Reporter
    ) -> None:
        self._config, self._engine, self._scorer = config, engine, scorer
        self._loaders, self._reporter = loaders, reporter

    def is_due(self, step: Step) -> bool:
        every = self._config.eval_steps
        is_periodic = every is not None and step.number % every == 0
        return bool(self._loaders) and (is_periodic or (step.is_last and self._config.eval_after_last_step))

    def run(self, step_number: int) -> dict[str, float]:
        """Report every set's metrics, and return its loss."""
        started = time.perf_counter()
        results = {name: self._evaluate(loader) for name, loader in self._loaders.items()}
        self._reporter.evaluation(step_number, results, time.perf_counter() - started)
        return {name: metrics.scalars["loss"] for name, metrics in results.items()}

    def _evaluate(self, loader: PipelineDataLoader) -> Metrics:
        passes = []
        for stretch in loader.one_pass():
            passes.append(ScoredPass(self._scorer, stretch.micro_batches, self._scorer.window(None), detailed=True))
            self._engine.infer(passes[-1])
        return self._scorer.metrics(passes)

    def warn_if_costly(self, training: PipelineDataLoader, total_steps: int) -> None:
        config = self._config
        if not self._loaders or not config.eval_steps or not total_steps:
            return
        rounds = total_steps // config.eval_steps + config.eval_before_first_step
        rounds += config.eval_after_last_step and total_steps % config.eval_steps > 0
        eval_work = rounds * sum(map(_tokens, self._loaders.values()))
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
