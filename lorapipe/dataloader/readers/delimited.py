"""CSV and TSV. Every cell stays text."""

import csv
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO

from lorapipe.dataloader.examples import BadRowError, excerpt
from lorapipe.dataloader.readers.files import open_text
from lorapipe.dataloader.readers.record import MAX_ROW_CHARACTERS, NOT_UTF8, TOO_LONG, IsHeader, Record, is_unicode
from lorapipe.errors import UserError

_HEADER_WITHIN_LINES = 30


def read_delimited(path: Path, is_header: IsHeader) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(path) as file:
        lines = _lines(path, file)
        top = list(islice(lines, _HEADER_WITHIN_LINES))
        if not "".join(top).strip():
            return
        above, delimiter = _find_header(top, "\t,;|" if ".tsv" in path.name.lower() else ",;\t|", is_header)
        header = _cells(top[above], delimiter)
        is_spaced = top[above].count(delimiter) == top[above].count(f"{delimiter} ") > 0
        names = [name for name in header if name]
        if len(set(names)) < len(names):
            raise UserError(f"{path}, line {above + 1}: two columns have one name: {names}.")

        below = chain(top[above + 1 :], lines)
        reader = csv.reader(below, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
        while True:
            place = f"{path}, line {above + reader.line_num + 2}"
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                # A stray quote swallows the rows after it, so there is no one row to skip.
                cause = TOO_LONG if "field limit" in str(error) else "a quote is not closed, or not doubled in its cell"
                raise UserError(f"{place}: {cause} ({error}).") from None
            if any(cell.strip() for cell in cells):
                yield Record(place, _row(header, cells, delimiter), sum(map(len, cells)))


def _lines(path: Path, file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise UserError(f"{path}, line {number}: {TOO_LONG}.")
        yield line.removesuffix("\x1a")


def _find_header(top: list[str], delimiters: str, is_header: IsHeader) -> tuple[int, str]:
    """The first line that names columns we can use, below any title; failing that, the first line."""
    for number, line in enumerate(top):
        fitting = [delimiter for delimiter in delimiters if is_header(_cells(line, delimiter))]
        if fitting:
            delimiter = max(fitting, key=line.count)
            if number and _may_be_a_row(_cells(line, delimiter), _cells(top[number - 1], delimiter), is_header):
                break
            return number, delimiter
    number = next(number for number, line in enumerate(top) if line.strip() and not line.startswith("sep="))
    return number, max(delimiters, key=top[number].count)


def _may_be_a_row(cells: list[str], above: list[str], is_header: IsHeader) -> bool:
    """One cell that reads `text` makes no header of a line in the middle of a table."""
    return 1 < sum(map(bool, cells)) <= sum(map(bool, above)) and any(is_header([cell]) for cell in cells)


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _row(header: list[str], cells: list[str], delimiter: str) -> dict[str, str] | BadRowError:
    if not all(map(is_unicode, cells)):
        return BadRowError(NOT_UTF8)
    if any(header[len(cells) :]) or any(cell.strip() for cell in cells[len(header) :]):
        return BadRowError(
            f"the row has {len(cells)} cells and the header {len(header)}: {excerpt(cells)}; "
            f"a cell that holds {delimiter!r} or a line break needs quotes"
        )
    if [cell.strip() for cell in cells] == header:
        return BadRowError("the header comes again")
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}
