"""Stand-ins for the fast kernels that cannot run on the meta device, where the planner traces a layer."""

from typing import Any

import torch
from torch import Tensor

from lorapipe.core.token_batch import Spans
from lorapipe.models.ops.attention.flash import flash_attention
from lorapipe.models.ops.attention.scoring import Scoring


def flash_for_flex(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
    """FlexAttention reads, writes and multiplies what flash attention does."""
    return flash_attention(query, key, value, spans, scoring, True)


def dry_delta_kernel(
    query: Tensor, key: Tensor, value: Tensor, *, g: Tensor, beta: Tensor, **_: Any
) -> tuple[Tensor, None]:
    return _DryDeltaRule.apply(query, key, value, g, beta), None


class _DryDeltaRule(torch.autograd.Function):
    """Makes the large tensors that flash-linear-attention makes. Its time is taken to be that of writing them."""

    CHUNK = 64

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        # It keeps normalized queries and keys, summed decays, and each chunk's matrices of token against token.
        is_per_channel = decay.ndim == 4
        scores = value.new_zeros(*value.shape[:3], _DryDeltaRule.CHUNK * (1 + is_per_channel))
        copies = query.clone(), key.clone(), value.contiguous(), decay.float().clone(), beta
        ctx.save_for_backward(*copies, scores, decay if is_per_channel else None)
        scratch = _DryDeltaRule.scratch(key, value)
        return torch.zeros_like(scratch[0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        inputs = ctx.saved_tensors[:5]
        scratch = [_DryDeltaRule.scratch(*inputs[1:3]) for _ in ("made again", "gradients")]
        gradients = tuple(map(torch.zeros_like, inputs))
        del scratch
        return gradients

    @staticmethod
    def scratch(key: Tensor, value: Tensor) -> list[Tensor]:
        """Two corrected copies of the values, one of the keys, and the state at the start of each chunk."""
        rows, tokens, heads, size = value.shape
        states = rows, -(-tokens // _DryDeltaRule.CHUNK), heads, key.shape[-1], size
        shapes = value.shape, value.shape, (rows, tokens, heads, key.shape[-1]), states
        return [value.new_zeros(shape) for shape in shapes]
