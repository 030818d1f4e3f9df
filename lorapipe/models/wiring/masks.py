"""Which arguments of a layer are attention masks, and the window that each stands for."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionMaskInterface

from lorapipe.models.skeleton import Skeleton, UnsupportedModelError
from lorapipe.models.wiring.calls import Path, leaves
from lorapipe.models.wiring.slots import Wiring
from lorapipe.models.wiring.trunk import Trunk

_IMPLEMENTATION = "lorapipe_mask_rules"
_NEAR = 4096
_FAR = 2**30 + 17
"""A position beyond any window."""


class Mask(NamedTuple):
    path: Path
    window: int | None


@dataclass(frozen=True)
class _Rule:
    is_visible: Callable[..., Tensor]
    """Of a row, a head, a query and a key."""

    def __getitem__(self, slices: tuple[slice, ...]) -> "_Rule":
        """Gemma 4 cuts its masks down to the tokens whose logits are wanted, which here are all."""
        if any(each is not Ellipsis and (each.start or each.stop or each.step) for each in slices):
            raise UnsupportedModelError("it cuts its attention masks")
        return self


def trace_masks(skeleton: Skeleton, wiring: Wiring) -> tuple[tuple[Mask, ...], ...]:
    """For each decoder layer. The model is asked for the rules of its masks, since a window may exceed any sample."""
    skeleton.model.config._attn_implementation = _IMPLEMENTATION
    inputs = {"input_ids": torch.ones(1, 5, dtype=torch.int64)}
    calls = Trunk(skeleton, torch.device("cpu")).calls(wiring, inputs, {}, skeleton.layer_count)
    window_of = cache(_window)
    return tuple(tuple(Mask(path, window_of(rule)) for path, rule in leaves(call, _Rule).items()) for call in calls)


def _window(rule: _Rule) -> int | None:
    def sees(query: int, distances: Tensor) -> Tensor:
        return rule.is_visible(torch.tensor(0), torch.tensor(0), torch.tensor(query), query - distances)

    reach = bisect_left(range(_FAR + 1), True, key=lambda distance: not sees(_FAR, torch.tensor(distance)))
    near = torch.arange(-_NEAR, _NEAR)
    samples = torch.cat([near, reach + near, 2 ** torch.arange(_FAR.bit_length())])
    for query in (0, 3, reach - 1, reach, 2 * reach + 1, _FAR):
        distances = samples[samples <= query]
        if not torch.equal(sees(query, distances), (distances >= 0) & ((distances < reach) | (reach > _FAR))):
            raise UnsupportedModelError("its attention mask is neither causal nor a sliding window")
    return None if reach > _FAR else reach


def _rule_of(*, mask_function: Callable[..., Tensor], **_: Any) -> _Rule:
    return _Rule(mask_function)


AttentionMaskInterface.register(_IMPLEMENTATION, _rule_of)
