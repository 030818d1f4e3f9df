"""Holding the plan's prediction against the run: after the first step, and when memory runs out."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from lorapipe.config import Config
from lorapipe.distributed.ranks import Ranks
from lorapipe.engine.usage import peak_memory_bytes
from lorapipe.errors import LorapipeError
from lorapipe.planner import Forecast
from lorapipe.planner.report import show_bytes

logger = logging.getLogger(__name__)


class MemoryWatch:
    """Made before any weight is loaded."""

    def __init__(
        self, config: Config, stage: int, forecasts: Sequence[Forecast], device: torch.device, ranks: Ranks
    ) -> None:
        """There is a forecast for each stage, or none at all."""
        self._config, self._stage, self._forecasts, self._device, self._ranks = config, stage, forecasts, device, ranks
        # A CPU tells only the process's peak, most of which is the libraries.
        self._before = 0 if device.type == "cuda" else peak_memory_bytes(device)
        self._has_compared = False

    def compare_once(self, has_optimizer_state: bool) -> None:
        """Collective. It speaks after the first step that this process runs."""
        if self._has_compared or not self._forecasts:
            return
        self._has_compared = True
        measured = self._ranks.gather((self._stage, peak_memory_bytes(self._device) - self._before))
        meaning = "of tensors" if self._device.type == "cuda" else "as the growth of the whole process"
        lines = [f"Peak memory so far, predicted of tensors and measured {meaning}:"]
        for stage, forecast in enumerate(self._forecasts):
            peak = max(peak for own, peak in measured if own == stage)
            predicted = forecast.peak if has_optimizer_state else forecast.first_step_peak
            later = f"; {show_bytes(forecast.peak)} predicted from step 2" * (predicted < 0.99 * forecast.peak)
            lines.append(f"  stage {stage}: predicted {show_bytes(predicted)}, measured {show_bytes(peak)}{later}")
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
        config, changes = self._config, []
        is_planned = config.activation_checkpointing == "auto" or (
            config.pipeline_stages != 1 and not config.stage_layers
        )
        if is_planned:
            changes.append("plan for less memory on this GPU with gpu_memory_gib")
        if config.stage_layers and len(config.stage_layers) > 1:
            changes.append(f"give stage {self._stage} fewer stage_layers")
        if config.activation_checkpointing not in ("cpu", "unsloth"):
            stronger = "'cpu'" if config.activation_checkpointing is True else "true"
            changes.append(f"set activation_checkpointing = {stronger}")
        if config.batch_size_tokens or config.micro_batch_size_per_gpu > 1:
            changes.append(f"lower {'batch_size_tokens' if config.batch_size_tokens else 'micro_batch_size_per_gpu'}")
        changes.append("lower sequence_len")
        if config.sweep:
            changes.append("sweep fewer variants at a time")
        if not config.full_fine_tune and config.zero_stage < 3 and not config.is_quantized:
            changes.append("set load_in_4bit = true")
        lines = [f"Stage {self._stage} (rank {self._ranks.rank}) ran out of memory."]
        lines.append(f"See that nothing else is using the memory. Or {'; or '.join(changes)}.")
        if self._forecasts:
            forecast = self._forecasts[self._stage]
            lines[0] += f" It was predicted to need {show_bytes(forecast.peak)} of {show_bytes(forecast.capacity)}."
            lines[1] += " `lorapipe plan` shows what each change saves."
        return "\n".join([*lines, *str(error).strip().splitlines()[:1]])
