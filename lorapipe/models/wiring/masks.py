"""Which arguments of a layer are attention masks, and the window that each stands for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from lorapipe.models.ops.attention import attend
from lorapipe.models.skeleton import Skeleton, UnsupportedModelError
from lorapipe.models.wiring.calls import Path, leaves
from lorapipe.models.wiring.slots import Wiring
from lorapipe.models.wiring.trunk import Trunk

_IMPLEMENTATION = "lorapipe_mask_rules"
_FAR = 2**21 + 17
"""A position beyond any window."""


class Mask(NamedTuple):
    path: Path
    window: int | None


@dataclass(frozen=True)
class _Rule:
    is_visible: Callable[..., Tensor]
    """Of a row, a head, a query and a key."""


def trace_masks(skeleton: Skeleton, wiring: Wiring) -> tuple[tuple[Mask, ...], ...]:
    """For each decoder layer. The model is asked for the rules of its masks, since a window may exceed any sample."""
    skeleton.model.config._attn_implementation = _IMPLEMENTATION
    inputs = {"input_ids": torch.ones(1, 5, dtype=torch.int64)}
    calls = Trunk(skeleton, torch.device("cpu")).calls(wiring, inputs, {}, skeleton.layer_count)
    window_of = cache(_window)
    return tuple(tuple(Mask(path, window_of(rule)) for path, rule in leaves(call, _Rule).items()) for call in calls)


def _window(rule: _Rule) -> int | None:
    def visible(query: int) -> Tensor:
        zero = torch.tensor(0)
        return rule.is_visible(zero, zero, torch.tensor(query), torch.arange(query + 2))

    reach = int(visible(_FAR).sum())
    for query in (0, 3, reach - 1, reach, min(_FAR, 2 * reach + 1)):
        distances = query - torch.arange(query + 2)
        if not torch.equal(visible(query), (distances >= 0) & ((distances < reach) | (reach > _FAR))):
            raise UnsupportedModelError("its attention mask is neither causal nor a sliding window")
    return None if reach > _FAR else reach


def _rule_of(*, mask_function: Callable[..., Tensor], **_: Any) -> _Rule:
    return _Rule(mask_function)


AttentionInterface.register(_IMPLEMENTATION, attend)
AttentionMaskInterface.register(_IMPLEMENTATION, _rule_of)
