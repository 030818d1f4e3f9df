"""The rows that a spreadsheet has around its data. They survive a conversion to Parquet or Arrow."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from lorapipe.dataloader.examples import BadRowError
from lorapipe.dataloader.readers.record import IsHeader, Record, Unread

_TOTAL = re.compile(r"\s*(grand )?totals?:?\s*", re.IGNORECASE)
_NO_WORD = re.compile(r"[\W\d]*")


def data_rows(records: Iterable[Record], is_header: IsHeader, unread: Unread) -> Iterator[Record]:
    """Rows with neither a prompt nor a reply are counted in `unread`, and a last row of totals becomes a bad row."""

    @lru_cache(maxsize=1024)
    def lacks_both_sides(blank: tuple[str, ...], names: tuple[str, ...]) -> bool:
        # An empty document is counted where it is tokenized.
        is_one_column = any(is_header([name]) for name in blank)
        return is_header(blank) and not is_one_column and not is_header([name for name in names if name not in blank])

    totals = None
    for record in records:
        row = record.value if isinstance(record.value, dict) else {}
        blank = [name for name, cell in row.items() if isinstance(cell, str) and (not cell or cell.isspace())]
        if len(blank) > 1 and lacks_both_sides(tuple(blank), tuple(row)):
            unread.blank_rows += 1
            continue
        if totals:
            yield totals
        totals = record if len(row) > 1 and _are_totals(iter(row.values())) else None
        if not totals:
            yield record
    if totals:
        yield totals._replace(value=BadRowError("the last row looks like a row of totals; remove it"))


def _are_totals(cells: Iterator[Any]) -> bool:
    if not (isinstance(first := next(cells), str) and _TOTAL.fullmatch(first)):
        return False
    return all(cell is None or _NO_WORD.fullmatch(str(cell)) for cell in cells)
