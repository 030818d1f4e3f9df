"""JSON Lines, JSON arrays and runs of indented objects, told apart by content and read as a stream."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from lorapipe.dataloader.examples import BadRowError
from lorapipe.dataloader.readers.files import open_text
from lorapipe.dataloader.readers.record import MAX_ROW_CHARACTERS, NOT_UTF8, TOO_LONG, IsHeader, Record, is_unicode
from lorapipe.errors import UserError

_MAX_NESTING = 64
_TOO_DEEP = f"the row nests lists and objects deeper than the limit of {_MAX_NESTING} levels"
_BLOCK = 2**20
_BLANK = " \t\n\ufeff\x1a"
_NOT_BLANK = re.compile(f"[^{_BLANK}]")


class WrittenFloat(float):
    """Remembers its spelling: an answer of `1.50` is trained as that, not as `1.5`."""

    def __init__(self, text: str) -> None:
        self.text = text


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise BadRowError(f"the key {key!r} occurs twice in one object")
            seen.add(key)
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_float=WrittenFloat, strict=False)


def parse_json(text: str) -> Any:
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise BadRowError(_TOO_DEEP) from None
    except ValueError as error:
        raise BadRowError(_not_json(error)) from None
    _check(text, value)
    return value


def read_json(path: Path, is_header: IsHeader) -> Iterator[Record]:
    with open_text(path) as file:
        has_one_row_a_line = _has_one_row_a_line(file)
    with open_text(path) as file:
        records = _read_lines(path, file) if has_one_row_a_line else _Stream(path, file).records()
        first = list(islice(records, 1))
        if first and (wrapped := _wrapped_rows(first[0].value, is_header)):
            first = [Record(f"{path}, row {number}", row) for number, row in enumerate(wrapped, start=1)]
        yield from chain(first, records)


def _wrapped_rows(value: Any, is_header: IsHeader) -> list[Any]:
    """The rows of a file like `{"version": 2, "data": [...]}`."""
    if not isinstance(value, dict) or is_header(list(value)):
        return []
    lists = [item for item in value.values() if item and isinstance(item, list) and isinstance(item[0], dict)]
    return lists[0] if len(lists) == 1 and is_header(list(lists[0][0])) else []


def _has_one_row_a_line(file: IO[str]) -> bool:
    lines = (line.strip(_BLANK) for line in iter(lambda: file.readline(_BLOCK), ""))
    first, second = [*islice(filter(None, lines), 2), "", ""][:2]
    if first.startswith("["):
        return first.endswith("]") and second.startswith("[") and second.endswith("]")
    is_open = first.endswith(("{", "[", ",")) and not first.endswith("},")
    return not is_open or (second.startswith("{") and second.endswith("}") and not first.endswith("["))


def _read_lines(path: Path, file: IO[str]) -> Iterator[Record]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
        place = f"{path}, line {number}"
        if len(line) > MAX_ROW_CHARACTERS:
            yield Record(place, BadRowError(TOO_LONG))
            while line and not line.endswith("\n"):
                line = file.readline(_BLOCK)
        elif text := line.strip(_BLANK).removesuffix(","):
            try:
                value = parse_json(text)
            except BadRowError as error:
                value = error
            yield Record(place, value, len(text))


def _check(text: str, value: Any) -> None:
    if not is_unicode(text):
        raise BadRowError(NOT_UTF8)
    if text.count("[") + text.count("{") > _MAX_NESTING and _is_too_deep(value):
        raise BadRowError(_TOO_DEEP)


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_MAX_NESTING + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return False
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return True


def _not_json(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {_syntax_fault(error)} (column {error.colno})"
    return f"not valid JSON: {error}"


def _syntax_fault(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    advice = "; write it with json.dumps, not as Python prints it" if found.startswith("'") else ""
    return f"{error.msg.removesuffix(' at')} at {repr(found) if found else 'its end'}{advice}"


class _Stream:
    """Rows that span lines. Past a syntax error no row can be told from the next, so those cannot be skipped."""

    def __init__(self, path: Path, file: IO[str]) -> None:
        self._path, self._file = path, file
        self._text, self._at, self._line = "", 0, 1
        self._rows = 0

    def records(self) -> Iterator[Record]:
        while character := self._peek():
            if character == "[":
                yield from self._array()
            else:
                yield self._record()

    def _array(self) -> Iterator[Record]:
        self._advance(self._at + 1)
        while (character := self._peek()) != "]":
            if not character:
                raise self._error("the file ends before the list's closing ']'; it may be cut off")
            yield self._record()
            if self._peek() == ",":
                self._advance(self._at + 1)
            elif self._peek() not in ("]", ""):
                raise self._error("not valid JSON: a ',' is missing between two rows")
        self._advance(self._at + 1)

    def _record(self) -> Record:
        self._rows += 1
        place = f"{self._path}, line {self._line} (row {self._rows})"
        value, end = self._decode()
        text = self._text[self._at : end]
        try:
            _check(text, value)
        except BadRowError as error:
            value = error
        self._advance(end)
        return Record(place, value, len(text))

    def _decode(self) -> tuple[Any, int]:
        decoder, fault = _DECODER, None
        while True:
            try:
                value, end = decoder.raw_decode(self._text, self._at)
            except BadRowError as error:
                decoder, fault = json.JSONDecoder(strict=False), error
            except RecursionError:
                raise self._error(_TOO_DEEP) from None
            except json.JSONDecodeError as error:
                # A row that the block's end cuts off fails at the cut, or at the start of its last string.
                may_go_on = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if may_go_on and len(self._text) - self._at > MAX_ROW_CHARACTERS:
                    raise self._error(TOO_LONG) from None
                if not (may_go_on and self._read_more()):
                    self._advance(error.pos)
                    raise self._error(f"not valid JSON: {_syntax_fault(error)}") from None
            except ValueError as error:
                raise self._error(_not_json(error)) from None
            else:
                return BadRowError(TOO_LONG) if end - self._at > MAX_ROW_CHARACTERS else fault or value, end

    def _peek(self) -> str:
        while not (match := _NOT_BLANK.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(match.start())
        return match.group()

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        if block := self._file.read(max(_BLOCK, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + block, 0
        return bool(block)

    def _error(self, cause: str) -> UserError:
        return UserError(f"{self._path}, line {self._line}: {cause}.")
