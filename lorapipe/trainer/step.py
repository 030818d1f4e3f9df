"""One training step, and all that is measured of it."""

import logging
import math
import time
from dataclasses import dataclass, replace

import torch

from lorapipe.config import Config
from lorapipe.core.batch import DEFAULT_ADAPTER, Step
from lorapipe.core.state import NOT_FINITE, Metrics
from lorapipe.distributed.ranks import Ranks
from lorapipe.engine import Engine, LrSchedule, Update
from lorapipe.engine.usage import peak_memory_bytes
from lorapipe.errors import NAMED_ROWS, first_few
from lorapipe.models.lora.norms import cap_adapter_norms
from lorapipe.trainer.loss import StepLoss
from lorapipe.trainer.metrics import MetricsReducer, histogram
from lorapipe.trainer.policy import Preparer

logger = logging.getLogger(__name__)

EMPTY_STEPS_TO_WARN = 3


@dataclass(frozen=True)
class _RankReport:
    stage: int
    replica: int
    computed_tokens: int
    busy_seconds: float
    peak_memory_bytes: int
    adapter_norms: list[float]


class TrainStep:
    def __init__(
        self,
        config: Config,
        engine: Engine,
        ranks: Ranks,
        lr_schedule: LrSchedule,
        preparer: Preparer,
        reducer: MetricsReducer,
    ) -> None:
        self._config, self._engine, self._ranks = config, engine, ranks
        self._lr_schedule, self._preparer, self._reducer = lr_schedule, preparer, reducer
        self._empty_steps = 0

    def __call__(self, step: Step, *, detailed: bool) -> Metrics:
        """The metrics that cost something are taken only when `detailed`."""
        config, engine = self._config, self._engine
        started = time.perf_counter()
        lr, window = self._lr_schedule.at(step.number), config.attention_window(step.number)
        planned = [replace(each, window=window, wants_statistics=detailed) for each in step.micro_batches]
        micro_batches, experience = self._preparer.prepare(planned, step.number - 1, is_eval=False)
        self._empty_steps = 0 if micro_batches else self._empty_steps + 1
        if self._empty_steps == EMPTY_STEPS_TO_WARN:
            logger.warning(
                "%d steps in a row had nothing to learn from. If all samples of a prompt get the same reward, the task "
                "is too hard or too easy: see completions.jsonl.",
                EMPTY_STEPS_TO_WARN,
            )
        micro_batches = micro_batches or [replace(planned[0], rows=())]  # The optimizer still steps.
        loss = self._preparer.loss_of(micro_batches, experience.count)
        tokens = sum(each.tokens for each in micro_batches)
        update = engine.train(micro_batches, loss, lr)

        adapter_norms = torch.empty(0)
        if not config.full_fine_tune and (detailed or config.scale_weight_norms):
            with engine.gathered_adapters():
                adapter_norms = cap_adapter_norms(engine.module, DEFAULT_ADAPTER, config.scale_weight_norms)
        if update.grad_norm is None:
            metrics = self._skip(step, update, loss)
        else:
            metrics = self._reducer.reduce([loss], sum_loss=config.loss_reduction == "sum")
            metrics = self._preparer.complete(metrics, experience)
            metrics.scalars["grad_norm"] = update.grad_norm

        # These are read last, when the metrics have already waited for all of the step's work.
        norms, busy_seconds = (adapter_norms.tolist(), engine.clock.seconds()) if detailed else ([], 0.0)
        peak = peak_memory_bytes(engine.device)
        reports = self._ranks.gather(
            _RankReport(engine.stage, engine.replica, engine.computed_tokens, busy_seconds, peak, norms)
        )
        seconds = time.perf_counter() - started
        engine.counters["total_tokens"] += tokens
        engine.counters["total_tokens_with_padding"] += sum(r.computed_tokens for r in reports if r.stage == 0)
        metrics.scalars |= {"lr": lr, "epoch": step.epochs_done, "tokens_per_second": tokens / seconds}
        if detailed:
            metrics.scalars |= engine.counters
            metrics.scalars["tokens_per_second_per_device"] = tokens / seconds / self._ranks.world_size
            self._add_rank_reports(metrics, reports, seconds)
        return metrics

    def _add_rank_reports(self, metrics: Metrics, reports: list[_RankReport], seconds: float) -> None:
        scalars = metrics.scalars
        for stage in range(self._engine.layout.stages):
            own = [report for report in reports if report.stage == stage]
            scalars[f"stage{stage}/peak_memory_gib"] = max(report.peak_memory_bytes for report in own) / 2**30
            scalars[f"stage{stage}/idle_share"] = max(0.0, 1 - sum(r.busy_seconds for r in own) / len(own) / seconds)
        if self._engine.loss_scale.is_dynamic:
            scalars["loss_scale"] = self._engine.loss_scale.value
        norms = torch.tensor([norm for report in reports if report.replica == 0 for norm in report.adapter_norms])
        if cap := self._config.scale_weight_norms:
            scalars["weights_scaled"] = int((norms > cap).sum())
            norms = norms.clamp(max=cap)
        if len(norms):
            scalars |= {"weight_norm_avg": norms.mean().item(), "weight_norm_max": norms.max().item()}
            metrics.histograms["weight_norm_hist"] = histogram(norms)

    def _skip(self, step: Step, update: Update, loss: StepLoss) -> Metrics:
        # The scale touches only the backward pass, so it is no excuse for a loss that is not finite.
        if update.is_finding_scale and math.isfinite(self._reducer.reduce([loss]).scalars["loss"]):
            logger.info(
                "Step %d overflowed float16. The loss scale is now %g.", step.number, self._engine.loss_scale.value
            )
            return Metrics()
        names = first_few([row.name for row in step.rows], NAMED_ROWS)
        logger.warning("Skipped step %d, whose loss or gradient is not finite. It had %s.", step.number, names)
        return Metrics({NOT_FINITE: 1})
