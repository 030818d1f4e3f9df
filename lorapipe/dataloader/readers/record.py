"""What every reader yields."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

NOT_UTF8 = "the encoding is neither UTF-8 nor UTF-16, and may be Windows-1252 or the like; save the file as UTF-8"

IsHeader = Callable[[Sequence[str]], bool]
"""Whether these names are the columns of a row that can be used."""


class Record(NamedTuple):
    place: str
    """The file, and the line or row in it."""
    value: Any
    """The row's columns, a piece of a text file, or the `BadRowError` that says why it could not be read."""
    size: int = 0
    """Roughly, in characters."""


@dataclass
class Unread:
    """What a reader passed over, so that the audit can show it."""

    keys: set[str] = field(default_factory=set)
    """Those beside the list of rows in a JSON file."""
    blank_rows: int = 0
    """Rows of a spreadsheet that hold only an id, units or the like."""


def is_unicode(text: str) -> bool:
    """False for bytes that did not decode, and for half of a surrogate pair."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
