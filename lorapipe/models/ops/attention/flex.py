"""Capped scores on FlexAttention, which compiles the cap into a flash kernel."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from lorapipe.core.token_batch import Spans
from lorapipe.models.checks import warn_of_dropped_path
from lorapipe.models.compiler import CompilationError, compile_function, mark_dynamic
from lorapipe.models.ops.attention.plain import plain_attention
from lorapipe.models.ops.attention.scoring import Scoring, by_head

BLOCK = 128
_TILE_SIDES = "fwd_BLOCK_M", "fwd_BLOCK_N", "bwd_BLOCK_M1", "bwd_BLOCK_N1", "bwd_BLOCK_M2", "bwd_BLOCK_N2"
_SMALL_TILES = dict.fromkeys(_TILE_SIDES, 32) | {"num_stages": 2}


def capped_attention(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
    if torch.compiler.is_compiling():
        return _attend(query, key, value, spans, scoring)
    # Uncompiled, FlexAttention would make the whole matrix of scores.
    query, key, value = (tensor.contiguous() for tensor in (query, key, value))
    for tensor in (query, key, value, *spans):
        mark_dynamic(tensor, [0])
    return _uncompiled_layers_kernel()(query, key, value, spans, scoring)


@cache
def _uncompiled_layers_kernel() -> Callable[..., Tensor]:
    compiled: Callable[..., Tensor] | None = compile_function(_attend)

    def attend(*inputs: Any) -> Tensor:
        nonlocal compiled
        if compiled:
            try:
                return compiled(*inputs)
            except CompilationError as failure:
                warn_of_dropped_path("FlexAttention", failure)
                compiled = None
        return plain_attention(*inputs, sdpa=False)  # type: ignore[misc]

    return attend


@torch.compiler.assume_constant_result
def _has_little_shared_memory(gpu: int | None) -> bool:
    """As GeForce GPUs do. For wide heads, torch's own tiles need up to 150 kB."""
    return (
        gpu is not None and getattr(torch.cuda.get_device_properties(gpu), "shared_memory_per_block_optin", 0) < 160_000
    )


def _attend(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
    cap: Any = scoring.softcap
    options: Any = {"FORCE_USE_FLEX_ATTENTION": True}  # Its kernel for short queries is made for one length at a time.
    if query.shape[2] > 128 and _has_little_shared_memory(query.device.index):
        options = {**options, **_SMALL_TILES}
    output = flex_attention(
        by_head(query),
        by_head(key.index_select(0, spans.key_index)),
        by_head(value.index_select(0, spans.key_index)),
        score_mod=lambda score, row, head, query, key: torch.tanh(score / cap) * cap,
        block_mask=block_mask(spans, query.shape[0], scoring.window),
        scale=scoring.scale,
        enable_gqa=key.shape[1] != query.shape[1],
        kernel_options=options,
    )
    return output[0].transpose(0, 1)


def block_mask(spans: Spans, query_count: int, window: int | None) -> BlockMask:
    """Each query sees one run of the spans' keys, so the blocks follow from the ends of those runs."""
    device, key_count = spans.key_index.device, spans.key_index.shape[0]
    # At least two blocks each way, since torch treats a size of 1 as fixed.
    query_blocks, key_blocks = query_count // BLOCK + 2, key_count // BLOCK + 2
    queries = torch.arange(query_blocks * BLOCK, device=device, dtype=torch.int32).clamp(max=query_count - 1)
    span = (queries[:, None] >= spans.query_bounds[1:]).sum(dim=1)
    last = queries + spans.key_bounds[span + 1] - spans.query_bounds[span + 1]
    first = torch.maximum(spans.key_bounds[span], last - window + 1) if window else spans.key_bounds[span]

    starts = torch.arange(key_blocks, device=device) * BLOCK
    firsts, lasts = first.view(-1, BLOCK), last.view(-1, BLOCK)
    is_seen = (starts + BLOCK > firsts[:, :1]) & (starts <= lasts[:, -1:])
    is_whole = (starts >= firsts[:, -1:]) & (starts + BLOCK - 1 <= lasts[:, :1])
    is_real = torch.arange(query_blocks, device=device)[:, None] * BLOCK < query_count
    return BlockMask.from_kv_blocks(
        *_listed(is_seen & ~is_whole & is_real),
        *_listed(is_whole & is_real),
        BLOCK_SIZE=BLOCK,
        mask_mod=lambda row, head, query, key: (key >= first[query]) & (key <= last[query]),
        seq_lengths=(query_count, key_count),
    )


def _listed(is_chosen: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries: how many blocks of keys are chosen, and all blocks, with the chosen ones first."""
    chosen = is_chosen[None, None].to(torch.int32)
    return chosen.sum(dim=3, dtype=torch.int32), chosen.argsort(dim=3, descending=True, stable=True).to(torch.int32)
