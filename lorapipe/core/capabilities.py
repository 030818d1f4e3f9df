"""Which of torch's kernels a device has. The run and the planner choose their paths by this alone, never by timing."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from importlib.util import find_spec

import torch


@dataclass(frozen=True)
class Capabilities:
    is_gpu: bool = False
    has_bfloat16: bool = False
    """In its matrix units. Other devices emulate it, slowly."""
    has_flash: bool = False
    """Variable-length flash attention."""
    has_triton: bool = False
    """It can run the kernels that `torch.compile` and FlexAttention generate for a GPU."""
    has_fp8: bool = False
    has_grouped_mm: bool = False
    """As one kernel. Elsewhere torch loops over the groups, and waits for the device."""

    @classmethod
    def of(cls, device: torch.device) -> "Capabilities":
        if device.type != "cuda":
            return CPU
        capability = torch.cuda.get_device_capability(device)
        return cls(
            is_gpu=True,
            has_bfloat16=capability >= (8, 0),
            has_flash=capability >= (8, 0),
            has_triton=capability >= (8, 0) and find_spec("triton") is not None,
            has_fp8=capability >= (8, 9),
            has_grouped_mm=capability[0] in (9, 10),
        )

    @classmethod
    def common_to(cls, devices: Iterable["Capabilities"]) -> "Capabilities":
        return cls(*map(all, zip(*map(astuple, devices), strict=True)))

    @property
    def default_dtype(self) -> str:
        return "bfloat16" if self.has_bfloat16 else "float16" if self.is_gpu else "float32"


CPU = Capabilities(has_fp8=True)
GEFORCE = Capabilities(is_gpu=True, has_bfloat16=True, has_flash=True, has_triton=True, has_fp8=True)
"""Of the 40 and 50 series. The 30 series lacks only FP8."""
H100 = Capabilities(is_gpu=True, has_bfloat16=True, has_flash=True, has_triton=True, has_fp8=True, has_grouped_mm=True)
