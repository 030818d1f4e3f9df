"""Flash attention over all spans, with sinks.

torch's public calls drop the gradient of the log-sum-exp, which sinks need. So this calls the kernels beneath them. A
sink only adds to a softmax's denominator: given the output and log-sum-exp that include it, the kernel's own backward
pass is exact.
"""

from typing import Any

import torch
from torch import Tensor

from lorapipe.core.token_batch import Spans
from lorapipe.models.opaque import opaque
from lorapipe.models.ops.attention.scoring import (
    Scoring,
    blocks,
    by_head,
    is_square,
    spans_keys,
    tokens_gradient,
    visible_keys,
)

aten = torch.ops.aten


def flash_attention(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scoring: Scoring, varlen: bool) -> Tensor:
    """`varlen` is a GPU's one kernel for all spans. The CPU's kernel takes a block at a time."""
    return _Flash.apply(query, key, value, scoring.sinks, *spans, scoring.scale, scoring.window, varlen)


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, *others: Any) -> Tensor:
        output, log_sum = _flash_forward(query, key, value, *others)  # [tokens, heads, size], [heads, tokens]
        if sinks is not None:
            whole = torch.logaddexp(log_sum, sinks[:, None])
            output, log_sum = output * (log_sum - whole).exp().mT[..., None].to(output.dtype), whole
        ctx.save_for_backward(sinks, output, log_sum, query, key, value, *others[:4])
        ctx.settings = others[4:]
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        sinks, output, log_sum, *inputs = ctx.saved_tensors
        sink_gradient = None
        if ctx.needs_input_grad[3]:
            along_output = (gradients[0].to(log_sum.dtype) * output).sum(dim=2).mT
            sink_gradient = -((sinks[:, None] - log_sum).exp() * along_output).sum(dim=1).to(sinks.dtype)
        return *_flash_backward(gradients[0], output, log_sum, *inputs, *ctx.settings), sink_gradient, *[None] * 7


def _blank_results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(query.shape), query.new_empty(query.shape[1], query.shape[0], dtype=dtype)


@opaque(_blank_results)
def _flash_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    host_bounds: Tensor,
    query_bounds: Tensor,
    key_bounds: Tensor,
    key_index: Tensor,
    scale: float,
    window: int | None,
    varlen: bool,
) -> tuple[Tensor, Tensor]:
    query, key, value = map(_with_dense_heads, (query, spans_keys(key, key_index), spans_keys(value, key_index)))
    if varlen:
        arguments, options = _varlen_arguments(host_bounds, query_bounds, key_bounds, scale, window)
        output, log_sum, *_ = aten._flash_attention_forward(query, key, value, *arguments, False, **options)
        return output.contiguous(), log_sum.contiguous()
    output, log_sum = _blank_results(query)
    for queries, keys in blocks(host_bounds, window, keeps_squares=True):
        inputs = by_head(query[queries]), by_head(key[keys]), by_head(value[keys])
        found = aten._scaled_dot_product_flash_attention_for_cpu(*inputs, **_block_options(inputs, scale, window))
        by_head(output[queries]).copy_(found[0])
        log_sum[:, queries] = found[1][0]
    return output, log_sum


@opaque(lambda *inputs: tuple(tensor.new_empty(tensor.shape) for tensor in inputs[3:6]))
def _flash_backward(
    gradient: Tensor,
    output: Tensor,
    log_sum: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    host_bounds: Tensor,
    query_bounds: Tensor,
    key_bounds: Tensor,
    key_index: Tensor,
    scale: float,
    window: int | None,
    varlen: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    tensors = gradient, query, spans_keys(key, key_index), spans_keys(value, key_index), output
    gradient, query, key, value, output = map(_with_dense_heads, tensors)
    if varlen:
        arguments, options = _varlen_arguments(host_bounds, query_bounds, key_bounds, scale, window)
        no_dropout = query.new_empty(2, dtype=torch.uint64), query.new_empty(0)
        saved = query, key, value, output.contiguous(), log_sum.contiguous()
        totals = aten._flash_attention_backward(gradient.contiguous(), *saved, *arguments, *no_dropout, **options)
    else:
        totals = query.new_empty(query.shape), key.new_zeros(key.shape), value.new_zeros(value.shape)
        for queries, keys in blocks(host_bounds, window, keeps_squares=True):
            inputs = by_head(query[queries]), by_head(key[keys]), by_head(value[keys])
            saved = *inputs, by_head(output[queries]), log_sum[None, :, queries]
            found = aten._scaled_dot_product_flash_attention_for_cpu_backward(
                by_head(gradient[queries]), *saved, **_block_options(inputs, scale, window)
            )
            by_head(totals[0][queries]).copy_(found[0])
            by_head(totals[1][keys]).add_(found[1])
            by_head(totals[2][keys]).add_(found[2])
    key_gradient, value_gradient = (tokens_gradient(total, key_index, len(query)) for total in totals[1:])
    return totals[0].contiguous(), key_gradient, value_gradient


def _varlen_arguments(
    host_bounds: Tensor, query_bounds: Tensor, key_bounds: Tensor, scale: float, window: int | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The causal mask is aligned with the last key, as a shared prefix needs."""
    longest, dropout, is_causal = map(max, host_bounds.diff().tolist()), 0.0, True
    options = {"scale": scale, "window_size_left": window - 1 if window else -1, "window_size_right": 0}
    return (query_bounds, key_bounds, *longest, dropout, is_causal), options


def _block_options(inputs: tuple[Tensor, ...], scale: float, window: int | None) -> dict[str, Any]:
    query, key, _ = inputs
    bias = None
    if not is_square(query, key, window):
        bias = query.new_full((query.shape[2], key.shape[2]), -torch.inf)
        bias.masked_fill_(visible_keys(query, key, window), 0)
    return {"dropout_p": 0.0, "is_causal": bias is None, "attn_mask": bias, "scale": scale}


def _with_dense_heads(tensor: Tensor) -> Tensor:
    """The kernels take any strides but the last."""
    return tensor if tensor.stride(2) == 1 else tensor.contiguous()
