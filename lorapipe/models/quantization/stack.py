"""The matrices of many experts in one set of tensors, so that any group of them is expanded in one call."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import torch
from torch import Tensor

from lorapipe.models.quantization.frozen import FrozenWeight, Move


@dataclass(frozen=True)
class WeightStack(FrozenWeight):
    """[experts, outputs, inputs]"""

    form: FrozenWeight
    """One expert's matrix, with its tensors on the meta device."""
    parts: tuple[Tensor, ...]
    """Each of those tensors, for all experts."""

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.parts[0]), *self.form.shape))

    def dequantize(self) -> Tensor:
        return self._with_parts(self.parts).dequantize_stacked()

    def moved(self, move: Move) -> Self:
        return replace(self, parts=tuple(map(move, self.parts)))

    def __getitem__(self, experts: int | Tensor) -> FrozenWeight:
        if isinstance(experts, int):
            return self._with_parts(part[experts] for part in self.parts)
        # Indexing has no kernel for FP8, so values of one byte are picked as bytes.
        return self.moved(lambda part: _as_bytes(part).index_select(0, experts).view(part.dtype))

    def _with_parts(self, parts: Iterable[Tensor]) -> FrozenWeight:
        remaining = iter(parts)
        return self.form.moved(lambda _: next(remaining))


@dataclass(frozen=True)
class WeightList(FrozenWeight):
    """[experts, outputs, inputs], as matrices that are multiplied one by one."""

    members: tuple[FrozenWeight, ...]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.members), *self.members[0].shape))

    def dequantize(self) -> Tensor:
        return torch.stack([member.dequantize() for member in self.members])

    def moved(self, move: Move) -> Self:
        return replace(self, members=tuple(member.moved(move) for member in self.members))

    def __getitem__(self, expert: int) -> FrozenWeight:
        return self.members[expert]


@dataclass(frozen=True)
class SplitStack(FrozenWeight):
    """A stack whose first experts are offloaded. It is joined on the device for each matmul."""

    members: tuple[FrozenWeight, WeightStack]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((sum(member.shape[0] for member in self.members), *self.members[0].shape[1:]))

    def on_device(self) -> WeightStack:
        pairs = zip(self.members[0].on_device().tensors, self.members[1].parts, strict=True)
        parts = (torch.cat([_as_bytes(first), _as_bytes(rest)]).view(rest.dtype) for first, rest in pairs)
        return replace(self.members[1], parts=tuple(parts))

    def dequantize(self) -> Tensor:
        return self.on_device().dequantize()

    def moved(self, move: Move) -> Self:
        return replace(self, members=(self.members[0].moved(move), self.members[1].moved(move)))


def stack_weights(weights: Iterator[FrozenWeight], count: int) -> WeightStack | Iterator[FrozenWeight]:
    """Reads them one by one. They are returned unstacked if their format does not stack or they differ in layout."""
    first = next(weights)
    if first.layout is None:
        return chain([first], weights)
    stack = WeightStack(_form(first), tuple(part.new_empty(count, *part.shape) for part in first.tensors))
    if stack.parts[0].is_meta:
        return stack
    for index, weight in enumerate(chain([first], weights)):
        if weight.layout != first.layout:
            return chain([stack[earlier].moved(torch.clone) for earlier in range(index)], [weight], weights)
        for place, part in zip(stack.parts, weight.tensors, strict=True):
            place[index].copy_(part)
    return stack


def _form(weight: FrozenWeight) -> FrozenWeight:
    return weight.moved(lambda part: torch.empty_like(part, device="meta"))


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
