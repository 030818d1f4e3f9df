"""Parquet and Arrow files. A few stored bytes may stand for gigabytes, so sizes are found before values are."""

import shutil
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lorapipe.dataloader.examples import BadRowError
from lorapipe.dataloader.readers.arrow_values import Sizes, nesting, sizes, values
from lorapipe.dataloader.readers.files import open_bytes
from lorapipe.dataloader.readers.limits import (
    CHECKED_AHEAD,
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LONG,
    check_expansion,
)
from lorapipe.dataloader.readers.record import NOT_UTF8, Record
from lorapipe.errors import UserError

_BATCH_ROWS = 1024
_BATCH_SIZE = 2**22
# What a row and a number count for in a file's expansion, however few bits store them.
_ROW_BYTES, _VALUE_BYTES = 64, 4
_FRAME_STARTS = (0xFD2FB528, 0x184D2204)  # Of Zstandard and LZ4.

_Measured = tuple[Any, Sizes]
"""A batch, and the size of each of its rows."""


def read_table(path: Path, kind: str) -> Iterator[Record]:
    with _open_seekable(path) as file, _decoding(path, kind):
        yield from _records(str(path), _read_parquet(path, file) if kind == "parquet" else _read_arrow(path, file))


def read_arrow_tables(name: str, tables: Iterable[Any]) -> Iterator[Record]:
    return _records(name, ((batch, _row_sizes(name, batch)) for table in tables for batch in table.to_batches()))


@contextmanager
def _open_seekable(path: Path) -> Iterator[IO[bytes]]:
    with open_bytes(path) as file:
        if file.seekable():
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield copy


@contextmanager
def _decoding(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise UserError(
            f"{path}: a part of it expands past the memory that is free. Save it in smaller batches or row groups, "
            f"with no row above the limit of {MAX_ROW_CHARACTERS:,} characters."
        ) from None
    except (pa.ArrowException, OSError, IndexError, ValueError, OverflowError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        if "too deeply nested" in str(error) or "recursion depth" in str(error):
            raise UserError(f"{path}: {TOO_DEEP}.") from error
        cause = " ".join(str(error).split())
        raise UserError(f"{path}: the file is damaged, or is not {kind} ({cause}).") from error


def _read_parquet(path: Path, file: IO[bytes]) -> Iterator[_Measured]:
    options = {"pre_buffer": False, "buffer_size": 2**20, "schema_depth_limit": 2 * MAX_NESTING + 2}
    parquet = pq.ParquetFile(file, page_checksum_verification=True, **options)
    _check_schema(str(path), parquet.schema_arrow)
    widths = _row_widths(path, parquet, partial(pq.ParquetFile, file, metadata=parquet.metadata, **options))
    batches = (
        batch
        for group, width in enumerate(widths)
        for batch in parquet.iter_batches(max(min(_BATCH_SIZE // width, _BATCH_ROWS), 1), [group], use_threads=False)
    )
    return _within_expansion(path, batches)


def _row_widths(path: Path, parquet: Any, reopen: Callable[..., Any]) -> list[int]:
    """The bytes to expect of a row, in each row group. A file past the limits is refused on the way."""
    stored, metadata, schema = path.stat().st_size, parquet.metadata, parquet.schema
    leaves = [schema.column(at) for at in range(metadata.num_columns)]
    groups = [metadata.row_group(at) for at in range(metadata.num_row_groups)]
    totals = [sum(_declared_bytes(group.column(at), leaf) for at, leaf in enumerate(leaves)) for group in groups]
    expanded = sum(totals) + _ROW_BYTES * metadata.num_rows
    check_expansion(path, stored, expanded)

    # The footer counts a text once, however often it is used.
    texts = [at for at, leaf in enumerate(leaves) if leaf.physical_type == "BYTE_ARRAY" and stored <= CHECKED_AHEAD]
    unexpanded = reopen(read_dictionary=texts, arrow_extensions_enabled=False)
    widths, first_row = [], 1
    for number, (group, total) in enumerate(zip(groups, totals, strict=True)):
        width = total // max(group.num_rows, 1) + 1
        _check_width(path, width, first_row, group.num_rows)
        for at in texts:
            chunk, counted, longest = group.column(at), 0, 0
            if "DELTA_BYTE_ARRAY" in chunk.encodings:
                # No value is longer than its chunk, so these batches are safe.
                reader, rows = parquet, max(4 * _BATCH_SIZE // max(chunk.total_uncompressed_size, 1), 1)
            elif chunk.has_dictionary_page or any("DICTIONARY" in name for name in chunk.encodings):
                reader, rows = unexpanded, max(group.num_rows // 4, _BATCH_ROWS)
            else:
                continue
            for batch in reader.reader.iter_batches(rows, [number], [at], use_threads=False):
                measured = sizes(batch.column(0))
                counted, longest = counted + int(measured.sum()), max(longest, int(measured.max(initial=0)))
                check_expansion(path, stored, expanded + counted - _declared_bytes(chunk, leaves[at]))
            expanded += max(counted - _declared_bytes(chunk, leaves[at]), 0)
            width = max(width, longest)
        _check_width(path, width, first_row, group.num_rows)
        widths.append(width)
        first_row += group.num_rows
    return widths


def _declared_bytes(chunk: Any, leaf: Any) -> int:
    of_values = chunk.num_values * max(_VALUE_BYTES, leaf.length or 0)
    return max(of_values, chunk.total_uncompressed_size) if leaf.physical_type == "BYTE_ARRAY" else of_values


def _check_width(path: Path, width: int, first_row: int, rows: int) -> None:
    """Refuse a row too large even to decode. One within the limit has at most four bytes a character."""
    if width > 5 * MAX_ROW_CHARACTERS:
        place = f"row {first_row}" if rows == 1 else f"one of rows {first_row} to {first_row + rows - 1}"
        raise UserError(f"{path}, {place}: {TOO_LONG}.")


def _read_arrow(path: Path, file: IO[bytes]) -> Iterator[_Measured]:
    stored = path.stat().st_size
    check_expansion(path, stored, _compressed_buffer_bytes(file))
    if stored <= CHECKED_AHEAD:
        deque(_within_expansion(path, _arrow_batches(file)), maxlen=0)  # Only for its checks.
    return _within_expansion(path, _arrow_batches(file))


def _arrow_batches(file: IO[bytes]) -> Iterator[Any]:
    file.seek(0)
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if is_stream:
        return iter(pa.ipc.open_stream(file, options=options))
    reader = pa.ipc.open_file(file, options=options)
    return map(reader.get_batch, range(reader.num_record_batches))


def _compressed_buffer_bytes(file: IO[bytes]) -> int:
    """What the buffers expand to, which pyarrow tells only by expanding them.

    In Arrow's format a compressed buffer is aligned to 8 bytes, and is its expanded length followed by a frame.
    """
    file.seek(0)
    total, block = 0, b""
    while more := file.read(_BATCH_SIZE):
        block = block[-8:] + more
        words = np.frombuffer(block, "<i8", len(block) // 8)
        lengths = words[:-1][np.isin(words[1:] & 0xFFFFFFFF, _FRAME_STARTS)]
        # Other bytes that happen to look like a frame follow a number of any size.
        total += int(lengths[(lengths > 0) & (lengths < 2**38)].sum())
    return total


def _within_expansion(path: Path, batches: Iterable[Any]) -> Iterator[_Measured]:
    stored, expanded = path.stat().st_size, 0
    for batch in batches:
        batch.validate()
        expanded += _ROW_BYTES * len(batch)
        check_expansion(path, stored, expanded)
        row_sizes = _row_sizes(str(path), batch)
        expanded += int(row_sizes.sum())
        check_expansion(path, stored, expanded)
        yield batch, row_sizes


def _row_sizes(name: str, batch: Any) -> Sizes:
    _check_schema(name, batch.schema)
    return sum(map(sizes, batch.columns), np.zeros(len(batch), np.int64))


def _check_schema(name: str, schema: Any) -> None:
    if twice := [column for column, count in Counter(schema.names).items() if column and count > 1]:
        raise UserError(f"{name}: two columns have one name: {twice}.")
    for field in schema:
        if nesting(field.type) >= MAX_NESTING:
            raise UserError(f"{name}, column {field.name!r}: {TOO_DEEP}.")


def _records(name: str, batches: Iterable[_Measured]) -> Iterator[Record]:
    number = 0
    for batch, row_sizes in batches:
        for start, end in _slices(row_sizes):
            is_too_long = row_sizes[start] > MAX_ROW_CHARACTERS
            rows = [BadRowError(TOO_LONG)] if is_too_long else _rows(batch.slice(start, end - start))
            for row, size in zip(rows, row_sizes[start:end].tolist(), strict=True):
                number += 1
                if row is not None:
                    yield Record(f"{name}, row {number}", row, size)


def _slices(row_sizes: Sizes) -> Iterable[tuple[int, int]]:
    """Runs of rows that are small enough to convert at once. A row past the limit goes alone."""
    filled = np.cumsum(np.maximum(row_sizes, _BATCH_SIZE // _BATCH_ROWS)) // _BATCH_SIZE
    too_long = np.flatnonzero(row_sizes > MAX_ROW_CHARACTERS)
    cuts = np.concatenate([[0, len(row_sizes)], np.flatnonzero(np.diff(filled)) + 1, too_long, too_long + 1])
    return pairwise(np.unique(cuts).tolist())


def _rows(batch: Any) -> list[dict[str, Any] | BadRowError | None]:
    """None stands for an empty row, as a spreadsheet leaves."""
    try:
        columns = [values(column) for column in batch.columns]
    except UnicodeDecodeError:
        if len(batch) == 1:
            return [BadRowError(NOT_UTF8)]
        return [row for at in range(len(batch)) for row in _rows(batch.slice(at, 1))]
    names, empty = batch.schema.names, (None,) * len(columns)
    rows = zip(*columns, strict=True) if columns else [empty] * len(batch)
    return [None if cells == empty else dict(zip(names, cells, strict=True)) for cells in rows]
