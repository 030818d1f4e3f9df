"""The kernels that a run takes on its device. Each is checked there first, and on the meta device none is."""

from dataclasses import dataclass, replace

import torch

from lorapipe.config import Config
from lorapipe.core.capabilities import Capabilities
from lorapipe.errors import UserError
from lorapipe.models.compiler import compiler_works
from lorapipe.models.features import Features
from lorapipe.models.ops import fla, fused
from lorapipe.models.ops.attention.kernels import SpanAttention, checked, choose_attention
from lorapipe.models.ops.expert_kernels import ExpertKernels
from lorapipe.models.ops.meta_kernels import dry_delta_kernel, flash_for_flex
from lorapipe.models.ops.recurrent import Kernel
from lorapipe.models.quantization.fp8_matmul import fp8_passes_check
from lorapipe.models.skeleton import Skeleton

FEW_STEPS = 20
"""A run that stops sooner would not win back the time that compiling takes."""


@dataclass(frozen=True)
class FastPaths:
    attention: SpanAttention
    experts: ExpertKernels
    swiglu: fused.Gate | None
    fp8: bool
    compiles: bool
    delta_rule: Kernel | None
    """For recurrent layers."""
    fp8_in_evals: bool
    """Whether eval mode uses FP8 too. References and samples come from it, and must round as the policy does."""

    @property
    def names(self) -> list[str]:
        """Of those in use, but for attention's."""
        used = {
            "compiled layers": self.compiles,
            "grouped_mm": self.experts.grouped_mm_bytes,
            "FP8 matmuls": self.fp8,
            "flash-linear-attention": self.delta_rule,
            "Liger's SwiGLU": self.swiglu,
        }
        return [name for name, is_used in used.items() if is_used]

    def on_meta(self, *, has_fla: bool) -> "FastPaths":
        """With stand-ins for the kernels that need a real device."""
        attention = replace(self.attention, flex=flash_for_flex) if self.attention.flex else self.attention
        return replace(self, attention=attention, swiglu=None, delta_rule=dry_delta_kernel if has_fla else None)


def choose_fast_paths(
    config: Config, skeleton: Skeleton, features: Features, capabilities: Capabilities, device: torch.device
) -> FastPaths:
    dtype, head_size = skeleton.model.dtype, _head_size(skeleton)
    if config.fp8_matmul and not capabilities.has_fp8:
        raise UserError("fp8_matmul needs a GeForce 40 series GPU, an H100 or a later one. Remove it.")
    attention = SpanAttention()
    if features.attention == "spans":
        is_capped = bool(getattr(skeleton.decoder.config, "attn_logit_softcapping", None))
        attention = choose_attention(config.attn_implementation, capabilities, dtype, head_size, is_capped=is_capped)
    experts = ExpertKernels.of(capabilities, dtype) if features.experts else ExpertKernels()
    paths = FastPaths(
        attention,
        experts,
        swiglu=None,
        fp8=config.fp8_matmul,
        compiles=_compiles(config, capabilities),
        delta_rule=None,
        fp8_in_evals=config.objective.needs_reference or config.objective.samples_per_row > 0,
    )
    takes_fla = features.recurrent and capabilities.has_triton
    if device.type == "meta":
        return paths.on_meta(has_fla=takes_fla and dtype.itemsize == 2 and fla.is_installed())
    with torch.enable_grad():
        return replace(
            paths,
            attention=checked(attention, device, dtype, head_size),
            experts=experts.checked(device, dtype),
            swiglu=fused.choose_swiglu(device, dtype),
            fp8=paths.fp8 and fp8_passes_check(device, dtype),
            compiles=paths.compiles and compiler_works(device),
            delta_rule=fla.choose_kernel(skeleton, device, has_triton=takes_fla, is_packed=features.packing),
        )


def _compiles(config: Config, capabilities: Capabilities) -> bool:
    if config.compile != "auto":
        return config.compile
    is_short = config.max_steps is not None and config.max_steps < FEW_STEPS
    return capabilities.has_triton and config.zero_stage < 3 and not is_short


def _head_size(skeleton: Skeleton) -> int:
    """Of the first layer that attends."""
    sizes = (getattr(each, "qk_head_dim", getattr(each, "head_dim", None)) for each in skeleton.layers.modules())
    return next((size for size in sizes if isinstance(size, int)), 0) or 64
