"""Arrow's columns as the values that the same rows have in JSON, and the rows' sizes before they are converted."""

from datetime import datetime
from decimal import Decimal
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import types

from lorapipe.dataloader.examples import BadRowError
from lorapipe.dataloader.readers.json_rows import WrittenFloat, parse_json

Sizes = NDArray[np.int64]

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# Roughly what JSON spends on an object's braces and keys, or on a value that is no text and no integer.
_OTHER_SIZE = 8


def nesting(kind: Any) -> int:
    """How many lists and objects deep a value of this type is."""
    if isinstance(kind, pa.BaseExtensionType):
        return nesting(kind.storage_type)
    if types.is_dictionary(kind):
        return nesting(kind.value_type)
    return max((1 + nesting(kind.field(at).type) for at in range(kind.num_fields)), default=0)


def sizes(array: Any) -> Sizes:
    """Each value's size, roughly in characters. A text that is stored once counts wherever it is used."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return sizes(array.storage)
    if types.is_dictionary(kind):
        return np.append(sizes(array.dictionary), 0)[_integers(array.indices, null=-1)]
    if types.is_run_end_encoded(kind):
        rows = np.arange(array.offset, array.offset + len(array))
        return sizes(array.values)[np.searchsorted(_integers(array.run_ends), rows, side="right")]
    if types.is_struct(kind):
        return sum(map(sizes, array.flatten()), _each(array, _OTHER_SIZE))
    if types.is_list_view(kind) or types.is_large_list_view(kind):
        starts = _integers(array.offsets)
        return _sums(sizes(array.values), starts, starts + _integers(array.sizes))
    if _is_list(kind):
        lengths, items = _lengths_and_items(array)
        ends = np.cumsum(lengths)
        return 1 + (lengths if types.is_integer(items.type) else _sums(sizes(items), ends - lengths, ends))
    if types.is_string_view(kind) or types.is_binary_view(kind):
        array.view(pa.binary_view()).validate(full=True)
        # A view is 16 bytes, and begins with its length. No kernel reads that without copying the text.
        stored = np.frombuffer(array.buffers()[1], np.int32, 4 * len(array), 16 * array.offset)[::4]
        return np.where(array.is_valid(), stored.astype(np.int64), 0)
    if types.is_string(kind) or types.is_large_string(kind):
        _lengths(pc.binary_length(array))  # Refuses damaged offsets before any text is touched.
        return _lengths(pc.utf8_length(array))
    if types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind):
        return _lengths(pc.binary_length(array))
    return _each(array, 1 if types.is_integer(kind) else _OTHER_SIZE)


def values(array: Any) -> list[Any]:
    """Bytes stay bytes. Dates and times become ISO 8601 text."""
    kind = array.type
    if isinstance(kind, pa.JsonType):
        return [None if text is None else _decoded(text) for text in array.storage.to_pylist()]
    if isinstance(kind, pa.UuidType):
        return [None if value is None else str(value) for value in array.to_pylist()]
    if isinstance(kind, pa.Bool8Type):
        return array.to_pylist()
    if isinstance(kind, pa.BaseExtensionType):
        return values(array.storage)
    if types.is_dictionary(kind):
        return values(array.dictionary_decode())
    if types.is_run_end_encoded(kind):
        return values(pc.run_end_decode(array))
    if types.is_struct(kind):
        return _with_nulls(array, _objects(array))
    if _is_list(kind):
        return _with_nulls(array, _lists(array))
    if types.is_union(kind):
        return [values(pa.repeat(item.value, 1))[0] if item.is_valid else None for item in array]
    if types.is_temporal(kind):
        return _with_nulls(array, _times(array))
    if types.is_decimal(kind):
        return [None if number is None else _number(number) for number in array.to_pylist()]
    # The shortest digits that give the stored number are the ones that were written: 0.1, not 0.10000000149.
    if types.is_float32(kind):
        return values(array.cast(pa.string()).cast(pa.float64()))
    if types.is_float16(kind):
        return _with_nulls(array, array.to_numpy(zero_copy_only=False).astype(str).astype(float).tolist())
    if (types.is_integer(kind) or types.is_float64(kind)) and not array.null_count:
        return np.from_dlpack(array).tolist()
    return array.to_pylist()


def _is_list(kind: Any) -> bool:
    tests = (types.is_list, types.is_large_list, types.is_fixed_size_list, types.is_list_view, types.is_large_list_view)
    return types.is_map(kind) or any(test(kind) for test in tests)


def _lengths_and_items(array: Any) -> tuple[Sizes, Any]:
    if types.is_map(array.type):
        array = array.view(pa.list_(array.type.field(0)))
    return _lengths(pc.list_value_length(array)), array.flatten()


def _lists(array: Any) -> list[Any]:
    lengths, items = _lengths_and_items(array)
    spans = pairwise(accumulate(lengths.tolist(), initial=0))
    if types.is_map(array.type):
        pairs = [(str(key), value) for key, value in zip(*map(values, items.flatten()), strict=True)]
        return [dict(pairs[start:end]) for start, end in spans]
    flat = values(items)
    return [flat[start:end] for start, end in spans]


def _objects(array: Any) -> list[Any]:
    """A table gives each object every key that any row has: one tool would gain the parameters of all others."""
    objects: list[dict[str, Any]] = [{} for _ in range(len(array))]
    for field, column in zip(array.type, array.flatten(), strict=True):
        if column.null_count < len(column):
            name = field.name
            for fields, value in zip(objects, values(column), strict=True):
                if value is not None:
                    fields[name] = value
    return objects


def _decoded(text: str) -> Any:
    try:
        return parse_json(text)
    except BadRowError:
        # `datasets` lets plain text into such a column. Where an object is needed, that is refused with its cause.
        return text


def _number(number: Decimal) -> int | float:
    text = format(number, "f")
    return WrittenFloat(text) if "." in text else int(text)


def _times(array: Any) -> list[Any]:
    """From the stored integers, since Python's dates end at the year 9999."""
    kind = array.type
    if types.is_interval(kind):
        return [
            value and f"P{value.months}M{value.days}DT{_seconds(value.nanoseconds, 'ns')}S"
            for value in array.to_pylist()
        ]
    counts = _integers(array.view(pa.int32() if kind.bit_width == 32 else pa.int64()))
    if types.is_date(kind):
        return np.datetime_as_string(counts.view("M8[D]" if kind.bit_width == 32 else "M8[ms]"), "D").tolist()
    if types.is_duration(kind):
        return [f"{'-' * (count < 0)}PT{_seconds(abs(count), kind.unit)}S" for count in counts.tolist()]
    texts = [_trimmed(text) for text in np.datetime_as_string(counts.view(f"M8[{kind.unit}]")).tolist()]
    if types.is_time(kind):
        return [text.partition("T")[2] for text in texts]
    if kind.tz:
        return [_in_zone(moment, text) for moment, text in zip(array, texts, strict=True)]
    # Arrow reads "2024-03-15" in JSON as a timestamp in seconds, which Parquet stores in milliseconds.
    return [text.removesuffix("T00:00:00") for text in texts] if kind.unit in ("s", "ms") else texts


def _in_zone(moment: Any, utc: str) -> str:
    try:
        local: datetime | None = moment.as_py()
    except (OverflowError, ValueError, KeyError):  # A far-off year, or an unknown zone.
        local = None
    return local.isoformat() if local else f"{utc}+00:00"


def _trimmed(time: str) -> str:
    """Without the decimals that only the column's unit gives it."""
    whole, _, decimals = time.partition(".")
    while decimals.endswith("000"):
        decimals = decimals[:-3]
    return f"{whole}.{decimals}" if decimals else whole


def _seconds(count: int, unit: str) -> str:
    return format((Decimal(count) / _PER_SECOND[unit]).normalize(), "f")


def _with_nulls(array: Any, converted: list[Any]) -> list[Any]:
    if not array.null_count:
        return converted
    return [
        value if is_valid else None for value, is_valid in zip(converted, array.is_valid().to_pylist(), strict=True)
    ]


def _integers(array: Any, null: int = 0) -> Sizes:
    array = array.cast(pa.int64())
    # `to_numpy` would import pandas, which takes longer than reading a small file.
    return np.from_dlpack(array.fill_null(null) if array.null_count else array).view(np.int64)


def _lengths(array: Any) -> Sizes:
    lengths = _integers(array)
    if lengths.min(initial=0) < 0:
        raise pa.ArrowInvalid("its offsets are out of order")
    return lengths


def _each(array: Any, size: int) -> Sizes:
    return np.broadcast_to(np.int64(size), len(array))


def _sums(items: Sizes, starts: Sizes, ends: Sizes) -> Sizes:
    if items.strides == (0,) and len(items):  # One size for all, however many they are.
        return (ends - starts) * items[0]
    totals = np.concatenate([[0], np.cumsum(items)])
    return totals[ends] - totals[starts]
