"""The batch sampler: an epoch's micro-batches, as a pure function of the rows, the seed and the budget."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from lorapipe.dataloader.batching.packing import pack, pack_padded
from lorapipe.dataloader.batching.rows import Numbers

# Checkpoints record it. Raise it with any change, here or in `packing` or `prefixes`, that moves a row.
PLAN_VERSION = 1
_SORTED_MICRO_BATCHES = 128


@dataclass(frozen=True)
class Budget:
    rows: int = 1
    tokens: int | None = None
    """Wins over `rows`."""
    packed: bool = True
    group_by_length: bool = False
    shares_prefixes: bool = False


@dataclass(frozen=True)
class Sharing:
    """What the rows begin with in common. It may understate what the engine shares, but never overstates it."""

    pair_prefix: Numbers
    group: Numbers
    """From 1; 0 is no group."""
    group_prefix: Numbers


@dataclass(frozen=True)
class BatchPlan:
    order: Numbers
    """Every row once."""
    bounds: Numbers
    """Micro-batch `i` is `order[bounds[i] : bounds[i + 1]]`."""

    @classmethod
    def of_sizes(cls, order: Numbers, sizes: Numbers) -> "BatchPlan":
        return cls(order, np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64))

    @classmethod
    def of_bins(cls, items: Numbers, bins: Iterable[list[int]]) -> "BatchPlan":
        places, bounds = array("q"), array("q", [0])  # Lists of Python's integers would take several times the memory.
        for members in bins:
            places.extend(members)
            bounds.append(len(places))
        return cls(items[np.asarray(places)], np.asarray(bounds))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> Numbers:
        return self.order[self.bounds[index] : self.bounds[index + 1]]

    @property
    def sizes(self) -> Numbers:
        return np.diff(self.bounds)

    def reordered(self, indices: Numbers) -> "BatchPlan":
        sizes = self.sizes[indices]
        shifts = np.repeat(self.bounds[indices] - (np.cumsum(sizes) - sizes), sizes)
        return BatchPlan.of_sizes(self.order[np.arange(len(shifts)) + shifts], sizes)

    @property
    def places(self) -> Numbers:
        """In plan order, each row's place within its micro-batch."""
        return np.arange(len(self.order)) - np.repeat(self.bounds[:-1], self.sizes)

    def sums(self, values: Numbers) -> Numbers:
        """`values` are in plan order."""
        return np.add.reduceat(values, self.bounds[:-1])

    def maxima(self, values: Numbers) -> Numbers:
        return np.maximum.reduceat(values, self.bounds[:-1])


class _Shuffler:
    """Sorts raw bits, because NumPy promises a stable stream for its bit generators only. No seed, no shuffling."""

    def __init__(self, seed: int | None) -> None:
        self._bits = None if seed is None else np.random.PCG64(seed)

    def keys(self, count: int) -> NDArray[np.uint64]:
        return np.arange(count, dtype=np.uint64) if self._bits is None else self._bits.random_raw(count)

    def permutation(self, count: int) -> Numbers:
        return np.argsort(self.keys(count))


def _in_waves(indices: Numbers, costs: Numbers) -> Numbers:
    """Sort stretches of the list by cost, falling and rising in turn, so that any slice holds micro-batches alike."""
    stretches = max(-(-len(indices) // _SORTED_MICRO_BATCHES), 2)
    stretch = np.arange(len(indices)) * stretches // len(indices)
    return indices[np.lexsort((np.where(stretch % 2, 1, -1) * costs[indices], stretch))]


class BatchSampler:
    """Under a row budget, neither `packed` nor `shares_prefixes` moves a row, so neither changes what a run learns."""

    def __init__(self, lengths: Numbers, budget: Budget, sharing: Sharing | None = None) -> None:
        """`lengths` has two columns; the second is 0 unless the row is a preference pair."""
        self._lengths, self._budget = lengths, budget
        plans_for_sharing = budget.shares_prefixes or budget.tokens is None
        self._sharing = sharing if sharing and plans_for_sharing else Sharing(*np.zeros((3, len(lengths)), np.int64))
        self._longest, self._tokens = np.maximum(*lengths.T), np.add(*lengths.T)
        self._widths = 1 + (lengths[:, 1] > 0)
        self._own_cost = self._tokens - self._sharing.pair_prefix - self._sharing.group_prefix

    def plan(self, seed: int | None, largest_first: bool = False) -> BatchPlan:
        shuffler = _Shuffler(seed)
        rows = shuffler.permutation(len(self._lengths))
        if self._budget.group_by_length:
            rows = rows[np.argsort(-self._longest[rows], kind="stable")]
        if self._budget.tokens is None:
            plan = self._by_rows(rows, shuffler)
        elif not self._budget.packed:
            bins = pack_padded(self._longest[rows].data, self._widths[rows].data, self._budget.tokens)
            plan = BatchPlan.of_bins(rows, bins)
        else:
            plan = self._by_tokens(rows, self._budget.tokens)
        indices = shuffler.permutation(len(plan))
        if self._budget.tokens is None and self._budget.group_by_length:
            indices = _in_waves(indices, plan.sums(self._tokens[plan.order]))
        if largest_first:
            largest = self._largest(plan)
            indices = np.concatenate([largest, indices[~np.isin(indices, largest)]])
        return plan.reordered(indices)

    def computed_lengths(self, plan: BatchPlan) -> Numbers:
        """In plan order."""
        return self._shared_lengths(plan) if self._budget.shares_prefixes else self._lengths[plan.order]

    def costs(self, plan: BatchPlan) -> Numbers:
        """The tokens that each micro-batch computes, padding included."""
        return plan.sums(np.add(*self.computed_lengths(plan).T)) if self._budget.packed else self._padded_costs(plan)

    def _shared_lengths(self, plan: BatchPlan) -> Numbers:
        """The first row of a group in each micro-batch computes the group's prefix for all."""
        lengths = self._lengths.take(plan.order, axis=0)
        lengths[:, 1] -= self._sharing.pair_prefix[plan.order]
        if (group := self._sharing.group[plan.order]).any():
            _, firsts = np.unique(np.repeat(np.arange(len(plan)), plan.sizes) << 32 | group, return_index=True)
            saved = self._sharing.group_prefix[plan.order]
            saved[firsts] = 0
            lengths[:, 0] -= saved
        return lengths

    def _padded_costs(self, plan: BatchPlan) -> Numbers:
        return plan.sums(self._widths[plan.order]) * plan.maxima(self._longest[plan.order])

    def _largest(self, plan: BatchPlan) -> list[int]:
        """Under a row budget, the largest with shared prefixes, without them, and padded. Mostly these are one."""
        tokens, longest = plan.sums(self._tokens[plan.order]), plan.maxima(self._longest[plan.order])
        if self._budget.tokens is None:
            measures = [plan.sums(np.add(*self._shared_lengths(plan).T)), tokens, self._padded_costs(plan)]
        else:
            measures = [self.costs(plan)]
        return list(dict.fromkeys(int(np.lexsort((tokens, longest, costs))[-1]) for costs in measures))

    def _groups(self, rows: Numbers, group: Numbers) -> BatchPlan:
        """The rows of each group in the order given, and each row of group 0 on its own."""
        first_of_group = np.zeros(group.max() + 1, np.int64)
        np.maximum.at(first_of_group, group, len(rows) - np.arange(len(rows)))
        rank = np.where(group > 0, len(rows) - first_of_group[group], np.arange(len(rows)))
        sizes = np.bincount(rank)
        return BatchPlan.of_sizes(rows[np.argsort(rank, kind="stable")], sizes[sizes > 0])

    def _by_rows(self, rows: Numbers, shuffler: _Shuffler) -> BatchPlan:
        """Each group fills what micro-batches it can, and what is left of them all fills the rest."""
        size = self._budget.rows
        if size > 1:
            rows = np.roll(rows, -int(np.argmax(self._longest[rows])))  # So that the longest row is not left over.
            groups = self._groups(rows, self._sharing.group[rows] + 1)
            filled = groups.sizes // size * size
            fills = groups.places < np.repeat(filled, groups.sizes)
            full = BatchPlan.of_sizes(groups.order[fills], filled)
            order = full.order if self._budget.group_by_length else self._even_out(full, shuffler)
            rows = np.concatenate([order, groups.order[~fills]])
        return BatchPlan(rows, np.append(np.arange(0, len(rows), size), len(rows)))

    def _even_out(self, groups: BatchPlan, shuffler: _Shuffler) -> Numbers:
        """Give each micro-batch one row from each band of its group's lengths, so that no stage waits long for another.

        The longest rows of the bands stay together: they make the largest micro-batch, packed or padded.
        """
        size, start = self._budget.rows, np.repeat(groups.bounds[:-1], groups.sizes)
        rows = groups.order[np.lexsort((-self._longest[groups.order], start))]
        band, rank = np.divmod(groups.places, np.repeat(groups.sizes // size, groups.sizes))
        keys = np.zeros(len(rows), np.uint64)
        keys[rank > 0] = shuffler.keys(int(np.count_nonzero(rank)))
        order = np.empty_like(rows)
        order[start + rank * size + band] = rows[np.lexsort((keys, start + band))]
        return order

    def _by_tokens(self, rows: Numbers, capacity: int) -> BatchPlan:
        if not self._sharing.group.any():
            return BatchPlan.of_bins(rows, pack(self._own_cost[rows].data, capacity))
        # Each group is packed into parcels that pay for its prefix once, and then the parcels are packed.
        groups = self._groups(rows, self._sharing.group[rows])
        prefixes = self._sharing.group_prefix[groups.order[groups.bounds[:-1]]]
        own = self._own_cost[groups.order]
        fits = (groups.sums(own) + prefixes <= capacity) | (groups.sizes == 1)
        parcels = groups.reordered(np.flatnonzero(fits))
        if not fits.all():
            large = groups.reordered(np.flatnonzero(~fits))
            costs = self._own_cost[large.order].data
            bins = (
                [start + item for item in items]
                for (start, end), prefix in zip(pairwise(large.bounds.tolist()), prefixes[~fits].tolist(), strict=True)
                for items in pack(costs[start:end], capacity - prefix)
            )
            split = BatchPlan.of_bins(large.order, bins)
            parcels = BatchPlan.of_sizes(np.append(split.order, parcels.order), np.append(split.sizes, parcels.sizes))
        outer = BatchPlan.of_bins(np.arange(len(parcels)), pack(self.costs(parcels).data, capacity))
        return BatchPlan.of_sizes(parcels.reordered(outer.order).order, outer.sums(parcels.sizes[outer.order]))
