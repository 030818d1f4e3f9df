"""Parquet and Arrow files, `save_to_disk` folders and Hub datasets. Their libraries are slow to import."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lorapipe.dataloader.examples import BadRowError
from lorapipe.dataloader.readers.files import format_of, open_bytes
from lorapipe.dataloader.readers.record import MAX_ROW_CHARACTERS, TOO_LONG, Record
from lorapipe.dataloader.source import Source
from lorapipe.errors import UserError, did_you_mean

_BATCH_ROWS = 256


def read_table(path: Path) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with open_bytes(path) as file:
        try:
            stream = file if isinstance(getattr(file, "name", None), str) and file.seekable() else None
            if file.peek(6).startswith(b"PAR1") or format_of(path) == "parquet":
                batches = pq.ParquetFile(stream or pa.py_buffer(file.read())).iter_batches(_BATCH_ROWS)
            elif file.peek(6).startswith(b"ARROW1"):
                reader = pa.ipc.open_file(stream or pa.py_buffer(file.read()))
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pa.ipc.open_stream(file)
            slices = (batch.slice(at, _BATCH_ROWS) for batch in batches for at in range(0, len(batch), _BATCH_ROWS))
            yield from _records(str(path), (row for rows in slices for row in rows.to_pylist()))
        except pa.ArrowException as error:
            raise UserError(f"{path}: the file is damaged, or is not {format_of(path)} ({error}).") from error


def saved_folder(source: Source) -> Path | None:
    """The folder of the source's split, when `save_to_disk` wrote it."""
    folder = Path(source.path)
    if (folder / "dataset_dict.json").is_file():
        splits = json.loads((folder / "dataset_dict.json").read_text())["splits"]
        split = source.split or "train"
        if split not in splits:
            raise UserError(
                f"{folder}: no split '{split}'. Set `split` to one of {splits}.{did_you_mean(split, splits)}"
            )
        return folder / split
    if not ((folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()):
        return None
    if source.split not in (None, "train", folder.name):
        raise UserError(f"{folder}: split = '{source.split}', but the folder holds one dataset with no splits.")
    return folder


def read_saved(folder: Path) -> Iterator[Record]:
    import datasets

    try:
        dataset = datasets.load_from_disk(str(folder))
    except (OSError, ValueError, KeyError, IndexError) as error:
        raise UserError(f"{folder}: the saved dataset is damaged or empty ({error}).") from error
    return read_dataset(str(folder), dataset)


def load_hub_dataset(source: Source) -> Any:
    import datasets

    try:
        return datasets.load_dataset(
            source.path,
            source.subset,
            split=source.split or "train",
            revision=source.revision,
            data_files=list(source.hub_files) or None,
        )
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        cause = " ".join(str(error).strip().splitlines()[:2])
        raise UserError(f"{source.path}: no such file or folder, and as a Hub dataset: {cause}") from error


def read_dataset(name: str, dataset: Any) -> Iterator[Record]:
    return _records(name, dataset.with_format(None))


def _records(name: str, rows: Iterable[dict[str, Any]]) -> Iterator[Record]:
    for number, row in enumerate(rows, start=1):
        size = _size(row)
        columns = {column: _without_nulls(value) for column, value in row.items()}
        yield Record(f"{name}, row {number}", BadRowError(TOO_LONG) if size > MAX_ROW_CHARACTERS else columns, size)


def _size(value: Any) -> int:
    if isinstance(value, str | bytes) or _is_token_list(value):
        return len(value)
    items = value.values() if isinstance(value, dict) else value
    return sum(map(_size, items)) if isinstance(value, dict | list) else 1


def _is_token_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], int)


def _without_nulls(value: Any) -> Any:
    """A table gives each object every key that any row has: one tool would gain the parameters of all others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and not _is_token_list(value):
        return [_without_nulls(item) for item in value]
    return value
