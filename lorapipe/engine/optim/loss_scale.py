"""The loss scale that keeps float16 gradients from underflowing. torch's `GradScaler` decides rank by rank."""

from dataclasses import asdict, dataclass
from typing import Any

import torch

GROWTH_INTERVAL = 1000


@dataclass
class LossScale:
    value: float
    steady_steps: int = 0
    is_dynamic: bool = False

    @classmethod
    def for_dtype(cls, dtype: torch.dtype) -> "LossScale":
        return cls(2.0**16, is_dynamic=True) if dtype == torch.float16 else cls(1.0)

    def after_step(self, was_finite: bool) -> bool:
        """Adjust the scale, and say whether it may be what made the step overflow."""
        if not self.is_dynamic:
            return False
        if was_finite:
            self.steady_steps += 1
            if self.steady_steps == GROWTH_INTERVAL:
                self.value, self.steady_steps = 2 * self.value, 0
            return False
        was_too_high = self.value > 1
        self.value, self.steady_steps = max(1.0, self.value / 2), 0
        return was_too_high

    def state_dict(self) -> dict[str, Any]:
        return {"loss_scale": asdict(self)} if self.is_dynamic else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.is_dynamic and (saved := state.get("loss_scale")):
            self.value, self.steady_steps = saved["value"], saved["steady_steps"]
