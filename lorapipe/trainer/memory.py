"""Holding the plan's prediction against the run: after the first step, and when memory runs out."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from lorapipe.config import Config
from lorapipe.distributed.ranks import Ranks
from lorapipe.engine.usage import peak_memory_bytes
from lorapipe.errors import LorapipeError
from lorapipe.planner import Plan
from lorapipe.planner.report import show_bytes

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Forecast:
    """One stage's, in bytes."""

    stage: int
    peak: float
    first_step_peak: float
    device: float

    @classmethod
    def for_ranks(cls, plan: Plan, stages_of_ranks: list[int]) -> list["Forecast"]:
        loads, devices = plan.loads, plan.costs.devices
        return [cls(s, loads[s].memory.total, loads[s].first_step_peak, devices[s].memory) for s in stages_of_ranks]


class MemoryWatch:
    """Made before any weight is loaded."""

    def __init__(self, config: Config, forecast: Forecast, device: torch.device, ranks: Ranks) -> None:
        self._config, self._forecast, self._device, self._ranks = config, forecast, device, ranks
        # A CPU tells only the process's peak, most of which is the libraries.
        self._before = 0 if device.type == "cuda" else peak_memory_bytes(device)

    def compare(self, has_optimizer_state: bool) -> None:
        """Collective, after the first step that this process runs."""
        measured = self._ranks.gather((self._forecast, peak_memory_bytes(self._device) - self._before))
        meaning = "of tensors" if self._device.type == "cuda" else "as the growth of the whole process"
        lines = [f"Peak memory so far, predicted of tensors and measured {meaning}:"]
        for forecast in sorted({forecast for forecast, _ in measured}, key=lambda forecast: forecast.stage):
            peak = max(peak for own, peak in measured if own == forecast)
            predicted = forecast.peak if has_optimizer_state else forecast.first_step_peak
            later = f"; {show_bytes(forecast.peak)} predicted from step 2" * (predicted < 0.99 * forecast.peak)
            lines.append(
                f"  stage {forecast.stage}: predicted {show_bytes(predicted)}, measured {show_bytes(peak)}{later}"
            )
        logger.info("\n".join(lines))

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Turns running out of memory into an error that says what to change."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            # A CPU's allocator, NCCL and cuBLAS raise plain RuntimeErrors.
            signs = "can't allocate memory", "out of memory", "ALLOC_FAILED"
            if isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs):
                raise LorapipeError(self._explanation(error)) from error
            raise

    def _explanation(self, error: BaseException) -> str:
        config, forecast = self._config, self._forecast
        changes = []
        is_planned = config.activation_checkpointing == "auto" or (
            config.pipeline_stages != 1 and not config.stage_layers
        )
        if is_planned:
            changes.append("plan for less memory on this GPU with gpu_memory_gib")
        if config.stage_layers and len(config.stage_layers) > 1:
            changes.append(f"give stage {forecast.stage} fewer stage_layers")
        if config.activation_checkpointing not in ("cpu", "unsloth"):
            stronger = "'cpu'" if config.activation_checkpointing is True else "true"
            changes.append(f"set activation_checkpointing = {stronger}")
        if config.batch_size_tokens or config.micro_batch_size_per_gpu > 1:
            changes.append(f"lower {'batch_size_tokens' if config.batch_size_tokens else 'micro_batch_size_per_gpu'}")
        changes.append("lower sequence_len")
        if not config.full_fine_tune and config.zero_stage < 3 and not config.is_quantized:
            changes.append("set load_in_4bit = true")
        return (
            f"Stage {forecast.stage} (rank {self._ranks.rank}) ran out of memory. It was predicted to need "
            f"{show_bytes(forecast.peak)} of {show_bytes(forecast.device)}.\n"
            f"See that nothing else is using the memory. Or {'; or '.join(changes)}. `lorapipe plan` shows what each "
            f"change saves.\n{str(error).strip().partition(chr(10))[0]}"
        ).rstrip()
