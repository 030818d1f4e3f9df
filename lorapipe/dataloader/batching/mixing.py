"""Which rows are held out, and how often each of the others comes in an epoch.

Every choice goes by a hash of the row's content. None depends on the seed or on the order of the file, and adding rows
moves few of the old ones.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lorapipe.dataloader.batching.rows import Numbers, Selection
from lorapipe.errors import UserError

# Odd multipliers, which reorder the hashes so that one choice says nothing about another.
_SUBSAMPLE, _REPEAT = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xC2B2AE3D27D4EB4F)
_MAX_ROWS = 2**31


def split_off_eval(whole: Selection, eval_size: float) -> tuple[Selection, Selection]:
    """The rows to train on and those held out. Copies of a row stay on one side wherever the count allows."""
    count = int(eval_size) if eval_size >= 1 else math.ceil(round(eval_size * len(whole), 6))
    if count >= len(whole):
        raise UserError(
            f"{whole.name}: eval_size = {eval_size:g} leaves none of its {len(whole):,} rows to train on. "
            "Lower it, or for text lower sequence_len to get more rows."
        )
    held = np.zeros(len(whole), bool)
    if count:
        _, kind, copies = np.unique(whole.facts("identity"), return_inverse=True, return_counts=True)
        taken, missing = np.zeros(len(copies), bool), count
        while len(fitting := np.flatnonzero(~taken & (copies <= missing))):
            fitting = fitting[np.cumsum(copies[fitting]) <= missing]
            taken[fitting] = True
            missing -= int(copies[fitting].sum())
        held = taken[kind]
        held[np.flatnonzero(kind == np.argmin(taken))[:missing]] = True
    return replace(whole, rows=whole.rows[~held]), replace(whole, rows=whole.rows[held])


def subsample(selection: Selection, amount: float | None) -> Selection:
    """A share of the rows, or above 1 so many."""
    if amount is None:
        return selection
    count = int(amount) if amount > 1 else max(int(round(amount * len(selection), 6)), 1)
    return replace(selection, rows=_choose(selection, count, _SUBSAMPLE))


def resize(selection: Selection, size: float) -> Selection:
    """Whole passes over the rows, then as many more as it takes."""
    if size > _MAX_ROWS:
        raise UserError(f"{selection.name}: an epoch would hold {size:,.0f} rows. Check num_repeats and sample_weight.")
    passes, more = divmod(max(round(size), 1), len(selection))
    return replace(selection, rows=np.concatenate([np.tile(selection.rows, passes), _choose(selection, more, _REPEAT)]))


def interleave(
    selections: Sequence[Selection], weights: Sequence[float], by_tokens: bool, until_all_end: bool
) -> list[Selection]:
    """Sizes in proportion to the weights, such that the first dataset to run out, or the last, just does."""
    shares = np.array(weights, float)
    if by_tokens:
        shares /= [selection.facts("lengths").sum() / len(selection) for selection in selections]
    ends = np.array([len(selection) for selection in selections]) / shares
    sizes = shares * (ends.max() if until_all_end else ends.min())
    return [resize(selection, size) for selection, size in zip(selections, sizes.tolist(), strict=True)]


def copy_numbers(rows: Numbers) -> Numbers:
    """0 where a row comes for the first time, 1 for the second, and so on."""
    order = np.argsort(rows, kind="stable")
    numbers = np.empty_like(rows)
    numbers[order] = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
    return numbers


def _choose(selection: Selection, count: int, salt: np.uint64) -> Numbers:
    if not count:
        return selection.rows[:0]
    order = np.lexsort((selection.facts("identity") * salt, copy_numbers(selection.rows)))
    return selection.rows[np.sort(order[:count])]
