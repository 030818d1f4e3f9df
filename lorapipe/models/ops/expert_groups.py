"""Sorting a micro-batch's tokens into groups of experts, each of which runs as one batched matmul.

Within a group every expert's tokens are padded to those of the busiest, so experts with similar loads go together.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

FEW_EXPERTS = 8
"""Up to this many run one by one, which costs few calls and no padding."""
GPU_GROUP_BYTES = 2**29
CPU_GROUP_BYTES = 2**22
"""The most that a group's expanded matrices take. On a CPU they should stay in its cache."""
PADDING_SHARE, FREE_PADDING = 0.25, 8
"""A group may be padded by that share of its tokens, and by so many tokens for each expert."""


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


@dataclass(frozen=True)
class Dispatch:
    """Rows are the groups' inputs, end to end. A choice is one of a token's experts."""

    groups: list[Group]
    experts: Tensor
    """The groups', end to end."""
    rows: Tensor
    """Of each choice: [tokens, experts a token]."""
    choices: Tensor
    """Of each row, as a flat index. Padding repeats the first choice, and its output is never read."""

    @classmethod
    def of(cls, chosen: Tensor, expert_count: int, largest_group: int) -> "Dispatch":
        loads = _loads(chosen, expert_count, is_uneven=largest_group > 1)
        groups = form_groups(loads, largest_group)
        experts = [expert for group in groups for expert in group.experts]
        starts = accumulate((group.length for group in groups for _ in group.experts), initial=0)
        first_row = dict(zip(experts, starts, strict=False))
        shifts = [first_row.get(expert, 0) - before for expert, before in enumerate(accumulate(loads[:-1], initial=0))]
        table = torch.tensor([*shifts, *experts]).to(chosen.device, non_blocking=True)

        by_expert, order = chosen.flatten().sort(stable=True)
        sorted_rows = torch.arange(len(order), device=chosen.device) + table[by_expert]
        rows = torch.empty_like(order).scatter_(0, order, sorted_rows)
        choices = order.new_zeros(sum(group.rows for group in groups)).scatter_(0, sorted_rows, order)
        return cls(groups, table[expert_count:], rows.view(chosen.shape), choices)

    def send(self, hidden: Tensor, scales: Tensor | None = None) -> Sequence[Tensor]:
        """Each group's [rows, width], from [tokens, width]. `scales` has a factor for each choice."""
        inputs = _GatherTokens.apply(hidden, self.choices // self.rows.shape[1], self.rows)
        if scales is not None:
            inputs = inputs * scales.flatten().index_select(0, self.choices)[:, None]
        return inputs.split([group.rows for group in self.groups])

    def receive(self, outputs: list[Tensor]) -> Tensor:
        """[tokens, experts a token, width]"""
        return torch.cat(outputs).index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape)

    def split(self, by_expert: Tensor) -> Sequence[Tensor]:
        """Each group's part of a tensor whose first axis is the experts."""
        return by_expert.index_select(0, self.experts).split(self.sizes)

    @property
    def sizes(self) -> list[int]:
        return [len(group.experts) for group in self.groups]


class _GatherTokens(torch.autograd.Function):
    """The way back is a gather too. Autograd's own adds atomically on a GPU, in an order that varies."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return hidden.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (rows,) = ctx.saved_tensors
        return gradients[0].index_select(0, rows.flatten()).unflatten(0, rows.shape).sum(dim=1), None, None


def _loads(chosen: Tensor, expert_count: int, *, is_uneven: bool) -> list[int]:
    """Tokens for each expert. This is the layer's one read from the device."""
    if not chosen.is_meta:
        return torch.bincount(chosen.flatten(), minlength=expert_count).tolist()
    # A dry run has no values. Where that makes padding, its loads rise evenly from none to twice the mean.
    bounds = [round(chosen.numel() * (index / expert_count) ** (1 + is_uneven)) for index in range(expert_count + 1)]
    return [stop - start for start, stop in pairwise(bounds)]
