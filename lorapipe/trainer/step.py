"""One training step, and all that is measured of it."""

import logging
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch

from lorapipe.config import Config
from lorapipe.core.batch import DEFAULT_ADAPTER, MicroBatch, Step
from lorapipe.core.state import NOT_FINITE, Metrics
from lorapipe.distributed.ranks import Ranks
from lorapipe.engine import Engine, LrSchedule, Update, Work
from lorapipe.engine.usage import peak_memory_bytes
from lorapipe.errors import NAMED_ROWS, first_few
from lorapipe.models.lora.norms import cap_adapter_norms
from lorapipe.objectives.policy import Experience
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


@dataclass(frozen=True)
class PreparedStep:
    """One run's part of a step, up to its forward passes."""

    owner: "TrainStep"
    step: Step
    detailed: bool
    micro_batches: list[MicroBatch]
    loss: StepLoss
    lr: float
    experience: Experience

    @property
    def tokens(self) -> int:
        return sum(each.tokens for each in self.micro_batches)


def take_steps(preparing: Iterable[PreparedStep]) -> list[Metrics]:
    """One update of each run, in one pass of the pipeline. The time counts from before they are prepared."""
    started, steps = time.perf_counter(), list(preparing)
    work = {each.owner.engine: Work(each.micro_batches, each.loss, each.lr) for each in steps}
    updates, tokens = steps[0].owner.engine.train_together(work), sum(each.tokens for each in steps)
    return [each.owner.measure(each, update, started, tokens) for each, update in zip(steps, updates, strict=True)]


class TrainStep:
    def __init__(
        self,
        config: Config,
        engine: Engine,
        ranks: Ranks,
        lr_schedule: LrSchedule,
        preparer: Preparer,
        reducer: MetricsReducer,
        label: str,
    ) -> None:
        self._config, self.engine, self._ranks, self._label = config, engine, ranks, label
        self._lr_schedule, self._preparer, self._reducer = lr_schedule, preparer, reducer
        self._empty_steps = 0

    def prepare(self, step: Step, *, detailed: bool) -> PreparedStep:
        """It changes no weight. The metrics that cost something are taken only when `detailed`."""
        window = self._config.attention_window(step.number)
        planned = [replace(each, window=window, wants_statistics=detailed) for each in step.micro_batches]
        micro_batches, experience = self._preparer.prepare(planned, step.number - 1, is_eval=False)
        self._empty_steps = 0 if micro_batches else self._empty_steps + 1
        if self._empty_steps == EMPTY_STEPS_TO_WARN:
            logger.warning(
                "%s%d steps in a row had nothing to learn from. If all samples of a prompt get the same reward, the "
                "task is too hard or too easy: see completions.jsonl.",
                self._label,
                EMPTY_STEPS_TO_WARN,
            )
        micro_batches = micro_batches or [replace(planned[0], rows=())]  # The optimizer still steps.
        loss = self._preparer.loss_of(micro_batches, experience.count)
        return PreparedStep(self, step, detailed, micro_batches, loss, self._lr_schedule.at(step.number), experience)

    def measure(self, prepared: PreparedStep, update: Update, started: float, tokens: int) -> Metrics:
        """After the update, which it also caps. The speed is the pipeline's, so `tokens` are those of all runs."""
        config, engine = self._config, self.engine
        step, loss, detailed = prepared.step, prepared.loss, prepared.detailed
        adapter_norms = torch.empty(0)
        if not config.full_fine_tune and (detailed or config.scale_weight_norms):
            with engine.gathered_adapters():
                adapter_norms = cap_adapter_norms(engine.module, DEFAULT_ADAPTER, config.scale_weight_norms)
        if update.grad_norm is None:
            metrics = self._skip(step, update, loss)
        else:
            metrics = self._reducer.reduce([loss], sum_loss=config.loss_reduction == "sum")
            metrics = self._preparer.complete(metrics, prepared.experience)
            metrics.scalars["grad_norm"] = update.grad_norm

        # These are read last, when the metrics have already waited for all of the step's work.
        norms, busy_seconds = (adapter_norms.tolist(), engine.clock.seconds()) if detailed else ([], 0.0)
        peak = peak_memory_bytes(engine.device)
        reports = self._ranks.gather(
            _RankReport(engine.stage, engine.replica, engine.computed_tokens, busy_seconds, peak, norms)
        )
        seconds = time.perf_counter() - started
        engine.counters["total_tokens"] += prepared.tokens
        engine.counters["total_tokens_with_padding"] += sum(r.computed_tokens for r in reports if r.stage == 0)
        metrics.scalars |= {"lr": prepared.lr, "epoch": step.epochs_done, "tokens_per_second": tokens / seconds}
        if detailed:
            metrics.scalars |= engine.counters
            metrics.scalars["tokens_per_second_per_device"] = tokens / seconds / self._ranks.world_size
            self._add_rank_reports(metrics, reports, seconds)
        return metrics

    def _add_rank_reports(self, metrics: Metrics, reports: list[_RankReport], seconds: float) -> None:
        scalars = metrics.scalars
        for stage in range(self.engine.layout.stages):
            own = [report for report in reports if report.stage == stage]
            scalars[f"stage{stage}/peak_memory_gib"] = max(report.peak_memory_bytes for report in own) / 2**30
            scalars[f"stage{stage}/idle_share"] = max(0.0, 1 - sum(r.busy_seconds for r in own) / len(own) / seconds)
        if self.engine.loss_scale.is_dynamic:
            scalars["loss_scale"] = self.engine.loss_scale.value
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
            scale = self.engine.loss_scale.value
            logger.info("%sStep %d overflowed float16. The loss scale is now %g.", self._label, step.number, scale)
            return Metrics()
        names = first_few([row.name for row in step.rows], NAMED_ROWS)
        logger.warning(
            "%sSkipped step %d, whose loss or gradient is not finite. It had %s.", self._label, step.number, names
        )
        return Metrics({NOT_FINITE: 1})
