"""Reading files without tokenizing them."""

from pathlib import Path

import pyarrow as pa

from lorapipe.dataloader.examples import BadRowError
from lorapipe.dataloader.readers import Reader
from lorapipe.dataloader.source import Source
from lorapipe.errors import UserError

_HEADERS = ({"prompt", "completion"}, {"messages"}, {"text"})


def is_header(names):
    return any(header <= {name.casefold() for name in names} for header in _HEADERS)


def reader_of(path, **keys):
    return Reader(Source(str(path), **keys), None, Path(path).parent / "cache")


def rows_of(path, **keys):
    rows = []
    for place, value, _ in reader_of(path, **keys).records(is_header):
        if isinstance(value, BadRowError):
            raise UserError(f"{place}: {value}")
        rows.append(value)
    return rows


def write_arrow(table, path, **options):
    with pa.ipc.new_file(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as file:
        file.write_table(table)
