"""Capped scores on FlexAttention, which compiles the cap into a flash kernel."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from lorapipe.core.token_batch import Spans
from lorapipe.models.compiler import compile_function, mark_dynamic
from lorapipe.models.ops.attention.scoring import Scoring, by_head

BLOCK = 128


def capped_attention(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
    if torch.compiler.is_compiling():
        return _attend(query, key, value, spans, scoring)
    # Uncompiled, FlexAttention would make the whole matrix of scores.
    query, key, value = (tensor.contiguous() for tensor in (query, key, value))
    for tensor in (query, key, value, *spans):
        mark_dynamic(tensor, [0])
    return _compiled()(query, key, value, spans, scoring)


@cache
def _compiled() -> Callable[..., Tensor]:
    return compile_function(_attend)


def _attend(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
    cap: Any = scoring.softcap
    output = flex_attention(
        by_head(query),
        by_head(key.index_select(0, spans.key_index)),
        by_head(value.index_select(0, spans.key_index)),
        score_mod=lambda score, row, head, query, key: torch.tanh(score / cap) * cap,
        block_mask=block_mask(spans, query.shape[0], scoring.window),
        scale=scoring.scale,
        enable_gqa=key.shape[1] != query.shape[1],
        # Its kernel for short queries is made for one length at a time.
        kernel_options={"FORCE_USE_FLEX_ATTENTION": True},
    )
    return output[0].transpose(0, 1)


def block_mask(spans: Spans, query_count: int, window: int | None) -> BlockMask:
    """Each query sees one run of the spans' keys, so the blocks follow from the ends of those runs."""
    device, key_count = spans.key_index.device, spans.key_index.shape[0]
    # At least two blocks each way, or the shortest micro-batches would be compiled apart.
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
