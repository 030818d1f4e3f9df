"""The learning rate, as a function of the step."""

import math
from dataclasses import dataclass

from lorapipe.config import Config


@dataclass(frozen=True)
class LrSchedule:
    config: Config
    total_steps: int
    steps_per_epoch: int

    @property
    def warmup_steps(self) -> int:
        config = self.config
        if config.warmup_ratio is not None:
            return math.ceil(config.warmup_ratio * self.total_steps)
        return int(config.warmup_steps * self.steps_per_epoch if config.warmup_steps < 1 else config.warmup_steps)

    def at(self, step: int) -> float:
        """Steps count from 1, and the first has a rate above zero."""
        config, warmup = self.config, self.warmup_steps
        if config.force_constant_lr is not None:
            return config.force_constant_lr
        if step <= warmup:
            return config.peak_lr * step / warmup
        floor = config.optimizer.lr_min
        return floor + (config.peak_lr - floor) * self._decay(step - 1 - warmup, max(1, self.total_steps - warmup))

    def _decay(self, done: int, span: int) -> float:
        """From 1 down to 0, when `done` of the `span` steps after the warm-up are done."""
        config = self.config
        length = config.lr_decay_steps or span
        progress = min(1.0, done / length)
        match config.lr_scheduler:
            case "cosine":
                return _half_cosine(progress)
            case "linear":
                return 1 - progress
            case "polynomial":
                return (1 - progress) ** config.lr_polynomial_power
            case "cosine_with_restarts":
                return _half_cosine(done % length / length)
            case "step":
                return config.lr_step_factor ** (done // (config.lr_decay_steps or math.ceil(span / 3)))
            case "wsd":
                length = min(span, config.lr_decay_steps or math.ceil(span / 10))
                return _half_cosine(min(1.0, max(0, done - (span - length)) / length))
        return 1.0


def _half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
