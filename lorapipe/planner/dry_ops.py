"""Stand-ins for the operations that behave otherwise on the meta device than on a real one."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lorapipe.core.token_batch import Spans
from lorapipe.models.ops.attention.flash import flash_attention
from lorapipe.models.ops.attention.plain import sdpa_on_meta
from lorapipe.models.ops.attention.scoring import Scoring
from lorapipe.models.views import view


def flash_for_flex(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
    """FlexAttention has no meta kernel. It reads, writes and multiplies what flash attention does."""
    return flash_attention(query, key, value, spans, scoring, True)


class DryOps(TorchFunctionMode):
    """For Transformers' own code. Where it asks whether a mask can be spared, the answer is no."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (Tensor.__bool__, Tensor.__contains__) and args[0].is_meta:
            return False
        if function is F.scaled_dot_product_attention and not kwargs.get("dropout_p"):
            return sdpa_on_meta(args[0], args[1], args[2], kwargs.get("attn_mask"))
        return function(*args, **kwargs)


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


def with_dry_ops(layer: nn.Module) -> nn.Module:
    """Inside the layer's call, because a recomputation does not run under the modes that were on before."""

    def forward(*args: Any) -> Any:
        with DryOps():
            return layer(*args)

    return view(layer, forward=forward)
