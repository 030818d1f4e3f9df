"""Parquet and Arrow give the rows that JSON gives."""

import json
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq
import pytest

from lorapipe.errors import UserError
from tests.dataloader.reading import rows_of, write_arrow
from tests.dataloader.support import reply, user

WRITERS = {"a.parquet": pq.write_table, "a.arrow": write_arrow}
MOMENT = datetime(2024, 3, 15, 10, 30)
VALUES = [
    (pa.float32(), 0.1, 0.1),
    (pa.float32(), 16.7, 16.7),
    (pa.float16(), np.float16(0.1), 0.1),
    (pa.float64(), 0.10000000149011612, 0.10000000149011612),
    (pa.uint64(), 2**64 - 1, 2**64 - 1),
    (pa.bool_(), False, False),
    (pa.decimal128(9, 2), Decimal("19.99"), 19.99),
    (pa.decimal128(30, 0), Decimal(10**25), 10**25),
    (pa.date32(), date(2024, 3, 15), "2024-03-15"),
    (pa.date64(), date(1066, 10, 14), "1066-10-14"),
    (pa.timestamp("s"), datetime(2024, 3, 15), "2024-03-15"),
    (pa.timestamp("us"), datetime(2024, 3, 15), "2024-03-15T00:00:00"),
    (pa.timestamp("ns"), MOMENT, "2024-03-15T10:30:00"),
    (pa.timestamp("us"), MOMENT.replace(microsecond=250_000), "2024-03-15T10:30:00.250"),
    (pa.timestamp("ms", "+02:00"), MOMENT.replace(tzinfo=UTC), "2024-03-15T12:30:00+02:00"),
    (pa.time32("s"), time(7, 5), "07:05:00"),
    (pa.time64("ns"), time(7, 5, 1, 1), "07:05:01.000001"),
    (pa.duration("ms"), timedelta(seconds=100), "PT100S"),
    (pa.large_string(), "é", "é"),
    (pa.dictionary(pa.int8(), pa.string()), "kind", "kind"),
    (pa.map_(pa.string(), pa.float32()), [("a", 0.1), ("b", None)], {"a": 0.1, "b": None}),
    (pa.list_(pa.float32(), 2), [0.1, 0.2], [0.1, 0.2]),
    (pa.large_list(pa.date32()), [date(2024, 3, 15), None], ["2024-03-15", None]),
    (pa.list_view(pa.string()), ["a", "b"], ["a", "b"]),
    (pa.struct({"a": pa.float32(), "b": pa.string()}), {"a": 0.1}, {"a": 0.1}),
    (pa.json_(), '{"a": null, "b": [1.5]}', {"a": None, "b": [1.5]}),
    (pa.uuid(), uuid.UUID(int=1).bytes, "00000000-0000-0000-0000-000000000001"),
]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(("kind", "stored", "wanted"), VALUES, ids=[str(kind) for kind, *_ in VALUES])
def test_a_value_is_what_it_is_in_json(tmp_path, name, kind, stored, wanted):
    column = pa.array([stored, None, stored], kind)
    nested = pa.ListArray.from_arrays([0, 1, 2, 3], pa.StructArray.from_arrays([column], ["x"]))
    WRITERS[name](pa.table({"flat": column, "nested": nested}), tmp_path / name)
    row = {"flat": wanted, "nested": [{"x": wanted}]}
    assert json.dumps(rows_of(tmp_path / name)) == json.dumps([row, {"flat": None, "nested": [{}]}, row])


def calling(arguments):
    call = {"type": "function", "function": {"name": "book", "arguments": arguments}}
    return {"messages": [user("Book it."), reply("", tool_calls=[call])]}


def texts(space, path):
    return space.texts(space.mix(space.entry(path), chat_template="chatml").train)


def test_typed_arguments_and_replies_are_trained_as_in_json(space):
    lines = space.write("a.jsonl", [calling({"day": "2024-03-15", "at": "2024-03-15T10:30:00", "tip": 0.1})])
    inferred = pyarrow.json.read_json(lines)
    assert "timestamp" in str(inferred.schema)
    typed = pa.Table.from_pylist([calling({"day": MOMENT.date(), "at": MOMENT, "tip": np.float32(0.1)})])
    wanted = texts(space, lines)
    assert '{"day": "2024-03-15", "at": "2024-03-15T10:30:00", "tip": 0.1}' in wanted[0]
    for table in (inferred, typed):
        pq.write_table(table, space.folder / "a.parquet")
        assert texts(space, space.folder / "a.parquet") == wanted
    datasets.Dataset(typed).save_to_disk(space.folder / "saved")
    assert texts(space, space.folder / "saved") == wanted

    pq.write_table(pa.table({"prompt": ["Price?"], "completion": [Decimal("1.50")]}), space.folder / "b.parquet")
    assert space.trained(space.prepare(space.folder / "b.parquet").train) == [["1.50<|im_end|>"]]


def test_tool_calls_that_datasets_stored_as_json(space):
    rows = [calling({"seats": 2, "note": None}), calling({"seats": "two/three", "with": {"tip": 0.5}})]
    dataset = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    dataset.to_parquet(space.folder / "a.parquet")
    dataset.save_to_disk(space.folder / "saved")
    assert "arrow.json" in str(pq.read_schema(space.folder / "a.parquet"))
    wanted = texts(space, space.write("a.jsonl", rows))
    assert '{"seats": 2, "note": null}' in wanted[0]
    assert texts(space, space.folder / "a.parquet") == texts(space, space.folder / "saved") == wanted


@pytest.mark.parametrize("name", WRITERS)
def test_far_off_dates_in_unread_columns_are_read(space, name):
    kinds = {pa.date32(): 2**31 - 1, pa.timestamp("ms"): 2**62, pa.timestamp("us", "UTC"): -(2**62)}
    kinds |= {pa.timestamp("ms", "No/Where"): 0, pa.duration("s"): 2**62}
    columns = {str(kind): pa.array([count], kind) for kind, count in kinds.items()}
    WRITERS[name](pa.table({"prompt": ["Q"], "completion": ["A"], **columns}), space.folder / name)
    assert space.trained(space.prepare(space.folder / name).train) == [["A<|im_end|>"]]


def test_a_converted_spreadsheet_loses_its_units_and_is_refused_for_its_totals(tmp_path):
    table = pa.table([["", "Q", "Total"], ["", "A", ""], [None, 2.5, 2.5]], ["prompt", "completion", "cost"])
    pq.write_table(table[:2], tmp_path / "a.parquet")
    assert rows_of(tmp_path / "a.parquet") == [{"prompt": "Q", "completion": "A", "cost": 2.5}]
    pq.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(UserError, match="row 3: the last row looks like a row of totals"):
        rows_of(tmp_path / "a.parquet")


def test_a_picture_keeps_its_column_and_its_bytes(tmp_path):
    rows = [{"text": "a", "image": {"bytes": b"\x89PNG", "path": "a.png"}, "blob": b"plain"}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    features = datasets.Features(text=datasets.Value("string"), image=datasets.Image(), blob=datasets.Value("binary"))
    datasets.Dataset(pa.Table.from_pylist(rows), datasets.DatasetInfo(features=features)).save_to_disk(tmp_path / "set")
    assert rows_of(tmp_path / "a.parquet") == rows_of(tmp_path / "set") == rows


def test_layouts_that_only_arrow_has(tmp_path):
    runs = pa.RunEndEncodedArray.from_arrays([2, 3], ["a", "b"])
    either = pa.UnionArray.from_sparse(
        pa.array([0, 1, 0], pa.int8()), [pa.array([0.1, 0, 0.3], pa.float32()), pa.array(["", "x", ""])]
    )
    views = pa.array(["a", None, "longer than a view holds"], pa.string_view())
    write_arrow(pa.table({"text": runs, "either": either, "view": views}), tmp_path / "a.arrow", compression="lz4")
    assert [tuple(row.values()) for row in rows_of(tmp_path / "a.arrow")] == [
        ("a", 0.1, "a"),
        ("a", "x", None),
        ("b", 0.3, "longer than a view holds"),
    ]


@pytest.mark.parametrize("name", WRITERS)
def test_rows_are_counted_from_one_across_batches_and_empty_rows(tmp_path, name):
    column = pa.array([None, *[b"fine"] * 2500, "café".encode("cp1252")]).view(pa.string())
    WRITERS[name](pa.table({"text": column[:-1]}), tmp_path / name)
    assert rows_of(tmp_path / name) == [{"text": "fine"}] * 2500
    WRITERS[name](pa.table({"text": column}), tmp_path / name)
    with pytest.raises(UserError, match=r"row 2502: the encoding is neither UTF-8"):
        rows_of(tmp_path / name)


@pytest.mark.parametrize("name", WRITERS)
def test_a_table_is_known_by_its_content_and_its_columns_must_differ(tmp_path, name):
    for misnamed in ("b.jsonl", "b.parquet", "b.arrow", "b"):
        WRITERS[name](pa.table({"text": ["a"]}), tmp_path / misnamed)
        assert rows_of(tmp_path / misnamed) == [{"text": "a"}]
    WRITERS[name](pa.table([["a"], ["b"]], ["text", "text"]), tmp_path / name)
    with pytest.raises(UserError, match="two columns have one name"):
        rows_of(tmp_path / name)
