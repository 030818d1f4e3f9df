"""Grouping the rows that begin alike, such as those with one system prompt or one set of tools."""

import os
from collections import defaultdict
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from lorapipe.core.batch import MIN_SHARED_PREFIX
from lorapipe.dataloader.examples import common_length

_ID_BYTES = 4


def find_prefix_groups(input_ids: Path, facts: NDArray[np.void]) -> tuple[NDArray[np.uint64], NDArray[np.int32]]:
    """Each row's group, and how many tokens the group's rows all begin with.

    This walks down the trie of the rows. A branch becomes a group of its own once that saves more than computing the
    trunk again costs. Copies of one row form no group, or they would always be trained together.
    """
    _, distinct, original = np.unique(facts["digest"], return_index=True, return_inverse=True)
    starts = facts["start"][distinct].tolist()
    lengths = facts["lengths"][distinct]
    shareable = np.where(lengths[:, 1] > 0, facts["pair_prefix"][distinct], lengths[:, 0] - 1).tolist()
    groups, prefixes = np.zeros(len(distinct), np.uint64), np.zeros(len(distinct), np.int32)

    with input_ids.open("rb") as file:

        def read(row: int, start: int, end: int) -> bytes:
            count = min(end, shareable[row]) - start
            return os.pread(file.fileno(), count * _ID_BYTES, (starts[row] + start) * _ID_BYTES)

        trunks = [(list(range(len(distinct))), 0)]
        while trunks:
            rows, depth = trunks.pop()
            branches = defaultdict(list)
            for row in rows:
                if shareable[row] >= depth + MIN_SHARED_PREFIX:
                    branches[read(row, depth, depth + MIN_SHARED_PREFIX)].append(row)
            for branch in (branch for branch in branches.values() if len(branch) > 1):
                common = read(branch[0], depth, shareable[branch[0]])
                for row in branch[1:]:
                    if (other := read(row, depth, depth + len(common) // _ID_BYTES)) != common:
                        common = common[: common_length(common, other) // _ID_BYTES * _ID_BYTES]
                length, trunk = depth + len(common) // _ID_BYTES, int(prefixes[branch[0]])
                if (len(branch) - 1) * (length - trunk) >= trunk:
                    groups[branch] = xxhash.xxh3_64_intdigest(read(branch[0], 0, length))
                    prefixes[branch] = length
                trunks.append((branch, length))
    return groups[original], prefixes[original]
