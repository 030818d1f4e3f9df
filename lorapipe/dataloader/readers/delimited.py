"""CSV and TSV. Every cell stays text."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO

from lorapipe.dataloader.examples import BadRowError, excerpt
from lorapipe.dataloader.readers.files import open_text
from lorapipe.dataloader.readers.limits import MAX_ROW_CHARACTERS, TOO_LONG
from lorapipe.dataloader.readers.record import NOT_UTF8, IsHeader, Record, is_unicode
from lorapipe.errors import UserError

_HEADER_WITHIN_LINES = 30
_HEADER_WITHIN_CHARACTERS = 2**20


@dataclass(frozen=True)
class _Table:
    path: Path
    header: list[str]
    header_line: int
    delimiter: str
    is_spaced: bool
    """Whether a space follows each delimiter."""

    def rows(self, lines: Iterable[str]) -> Iterator[tuple[int, list[str], list[str]]]:
        """From the lines below the header: each row's first line number, its cells, and its lines as written."""
        number, written, size = self.header_line + 1, [], 0

        def remembered() -> Iterator[str]:
            nonlocal size
            for line in lines:
                written.append(line)
                if (size := size + len(line)) > MAX_ROW_CHARACTERS + 1:
                    raise UserError(f"{self.path}, line {number}: {TOO_LONG}, or a quote is not closed.")
                yield line

        try:
            for cells in csv.reader(
                remembered(), delimiter=self.delimiter, skipinitialspace=self.is_spaced, strict=True
            ):
                yield number, cells, written
                number, written, size = number + len(written), [], 0
        except csv.Error as error:
            # A stray quote swallows the rows after it, so there is no one row to skip.
            cause = "a quote is not closed, or not doubled in its cell"
            raise UserError(f"{self.path}, line {number}: {cause} ({error}).") from None

    def may_be_several_rows(self, written: list[str]) -> bool:
        """Whether one pair of quotes joins lines that would each be a whole row without it."""
        if len(self.header) < 2 or sum(line.count('"') for line in written) != 2:
            return False
        delimiter = re.escape(self.delimiter)
        # A comma before a space, or within a number, is punctuation.
        pattern = delimiter if self.delimiter == "\t" or self.is_spaced else rf"{delimiter}(?! |(?<=\d,)\d{{3}}\b)"
        rows = (re.split(pattern, line) for line in written if line.strip())
        return all(len(cells) == len(self.header) and cells[0].strip() for cells in rows)

    def quotes_line_breaks(self) -> bool:
        """Whether some cell is beyond doubt a quoted one of several lines, as a program writes them."""
        with open_text(self.path) as file, suppress(UserError):
            rows = self.rows(islice(_lines(self.path, file), self.header_line, None))
            return any(len(written) > 1 and not self.may_be_several_rows(written) for *_, written in rows)
        return False


def read_delimited(path: Path, is_header: IsHeader) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARACTERS))
    with open_text(path) as file:
        lines = _lines(path, file)
        top = _top(lines)
        if not "".join(top).strip():
            if any(line.strip() for line in lines):
                raise UserError(f"{path}: it has no header in its first {len(top):,} lines, which are empty.")
            return
        if next(line for line in top if line.strip()).startswith("```"):
            raise UserError(f"{path}: the table stands in a Markdown code fence. Remove the two ``` lines.")
        table = _table(path, top, is_header)
        trusts_quotes = False
        for number, cells, written in table.rows(chain(top[table.header_line :], lines)):
            if len(written) > 1 and not trusts_quotes and table.may_be_several_rows(written):
                # Many programs write TSV with no quoting at all, and tabs within a cell are rare.
                trusts_quotes = table.delimiter != "\t" and table.quotes_line_breaks()
                if not trusts_quotes:
                    raise UserError(
                        f"{path}, line {number}: a quote opens here and closes on line {number + len(written) - 1}, "
                        "but each of these lines is also a whole row. If they are several rows, put those two cells "
                        "in quotes and double the quotes within them. If they are one, put all its cells in quotes."
                    )
            if any(cell.strip() for cell in cells):
                yield Record(f"{path}, line {number}", _row(table.header, cells, table.delimiter), sum(map(len, cells)))


def _lines(path: Path, file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 2), ""), start=1):
        if len(line) - line.endswith("\n") > MAX_ROW_CHARACTERS:
            raise UserError(f"{path}, line {number}: {TOO_LONG}.")
        yield line.removesuffix("\x1a")


def _top(lines: Iterator[str]) -> list[str]:
    """The lines that may hold the header. Empty ones above the first text do not count."""
    top, size, counted = [], 0, 0
    for line in lines:
        top.append(line)
        size, counted = size + len(line), counted + bool(counted or line.strip())
        if counted == _HEADER_WITHIN_LINES or size > _HEADER_WITHIN_CHARACTERS:
            break
    return top


def _table(path: Path, top: list[str], is_header: IsHeader) -> _Table:
    starts = [line[:_HEADER_WITHIN_CHARACTERS] for line in top]
    above, delimiter = _find_header(starts, "\t,;|" if ".tsv" in path.name.lower() else ",;\t|", is_header)
    header = _cells(top[above], delimiter)
    if not is_header(header):
        # The header may be any of these lines, and the one that did not decode is the likeliest.
        for number, line in enumerate(top, start=1):
            if not is_unicode(line):
                raise UserError(f"{path}, line {number}: {NOT_UTF8}.")
    header = [name.encode(errors="replace").decode() for name in header]
    names = [name for name in header if name]
    if len(set(names)) < len(names):
        raise UserError(f"{path}, line {above + 1}: two columns have one name: {excerpt(names, 300)}.")
    is_spaced = top[above].count(delimiter) == top[above].count(f"{delimiter} ") > 0
    return _Table(path, header, above + 1, delimiter, is_spaced)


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
