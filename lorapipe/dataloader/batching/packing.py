"""Filling a token budget. Items come in the order given, and are named by their place in it."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np


def pack(costs: Sequence[int], capacity: int) -> Iterator[list[int]]:
    """Take items in order while they leave a usable gap, then close the gap with the best fit among all the rest.

    Unlike packing by decreasing size, this keeps each bin a mostly random sample. An item over capacity goes alone.
    """
    # The items of each size stand together in `by_size`, and `waiting` holds the stretch of them not yet used to fill.
    by_size = np.array(costs, np.min_scalar_type(max(costs))).argsort(kind="stable").data
    sizes = sorted(counts := Counter(costs))
    waiting = dict(zip(sizes, pairwise(accumulate(map(counts.__getitem__, sizes), initial=0)), strict=True))
    usable_gap = costs[by_size[len(costs) // 4]]
    placed = bytearray(len(costs))

    def best_fit(room: int, earliest: int) -> int | None:
        while at := bisect_right(sizes, room):
            start, end = waiting[size := sizes[at - 1]]
            if (start := bisect_left(by_size, earliest, start, end)) < end:
                waiting[size] = start + 1, end
                return by_size[start]
            del sizes[at - 1]
        return None

    items: list[int] = []
    room = -1
    for item, cost in enumerate(costs):
        if placed[item]:
            continue
        if room - cost < usable_gap:
            while (filler := best_fit(room, item)) is not None:
                items.append(filler)
                placed[filler] = True
                room -= costs[filler]
            room = -1
            if placed[item]:
                continue
            if items:
                yield items
            items, room = [], capacity
        items.append(item)
        placed[item] = True
        room -= cost
    yield items


def pack_padded(lengths: Sequence[int], widths: Sequence[int], capacity: int) -> Iterator[list[int]]:
    """Each item is `width` sequences, and a bin costs its sequences times its longest."""
    items: list[int] = []
    longest = sequences = 0
    for item, (length, width) in enumerate(zip(lengths, widths, strict=True)):
        longest, sequences = max(longest, length), sequences + width
        if longest * sequences > capacity and items:
            yield items
            items, longest, sequences = [], length, width
        items.append(item)
    if items:
        yield items
