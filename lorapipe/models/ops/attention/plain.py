"""Attention block by block, on SDPA or on whole scores. It takes every `Scoring`, on every device."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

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


def plain_attention(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scoring: Scoring, sdpa: bool) -> Tensor:
    if not torch.compiler.is_compiling():
        return _attend(query, key, value, spans.host_bounds, spans.key_index, scoring, sdpa)
    if scoring.dropout:
        raise NotImplementedError("attention with dropout is not compiled")
    settings = spans.host_bounds, spans.key_index, scoring.scale, scoring.window, scoring.softcap, sdpa
    return _Uncompiled.apply(query, key, value, scoring.sinks, *settings)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, host_bounds: Tensor, key_index: Tensor, scoring: Scoring, sdpa: bool
) -> Tensor:
    sdpa = sdpa and scoring.is_plain_softmax
    query_lengths, key_lengths = host_bounds.diff().tolist()
    # Split first, since the gradient of each block's slice is as large as what it is cut from.
    keys, values = (spans_keys(tensor, key_index).split(key_lengths) for tensor in (key, value))
    outputs = []
    for queries, key, value in zip(query.split(query_lengths), keys, values, strict=True):
        own = list(blocks(torch.tensor([[0, len(queries)], [0, len(key)]]), scoring.window, keeps_squares=sdpa))
        run = partial(_one_block, scoring=scoring, sdpa=sdpa)
        if len(own) > 1 or not sdpa:  # Recomputed blocks keep the memory linear in the length.
            run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=bool(scoring.dropout))
        pieces = queries.split([block.queries.stop - block.queries.start for block in own])
        outputs += [run(piece, key[seen], value[seen]) for piece, (_, seen) in zip(pieces, own, strict=True)]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _one_block(query: Tensor, key: Tensor, value: Tensor, *, scoring: Scoring, sdpa: bool) -> Tensor:
    return (_sdpa if sdpa else _explicit)(by_head(query), by_head(key), by_head(value), scoring)[0].transpose(0, 1)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    if query.device.type != "cpu":
        # CUDA's memory-efficient kernel takes no grouped heads, and SDPA would fall back to a quadratic one.
        key, value = _ungroup(key, query), _ungroup(value, query)
    mask = None if is_square(query, key, scoring.window) else visible_keys(query, key, scoring.window)
    if query.is_meta:
        return sdpa_on_meta(query, key, value, mask)
    return F.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=mask,
        is_causal=mask is None,
        dropout_p=scoring.dropout,
        scale=scoring.scale,
        enable_gqa=key.shape[1] != query.shape[1],
    )


def sdpa_on_meta(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """There SDPA falls back to whole score matrices, which neither a CPU nor a GPU makes."""
    bias, size = None if mask is None else mask.detach().to(query.dtype), value.shape[-1]
    if size != query.shape[-1]:
        value = F.pad(value, (0, query.shape[-1] - size))
    fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return fused(query, key, value, is_causal=mask is None, attn_mask=bias)[0][..., :size]


def _explicit(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    scores = (query @ _ungroup(key, query).mT).float() * scoring.scale
    if scoring.softcap is not None:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    scores = scores.masked_fill(~visible_keys(query, key, scoring.window), -torch.inf)
    if scoring.sinks is not None:
        # A sink is one more key, with a learned score and no value.
        scores = torch.cat([scores, scoring.sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)], dim=-1)
    weights = scores.softmax(dim=-1)[..., : key.shape[2]].to(value.dtype)
    return F.dropout(weights, scoring.dropout) @ _ungroup(value, query)


def _ungroup(grouped: Tensor, query: Tensor) -> Tensor:
    return grouped.repeat_interleave(query.shape[1] // grouped.shape[1], dim=1)


class _Uncompiled(torch.autograd.Function):
    """The same inside a compiled layer, whose graph must not depend on the number of blocks."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        ctx.save_for_backward(*inputs[:6])
        ctx.settings = inputs[6:]
        return _plain_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        found = _plain_backward(gradients[0], *ctx.saved_tensors, *ctx.settings)
        return *found, *[None] * (10 - len(found))


@opaque(lambda query, key, value, *_: query.new_empty(*query.shape[:2], value.shape[2]))
def _plain_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    host_bounds: Tensor,
    key_index: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    sdpa: bool,
) -> Tensor:
    return _attend(query, key, value, host_bounds, key_index, Scoring(scale, window, softcap, sinks), sdpa).contiguous()


@opaque(lambda _, *inputs: [tensor.new_empty(tensor.shape) for tensor in inputs[:4] if tensor is not None])
def _plain_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    host_bounds: Tensor,
    key_index: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    sdpa: bool,
) -> list[Tensor]:
    sdpa = sdpa and Scoring(scale, window, softcap, sinks).is_plain_softmax

    def run(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        return _one_block(query, key, value, scoring=Scoring(scale, window, softcap, sinks), sdpa=sdpa)

    inputs = [query, spans_keys(key, key_index), spans_keys(value, key_index), *([] if sinks is None else [sinks])]
    totals = [tensor.new_zeros(tensor.shape) for tensor in inputs]
    for queries, keys in blocks(host_bounds, window, keeps_squares=sdpa):
        cuts = queries, keys, keys, slice(None)
        _, way_back = torch.func.vjp(run, *(tensor[cut] for tensor, cut in zip(inputs, cuts, strict=False)))[:2]
        for total, cut, found in zip(totals, cuts, way_back(gradient[queries]), strict=False):
            total[cut] += found
    totals[1:3] = (tokens_gradient(total, key_index, len(key)) for total in totals[1:3])
    return totals
