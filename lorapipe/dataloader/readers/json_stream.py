"""Walking through JSON of any size, a value at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from lorapipe.dataloader.examples import BadRowError
from lorapipe.dataloader.readers.json_rows import DECODER, check_row, not_json, syntax_fault
from lorapipe.dataloader.readers.limits import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG
from lorapipe.dataloader.readers.record import NOT_UTF8, Record, is_unicode
from lorapipe.errors import UserError

BLANK = " \t\n\ufeff\x1a"
_NOT_BLANK = re.compile(f"[^{BLANK}]")
_BLOCK = 2**20
_PLAIN_DECODER = json.JSONDecoder(strict=False)


class JsonStream:
    """Rows that span lines. Past a syntax error no row can be told from the next, so those cannot be skipped."""

    def __init__(self, path: Path, file: IO[str]) -> None:
        self._path, self._file = path, file
        self._text, self._at, self._line = "", 0, 1
        self._rows = 0

    def records(self) -> Iterator[Record]:
        while character := self.peek():
            if character == "[":
                yield from self.list_records()
            else:
                yield self._record()

    def list_records(self) -> Iterator[Record]:
        return (self._record() for _ in self.items())

    def items(self) -> Iterator[None]:
        """Stops before each item of the list that begins here. The caller reads the item."""
        return self._entries("]", "list", "rows")

    def keys(self) -> Iterator[str]:
        """Stops after each key of the object that begins here. The caller reads the value."""
        for _ in self._entries("}", "object", "keys"):
            if self.peek() != '"':
                raise self._error(f"not valid JSON: a key in double quotes must come before {self._ahead()}")
            key = self.value()
            if self.peek() != ":":
                raise self._error(f"not valid JSON: a ':' must come before {self._ahead()}")
            self._advance(self._at + 1)
            self.peek()
            yield key

    def value(self) -> Any:
        """The value that begins here, without the checks that a row gets."""
        value, end = self._decode(_PLAIN_DECODER)
        self._advance(end)
        return value

    def skip(self) -> None:
        """Pass the value that begins here. A list may be of any length."""
        for _ in self.items() if self.peek() == "[" else [None]:
            self.value()

    def _entries(self, closing: str, kind: str, entries: str) -> Iterator[None]:
        self._advance(self._at + 1)
        while (character := self.peek()) != closing:
            if not character:
                raise self._error(f"the file ends before the {kind}'s closing {closing!r}; it may be cut off")
            yield
            if (character := self.peek()) == ",":
                self._advance(self._at + 1)
            elif character not in (closing, ""):
                raise self._error(f"not valid JSON: a ',' is missing between two {entries}, before {self._ahead()}")
        self._advance(self._at + 1)

    def _ahead(self) -> str:
        return repr(self._text[self._at : self._at + 20].partition("\n")[0])

    def _record(self) -> Record:
        self._rows += 1
        place = f"{self._path}, line {self._line} (row {self._rows})"
        value, end = self._decode(DECODER)
        text = self._text[self._at : end]
        try:
            check_row(text, value)
        except BadRowError as error:
            value = error
        self._advance(end)
        return Record(place, value, len(text))

    def _decode(self, decoder: json.JSONDecoder) -> tuple[Any, int]:
        fault = None
        while True:
            try:
                value, end = decoder.raw_decode(self._text, self._at)
            except BadRowError as error:
                decoder, fault = _PLAIN_DECODER, error
            except RecursionError:
                raise self._error(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                # A row that the block's end cuts off fails at the cut, or at the start of its last string.
                may_go_on = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if may_go_on and len(self._text) - self._at > MAX_ROW_CHARACTERS:
                    raise self._error(TOO_LONG) from None
                if not (may_go_on and self._read_more()):
                    is_legible = is_unicode(self._text[self._at : error.pos + 1])
                    self._advance(error.pos)
                    raise self._error(f"not valid JSON: {syntax_fault(error)}" if is_legible else NOT_UTF8) from None
            except ValueError as error:
                raise self._error(not_json(error)) from None
            else:
                if isinstance(value, int | float) and end > len(self._text) - 16 and self._read_more():
                    continue  # The block's end may have cut the number.
                return BadRowError(TOO_LONG) if end - self._at > MAX_ROW_CHARACTERS else fault or value, end

    def peek(self) -> str:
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
