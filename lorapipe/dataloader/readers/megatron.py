"""Megatron's indexed dataset: a `.bin` of bare tokens, and an `.idx` that says where its sequences lie."""

import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lorapipe.errors import UserError

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


@dataclass(frozen=True)
class IndexedDataset:
    tokens: NDArray[np.integer]
    """All sequences end to end, memory-mapped."""
    lengths: NDArray[np.int32]

    @classmethod
    def open(cls, path: Path) -> "IndexedDataset":
        """`path` is either file of the pair."""
        index, data = path.with_suffix(".idx"), path.with_suffix(".bin")
        for file in (index, data):
            if not file.is_file():
                raise UserError(f"{file}: no such file. A Megatron dataset is a .bin and an .idx of one name.")
        with index.open("rb") as stream:
            header = stream.read(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise UserError(f"{index}: not a Megatron index: it does not begin with MMIDIDX and a whole header.")
        _, version, code, count, boundaries = _HEADER.unpack(header)
        if version != 1 or code not in _DTYPES:
            raise UserError(f"{index}: version {version} with dtype code {code}; only version 1 with integers is read.")
        if index.stat().st_size < _HEADER.size + 12 * count + 8 * boundaries:
            raise UserError(f"{index}: the file is cut off: it is too short for its {count:,} sequences.")

        dtype = np.dtype(_DTYPES[code])
        lengths = np.fromfile(index, "<i4", count, offset=_HEADER.size)
        offsets = np.fromfile(index, "<i8", count, offset=_HEADER.size + 4 * count)
        total = int(lengths.sum(dtype=np.int64))
        starts = np.cumsum(lengths, dtype=np.int64) - lengths
        if (lengths < 0).any() or not np.array_equal(offsets, starts * dtype.itemsize):
            raise UserError(f"{index}: the file is damaged: its offsets do not follow from its lengths.")
        if total == 0:
            raise UserError(f"{index}: the dataset holds no tokens.")
        if (size := data.stat().st_size) != total * dtype.itemsize:
            raise UserError(
                f"{data}: {size:,} bytes, but its index describes {total * dtype.itemsize:,}. "
                "One of them is cut off, or they are not a pair."
            )
        return cls(np.asarray(np.memmap(data, dtype, "r")), lengths)

    def sequence_at(self, position: int) -> int:
        return int(np.searchsorted(np.cumsum(self.lengths, dtype=np.int64), position, side="right"))
