"""Input below the stated limits is read, and input past them is refused before it fills the memory."""

import gzip
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from lorapipe.dataloader.readers import limits, tables
from lorapipe.errors import UserError
from tests.dataloader.reading import is_header, reader_of, rows_of, write_arrow
from tests.dataloader.support import json_lines

ROWS = 2048


def repeated(size, rows=ROWS):
    return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), ["a" * (size // rows)])


def compressed(opener):
    def write(path, size):
        line = json_lines([{"text": "a" * 100}]).encode()
        with opener(path, "wb") as file:
            for _ in range(256):
                file.write(line * (size // 256 // len(line)))

    return write


def parquet(column, **options):
    return lambda path, size: pq.write_table(
        pa.table({"text": column(size)}), path, **{"compression": "zstd", "store_schema": False, **options}
    )


def arrow(column, **options):
    return lambda path, size: write_arrow(pa.table({"text": column(size)}), path, **options)


def plain(size):
    return pa.chunked_array([pa.repeat("a" * (size // ROWS), 16)] * (ROWS // 16))


def one_list(items):
    return pa.LargeListArray.from_arrays([0, len(items)], items)


def zeros(size):
    return pa.chunked_array([one_list(np.zeros(size // 4 // ROWS, np.int8))] * ROWS)


def one_buffer(size):
    return pa.LargeListArray.from_arrays(np.arange(ROWS + 1) * (size // ROWS), np.zeros(size, np.int8))


EXPANDING = {
    "a.jsonl.gz": compressed(gzip.open),
    "a.jsonl.zst": compressed(zstandard.open),
    "pages.parquet": parquet(plain, use_dictionary=False, write_statistics=False),
    "dictionary.parquet": parquet(repeated),
    "in-a-list.parquet": parquet(lambda size: one_list(repeated(size))),
    "prefixes.parquet": parquet(plain, use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY"),
    "numbers.parquet": parquet(zeros, row_group_size=ROWS),
    "rows.parquet": parquet(lambda size: repeated(size // 64, size // 64), row_group_size=2**26),
    "zstd.arrow": arrow(one_buffer, compression="zstd"),
    "lz4.arrow": arrow(one_buffer, compression="lz4"),
    "dictionary.arrow": arrow(repeated),
    "runs.arrow": arrow(lambda size: pa.RunEndEncodedArray.from_arrays([ROWS], ["a" * (size // ROWS)])),
    "nulls.arrow": arrow(lambda size: pa.Array.from_buffers(pa.null(), size // 64, [None])),
}


@pytest.mark.parametrize("name", EXPANDING)
def test_a_file_that_expands_too_far_is_refused_before_its_first_row(tmp_path, monkeypatch, name):
    EXPANDING[name](tmp_path / name, 2**23)
    next(reader_of(tmp_path / name).records(is_header), None)
    monkeypatch.setattr(limits, "FREE_EXPANSION", 2**22)
    monkeypatch.setattr(limits, "MAX_EXPANSION_RATIO", 100)
    with pytest.raises(UserError, match=f"{name}: .* expand to .* past the limit"):
        next(reader_of(tmp_path / name).records(is_header))


def test_ordinary_compression_is_no_fault_at_any_size(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_EXPANSION", 0)
    rows = [{"system": "Be brief. " * 10, "text": str(number**9)} for number in range(3000)]
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(json_lines(rows).encode()))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", compression="zstd", row_group_size=1000)
    write_arrow(pa.Table.from_pylist(rows), tmp_path / "a.arrow", compression="zstd")
    for name in ("a.jsonl.gz", "a.parquet", "a.arrow"):
        assert rows_of(tmp_path / name) == rows


@pytest.mark.parametrize(("name", "write"), [("a.parquet", pq.write_table), ("a.arrow", write_arrow)])
def test_a_table_row_past_the_limit_is_a_bad_row_of_its_own(tmp_path, monkeypatch, name, write):
    monkeypatch.setattr(tables, "MAX_ROW_CHARACTERS", 1000)
    write(pa.table({"text": ["é" * 1000, "a" * 1001, "b"]}), tmp_path / name)
    first, second, third = (record.value for record in reader_of(tmp_path / name).records(is_header))
    assert (first, str(second), third) == ({"text": "é" * 1000}, limits.TOO_LONG, {"text": "b"})


def nested(levels, as_list):
    value = 1
    for _ in range(levels - 1):
        value = [value] if as_list else {"a": value}
    return {"text": "a", "deep": value}


NESTING = {
    "a.jsonl": lambda row, path: path.write_text(json.dumps(row)),
    "list.json": lambda row, path: path.write_text(json.dumps([row])),
    "wrapped.json": lambda row, path: path.write_text(json.dumps({"data": [row]})),
    "a.parquet": lambda row, path: pq.write_table(pa.Table.from_pylist([row]), path, store_schema=False),
    "a.arrow": lambda row, path: write_arrow(pa.Table.from_pylist([row]), path),
}


@pytest.mark.parametrize("as_list", [True, False])
@pytest.mark.parametrize("name", NESTING)
def test_nesting_is_read_up_to_its_limit(tmp_path, name, as_list):
    NESTING[name](nested(64, as_list), tmp_path / name)
    assert rows_of(tmp_path / name) == [nested(64, as_list)]
    for levels in (65, 300) if name != "a.arrow" else ():  # Arrow does not write deeper ones.
        NESTING[name](nested(levels, as_list), tmp_path / name)
        with pytest.raises(UserError, match="deeper than the limit of 64"):
            rows_of(tmp_path / name)


def test_a_wrapper_may_be_larger_than_a_row(tmp_path):
    rows = [{"prompt": str(number), "completion": "a" * 100_000} for number in range(400)]
    (tmp_path / "a.json").write_text(json.dumps({"version": 2, "data": rows, "count": 400}))
    assert (tmp_path / "a.json").stat().st_size > limits.MAX_ROW_CHARACTERS
    assert rows_of(tmp_path / "a.json") == rows


_UNDER_THE_CAP = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (5 * 10**9,) * 2)
import torch, transformers
from lorapipe.errors import UserError
from tests.dataloader.reading import is_header, reader_of
try:
    values = (record.value for record in reader_of(sys.argv[1]).records(is_header))
    print(sum(len(value["text"]) if isinstance(value, dict) else print(value) or 0 for value in values))
except UserError as error:
    print(error)
"""


def read_under_the_cap(path):
    command = [sys.executable, "-c", _UNDER_THE_CAP, path]
    return subprocess.run(command, cwd=Path(__file__).parents[2], text=True, stdout=subprocess.PIPE, check=True).stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPANDING)
def test_gigabytes_are_refused_quickly_under_a_memory_cap(tmp_path, name):
    EXPANDING[name](tmp_path / name, 3 * 2**29 if name == "rows.parquet" else 2**31 - 2**20)
    began = time.monotonic()
    assert "past the limit of 1 GiB" in read_under_the_cap(tmp_path / name)
    assert time.monotonic() - began < 30


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["a.jsonl.zst", "pages.parquet", "dictionary.parquet", "prefixes.parquet", "zstd.arrow"]
)
def test_an_expansion_below_the_limit_is_read_under_a_memory_cap(tmp_path, name):
    EXPANDING[name](tmp_path / name, 1000 * 2**20)
    assert int(read_under_the_cap(tmp_path / name)) > 850 * 2**20


@pytest.mark.slow
@pytest.mark.parametrize("name", [*NESTING, "a.csv"])
@pytest.mark.parametrize("size", [30 * 10**6, 40 * 10**6, 300 * 10**6])
def test_a_long_row_is_read_or_refused_under_a_memory_cap(tmp_path, name, size):
    write = NESTING.get(name, lambda row, path: path.write_text(f"text\n{row['text']}\n"))
    write({"text": "ab " * (size // 3)}, tmp_path / name)
    wanted = str(size) if size < limits.MAX_ROW_CHARACTERS else limits.TOO_LONG
    assert wanted in read_under_the_cap(tmp_path / name)
