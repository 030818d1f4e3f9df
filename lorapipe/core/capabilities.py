"""Which of torch's kernels a device has. The run and the planner choose their paths by this alone, never by timing."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass, replace
from importlib.util import find_spec

import torch

# ROCm's capability numbers only repeat the architecture's name: a Radeon RX 6800, without matrix units, is 10.3.
_AMD_WITH_MATRIX_UNITS = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")
_AMD_WITH_FUSED_ATTENTION = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
"""Those where torch does not call it experimental."""
_AMD_WITH_FP8 = ("gfx95", "gfx120")
"""The MI300 (gfx942) has another FP8 format than `float8_e4m3fn`."""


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
    has_fused_sdpa: bool = True
    """In some dtype; see `fuses_sdpa`."""

    @classmethod
    def of(cls, device: torch.device) -> "Capabilities":
        if device.type != "cuda":
            return CPU
        if torch.version.hip:
            return cls._of_amd(torch.cuda.get_device_properties(device).gcnArchName)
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
    def _of_amd(cls, architecture: str) -> "Capabilities":
        return cls(
            is_gpu=True,
            has_bfloat16=architecture.startswith(_AMD_WITH_MATRIX_UNITS),
            has_flash=architecture.startswith(_AMD_WITH_FUSED_ATTENTION),
            has_triton=architecture.startswith(_AMD_WITH_MATRIX_UNITS) and find_spec("triton") is not None,
            has_fp8=architecture.startswith(_AMD_WITH_FP8),
            has_fused_sdpa=architecture.startswith(_AMD_WITH_FUSED_ATTENTION),
        )

    @classmethod
    def common_to(cls, devices: Iterable["Capabilities"]) -> "Capabilities":
        return cls(*map(all, zip(*map(astuple, devices), strict=True)))

    @property
    def default_dtype(self) -> str:
        return "bfloat16" if self.has_bfloat16 else "float16" if self.is_gpu else "float32"

    def emulates(self, dtype: torch.dtype) -> bool:
        return self.is_gpu and dtype == torch.bfloat16 and not self.has_bfloat16

    def fuses_sdpa(self, dtype: torch.dtype) -> bool:
        """Otherwise SDPA keeps whole score matrices, which grow with the square of a row's length."""
        return self.has_fused_sdpa and not self.emulates(dtype)


CPU = Capabilities(has_fp8=True)
GEFORCE = Capabilities(is_gpu=True, has_bfloat16=True, has_flash=True, has_triton=True, has_fp8=True)
"""Of the 40 and 50 series. The 30 series lacks only FP8."""
H100 = replace(GEFORCE, has_grouped_mm=True)
