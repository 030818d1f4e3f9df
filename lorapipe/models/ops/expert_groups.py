"""Sorting a micro-batch's tokens by expert, into rows that a few matmuls can take.

`grouped_mm` takes the rows as they are. Where it is slow, experts with similar loads form a group, in which each one's
rows are padded to those of the busiest, and a group is one batched matmul.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorapipe.core.transfer import to_device
from lorapipe.models.opaque import opaque

PADDING_SHARE, FREE_PADDING = 0.25, 8
"""A group may be padded by that share of its tokens, and by so many tokens for each expert."""
BUSIEST_LOAD = 4
"""In a dry run, which has no values, the busiest expert is given so many times the mean load."""


class Group(NamedTuple):
    experts: tuple[int, ...]
    length: int
    """Rows for each expert."""

    @property
    def rows(self) -> int:
        return len(self.experts) * self.length


def form_groups(loads: Sequence[int], largest: int) -> list[Group]:
    """Of at most `largest` experts each. An expert that no token chose is in none."""
    chosen = [expert for expert, load in enumerate(loads) if load]
    if largest == 1:
        return [Group((expert,), loads[expert]) for expert in chosen]
    groups: list[list[int]] = []
    tokens = 0
    for expert in sorted(chosen, key=lambda expert: -loads[expert]):
        tokens += loads[expert]
        size = len(groups[-1]) + 1 if groups else largest + 1
        if size <= largest and size * (loads[groups[-1][0]] - FREE_PADDING) <= (1 + PADDING_SHARE) * tokens:
            groups[-1].append(expert)
        else:
            groups.append([expert])
            tokens = loads[expert]
    return [Group(tuple(experts), loads[experts[0]]) for experts in groups]


class Dispatch(NamedTuple):
    """A choice is one of a token's experts. No shape here depends on what was chosen, so a layer compiles once."""

    rows: Tensor
    """Of each choice: [tokens, experts a token]."""
    choices: Tensor
    """Of each row, as a flat index; and -1 for padding."""
    experts: Tensor
    """[experts]. For `grouped_mm`, where each one's rows end. For groups, their order among the rows."""
    groups: Tensor | None
    """[experts, 3] on the host: each group's first expert, its number of experts, and their length; then zeros."""

    @classmethod
    def of(cls, chosen: Tensor, expert_count: int, largest_group: int | None) -> "Dispatch":
        """Without `largest_group` it is for `grouped_mm`, and the host never waits for the device."""
        by_expert, order = chosen.flatten().sort(stable=True)
        bounds = torch.searchsorted(by_expert, torch.arange(expert_count + 1, device=chosen.device, dtype=chosen.dtype))
        count = order.shape[0]
        places = torch.arange(count, device=chosen.device)
        if largest_group is None:
            return cls(order.scatter(0, order, places).view(chosen.shape), order, bounds[1:].int(), None)
        (shifts, experts), groups = _plan_groups(bounds, count, largest_group)
        places = places + shifts[by_expert]
        padding = count // round(1 / PADDING_SHARE) + FREE_PADDING * expert_count if largest_group > 1 else 0
        choices = order.new_full((count + padding,), -1).scatter(0, places, order)
        return cls(order.scatter(0, order, places).view(chosen.shape), choices, experts, groups)

    def send(self, hidden: Tensor) -> Tensor:
        """[rows, width], from [tokens, width]. Padding repeats the first token."""
        return _Send.apply(hidden, self.choices.clamp(min=0) // self.rows.shape[1], self.rows)

    def of_rows(self, by_choice: Tensor) -> Tensor:
        """[rows], from [tokens, experts a token]."""
        return by_choice.flatten().index_select(0, self.choices.clamp(min=0))

    def receive(self, outputs: Tensor) -> Tensor:
        """[tokens, experts a token, width], from [rows, width]."""
        return _Receive.apply(outputs, self.rows.flatten(), self.choices).unflatten(0, self.rows.shape)


class Tile(NamedTuple):
    """Where a group lies."""

    first_expert: int
    experts: slice
    """In the dispatch's order of experts."""
    rows: slice

    def of(self, rows: Tensor) -> Tensor:
        """[experts, length, width], from [rows, width]."""
        return rows[self.rows].unflatten(0, (self.experts.stop - self.experts.start, -1))


def tiles(groups: Tensor) -> Iterator[Tile]:
    place = row = 0
    for first_expert, size, length in groups.tolist():
        if not size:
            return
        yield Tile(first_expert, slice(place, place + size), slice(row, row + size * length))
        place, row = place + size, row + size * length


def _blank_plan(bounds: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return bounds.new_empty(2, bounds.shape[0] - 1), bounds.new_empty(bounds.shape[0] - 1, 3, device="cpu")


@opaque(_blank_plan)
def _plan_groups(bounds: Tensor, count: int, largest: int) -> tuple[Tensor, Tensor]:
    """How far each expert's rows move and the experts' order, and the groups. Here the host waits for the device."""
    starts = _skewed_bounds(count, len(bounds) - 1) if bounds.is_meta else bounds.tolist()
    loads = [stop - start for start, stop in pairwise(starts)]
    groups = form_groups(loads, largest)
    order = [expert for group in groups for expert in group.experts]
    first_rows = dict(zip(order, accumulate((g.length for g in groups for _ in g.experts), initial=0), strict=False))
    shifts = [first_rows.get(expert, 0) - start for expert, start in enumerate(starts[:-1])]
    order += [expert for expert, load in enumerate(loads) if not load]
    table = [(group.experts[0], len(group.experts), group.length) for group in groups]
    table += [(0, 0, 0)] * (len(loads) - len(groups))
    return to_device(torch.tensor([shifts, order]), bounds.device), torch.tensor(table)


def _skewed_bounds(count: int, expert_count: int) -> list[int]:
    """Each expert has a fixed share less than the one before."""
    low, high = 0.0, 1.0
    for _ in range(40):
        ratio = (low + high) / 2
        total = math.fsum(ratio**index for index in range(expert_count))
        low, high = (ratio, high) if expert_count / total > BUSIEST_LOAD else (low, ratio)
    shares = accumulate((ratio**index / total for index in range(expert_count)), initial=0.0)
    return [round(count * share) for share in shares]


class _Send(torch.autograd.Function):
    """The way back is a gather too. Autograd's own adds atomically on a GPU, in an order that varies."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return hidden.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (rows,) = ctx.saved_tensors
        return gradients[0].index_select(0, rows.flatten()).unflatten(0, rows.shape).sum(dim=1), None, None


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outputs: Tensor, rows: Tensor, choices: Tensor) -> Tensor:
        ctx.save_for_backward(choices)
        return outputs.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (choices,) = ctx.saved_tensors
        return gradients[0].index_select(0, choices.clamp(min=0)).masked_fill_(choices[:, None] < 0, 0), None, None
