"""The batch plan: an epoch's micro-batches, as a pure function of the rows, the seed and the budget."""

from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np

from lorapipe.dataloader.packing import pack, pack_padded
from lorapipe.dataloader.rows import Numbers

# Checkpoints record it. Raise it with any change that moves a row to another micro-batch.
PLAN_VERSION = 1


@dataclass(frozen=True)
class Budget:
    rows: int = 1
    tokens: int | None = None
    """Wins over `rows`."""
    packed: bool = True
    group_by_length: bool = False


@dataclass(frozen=True)
class Sharing:
    """What the rows begin with in common. It may understate what the engine shares, but never overstates it."""

    pair_prefix: Numbers
    group: Numbers
    """From 1; 0 is no group."""
    group_prefix: Numbers


@dataclass(frozen=True)
class Plan:
    order: Numbers
    """Every row once."""
    bounds: Numbers
    """Micro-batch `i` is `order[bounds[i] : bounds[i + 1]]`."""

    @classmethod
    def of_sizes(cls, order: Numbers, sizes: Numbers) -> "Plan":
        return cls(order, np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64))

    @classmethod
    def of_bins(cls, items: Numbers, bins: list[list[int]]) -> "Plan":
        places = np.fromiter(chain.from_iterable(bins), np.int64, len(items))
        return cls.of_sizes(items[places], np.fromiter(map(len, bins), np.int64, len(bins)))

    @classmethod
    def joined(cls, plans: "list[Plan]") -> "Plan":
        return cls.of_sizes(np.concatenate([p.order for p in plans]), np.concatenate([p.sizes for p in plans]))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> Numbers:
        return self.order[self.bounds[index] : self.bounds[index + 1]]

    @property
    def sizes(self) -> Numbers:
        return np.diff(self.bounds)

    def reordered(self, indices: Numbers) -> "Plan":
        sizes = self.sizes[indices]
        shifts = np.repeat(self.bounds[indices] - (np.cumsum(sizes) - sizes), sizes)
        return Plan.of_sizes(self.order[np.arange(len(shifts)) + shifts], sizes)

    def sums(self, values: Numbers) -> Numbers:
        """`values` are in plan order."""
        return np.add.reduceat(values, self.bounds[:-1])


class _Shuffler:
    """Sorts raw bits, because NumPy promises a stable stream for its bit generators only. No seed, no shuffling."""

    def __init__(self, seed: int | None) -> None:
        self._bits = None if seed is None else np.random.PCG64(seed)

    def permutation(self, count: int) -> Numbers:
        return np.arange(count) if self._bits is None else np.argsort(self._bits.random_raw(count))


class Planner:
    def __init__(self, lengths: Numbers, budget: Budget, sharing: Sharing | None = None) -> None:
        """`lengths` has two columns; the second is 0 unless the row is a preference pair."""
        self._lengths, self._budget = lengths, budget
        self._sharing = sharing or Sharing(*np.zeros((3, len(lengths)), np.int64))
        self._longest, self._tokens = np.maximum(*lengths.T), np.add(*lengths.T)
        self._widths = 1 + (lengths[:, 1] > 0)
        self._own_cost = self._tokens - self._sharing.pair_prefix - self._sharing.group_prefix

    def plan(self, seed: int | None, largest_first: bool = False) -> Plan:
        shuffler = _Shuffler(seed)
        rows = shuffler.permutation(len(self._lengths))
        if self._budget.group_by_length:
            rows = rows[np.argsort(-self._longest[rows], kind="stable")]
        if self._budget.tokens is None:
            plan = self._by_rows(rows, shuffler)
        elif not self._budget.packed:
            bins = pack_padded(self._longest[rows].tolist(), self._widths[rows].tolist(), self._budget.tokens)
            plan = Plan.of_bins(rows, bins)
        else:
            plan = self._by_tokens(rows, self._budget.tokens)
        indices = shuffler.permutation(len(plan))
        if largest_first:
            longest = np.maximum.reduceat(self._longest[plan.order], plan.bounds[:-1])
            keys = (plan.sums(self._tokens[plan.order]), longest, self.costs(plan))
            largest = np.lexsort(keys)[-1]
            indices = np.concatenate([[largest], indices[indices != largest]])
        return plan.reordered(indices)

    def computed_lengths(self, plan: Plan) -> Numbers:
        """In plan order. The first row of a group in each micro-batch computes the group's prefix for all."""
        lengths = self._lengths[plan.order]
        lengths[:, 1] -= self._sharing.pair_prefix[plan.order]
        if (group := self._sharing.group[plan.order]).any():
            _, firsts = np.unique(np.repeat(np.arange(len(plan)), plan.sizes) << 32 | group, return_index=True)
            saved = self._sharing.group_prefix[plan.order]
            saved[firsts] = 0
            lengths[:, 0] -= saved
        return lengths

    def costs(self, plan: Plan) -> Numbers:
        """The tokens that each micro-batch computes, padding included."""
        if self._budget.packed:
            return plan.sums(np.add(*self.computed_lengths(plan).T))
        return plan.sums(self._widths[plan.order]) * np.maximum.reduceat(self._longest[plan.order], plan.bounds[:-1])

    def _groups(self, rows: Numbers) -> Plan:
        """The rows of each group in the order given, and each row of no group on its own."""
        group = self._sharing.group[rows]
        first_of_group = np.zeros(group.max() + 1, np.int64)
        np.maximum.at(first_of_group, group, len(rows) - np.arange(len(rows)))
        rank = np.where(group > 0, len(rows) - first_of_group[group], np.arange(len(rows)))
        sizes = np.bincount(rank)
        return Plan.of_sizes(rows[np.argsort(rank, kind="stable")], sizes[sizes > 0])

    def _by_rows(self, rows: Numbers, shuffler: _Shuffler) -> Plan:
        size, group = self._budget.rows, self._sharing.group[rows]
        in_commonest = group == np.argmax(np.bincount(group))
        commonest = self._even_out(rows[in_commonest], shuffler)
        groups = Plan(commonest, np.array([0, len(commonest)]))
        if not in_commonest.all():
            groups = Plan.joined([groups, self._groups(rows[~in_commonest])])
        # Each group fills what micro-batches it can, and what is left of them all fills the rest.
        place = np.arange(len(rows)) - np.repeat(groups.bounds[:-1], groups.sizes)
        fills = place < np.repeat(groups.sizes // size * size, groups.sizes)
        order = np.concatenate([groups.order[fills], groups.order[~fills]])
        return Plan(order, np.append(np.arange(0, len(rows), size), len(rows)))

    def _even_out(self, rows: Numbers, shuffler: _Shuffler) -> Numbers:
        """Give each micro-batch one row from each band of lengths, so that no stage waits long for another.

        The longest rows of the bands stay together: they make the largest micro-batch, packed or padded.
        """
        size = self._budget.rows
        count = len(rows) // size
        if size == 1 or count == 0 or self._budget.group_by_length:
            return rows
        rows = np.roll(rows, -int(np.argmax(self._longest[rows])))
        full, rest = rows[: count * size], rows[count * size :]
        bands = full[np.argsort(-self._longest[full], kind="stable")].reshape(size, count)
        for band in bands:
            band[1:] = band[1:][shuffler.permutation(count - 1)]
        return np.concatenate([bands.T.ravel(), rest])

    def _by_tokens(self, rows: Numbers, capacity: int) -> Plan:
        if not self._sharing.group.any():
            return Plan.of_bins(rows, pack(self._own_cost[rows].tolist(), capacity))
        # Each group is packed into parcels that pay for its prefix once, and then the parcels are packed.
        groups = self._groups(rows)
        prefixes = self._sharing.group_prefix[groups.order[groups.bounds[:-1]]]
        own = self._own_cost[groups.order]
        fits = (groups.sums(own) + prefixes <= capacity) | (groups.sizes == 1)
        parcels = groups.reordered(np.flatnonzero(fits))
        if not fits.all():
            large, bins = groups.reordered(np.flatnonzero(~fits)), []
            costs = self._own_cost[large.order].tolist()
            for (start, end), prefix in zip(pairwise(large.bounds.tolist()), prefixes[~fits].tolist(), strict=True):
                bins += [[start + item for item in items] for items in pack(costs[start:end], capacity - prefix)]
            parcels = Plan.joined([Plan.of_bins(large.order, bins), parcels])
        outer = Plan.of_bins(np.arange(len(parcels)), pack(self.costs(parcels).tolist(), capacity))
        return Plan.of_sizes(parcels.reordered(outer.order).order, outer.sums(parcels.sizes[outer.order]))
