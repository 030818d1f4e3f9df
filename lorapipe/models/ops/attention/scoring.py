"""What all ways to attend share: the rule for the scores, and the cut of a micro-batch into blocks of queries."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

QUERY_BLOCK = 512


@dataclass(frozen=True)
class Scoring:
    """How a layer turns dot products into attention weights."""

    scale: float
    window: int | None = None
    """A token sees itself and `window - 1` before it."""
    softcap: float | None = None
    sinks: Tensor | None = None
    dropout: float = 0.0

    @property
    def is_plain_softmax(self) -> bool:
        return self.softcap is None and self.sinks is None


class Block(NamedTuple):
    """Consecutive queries, and all keys that they see. The queries are the last of the keys' tokens."""

    queries: slice
    keys: slice


def blocks(host_bounds: Tensor, window: int | None, *, keeps_squares: bool) -> Iterator[Block]:
    """With `keeps_squares`, a span that a causal kernel can take without a mask is one block, however long."""
    for (start, stop), (first_key, key_stop) in zip(*map(pairwise, host_bounds.tolist()), strict=True):
        reach, shift = window or key_stop - first_key, key_stop - stop
        step = stop - start if keeps_squares and stop - start == key_stop - first_key <= reach else QUERY_BLOCK
        for begin in range(start, stop, step):
            end = min(begin + step, stop)
            yield Block(slice(begin, end), slice(max(first_key, begin + shift - reach + 1), end + shift))


def visible_keys(query: Tensor, key: Tensor, window: int | None) -> Tensor:
    """[queries, keys], for a block's [1, heads, tokens, head size]."""
    query_count, key_count = query.shape[2], key.shape[2]
    visible = torch.ones(query_count, key_count, dtype=torch.bool, device=query.device).tril_(key_count - query_count)
    return visible.triu_(key_count - query_count - window + 1) if window else visible


def is_square(query: Tensor, key: Tensor, window: int | None) -> bool:
    """Whether a block's mask is the plain causal one."""
    return query.shape[2] == key.shape[2] <= (window or key.shape[2])


def by_head(tensor: Tensor) -> Tensor:
    """[1, heads, tokens, ...], from [tokens, heads, ...]."""
    return tensor.transpose(0, 1)[None]


def spans_keys(tensor: Tensor, key_index: Tensor) -> Tensor:
    """The keys or values of all spans, end to end, in which a shared prefix stands once for each."""
    return tensor if len(key_index) == len(tensor) else tensor.index_select(0, key_index)


def tokens_gradient(gradient: Tensor, key_index: Tensor, token_count: int) -> Tensor:
    """The way back through `spans_keys`."""
    if len(key_index) == token_count:
        return gradient.contiguous()
    return gradient.new_zeros(token_count, *gradient.shape[1:]).index_add_(0, key_index, gradient)
