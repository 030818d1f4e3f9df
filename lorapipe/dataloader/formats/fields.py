"""The named values of a row, a message or a part of one, with a record of those that were not read."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from lorapipe.dataloader.examples import BadRowError, excerpt
from lorapipe.dataloader.readers.json_rows import WrittenFloat, parse_json

_CAMEL_HUMP = re.compile(r"(?<=[a-z]{2})(?=[A-Z][a-z])")


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """One spelling for `toolCalls`, `Tool calls` and `tool_calls`."""
    return "_".join(_CAMEL_HUMP.sub(" ", name).casefold().replace("-", " ").split())


class Ledger:
    """The fields of a dataset that were not read, and those that its config says to ignore."""

    def __init__(self, ignored: Iterable[str]) -> None:
        self.ignored = frozenset(map(plain, ignored))
        self.unread: set[str] = set()

    def open(self, values: Mapping[str, Any], prefix: str) -> "Fields":
        names: dict[str, str] = {}
        for name, value in values.items():
            key = plain(name)
            if value is not None and prefix + key not in self.ignored and names.setdefault(key, name) != name:
                raise BadRowError(f"the fields {names[key]!r} and {name!r} cannot be told apart")
        return Fields(values, names, prefix, self)


class Fields:
    """A field is read by taking it, so that whatever is left at the end is known not to have been."""

    def __init__(self, values: Mapping[str, Any], names: dict[str, str], prefix: str, ledger: Ledger) -> None:
        self._values, self._prefix, self._ledger = values, prefix, ledger
        self.left = names
        """From each key that has not been taken to its name in the data."""

    def __contains__(self, key: str) -> bool:
        return key in self.left

    def peek(self, key: str) -> Any:
        return self._values[self.left[key]] if key in self.left else None

    def take(self, *keys: str) -> Any:
        """The value of the first of these keys that is there."""
        for key in keys:
            if key in self.left:
                return self._values[self.left.pop(key)]
        return None

    def take_text(self, key: str) -> str:
        """Empty where the field is missing or blank."""
        name, value = self.left.get(key), self.take(key)
        return "" if is_blank(value) else as_text(value, repr(name))

    def path(self, key: str) -> str:
        """As the audit shows it, and as `ignore_columns` takes it."""
        return self._prefix + self.left[key]

    def inner(self, values: Mapping[str, Any], name: str) -> "Fields":
        return self._ledger.open(values, f"{self._prefix}{name}.")

    def unwrap(self, key: str) -> None:
        """Put the fields of an object in its place."""
        inner = self._ledger.open(self.take(key), self._prefix)
        self._values = {**self._values, **inner._values}
        self.left.update(inner.left)

    def report_unread(self) -> None:
        self._ledger.unread.update(map(self.path, self.left))


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value != value or value in ([], {})  # pandas writes NaN for an empty cell


def as_text(value: Any, what: str) -> str:
    """A number or a truth value counts as the text that it was written as."""
    if isinstance(value, str):
        return value
    if isinstance(value, WrittenFloat):
        return value.text
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return json.dumps(value)
    raise BadRowError(f"{what} must be text, and is {'missing' if value is None else excerpt(value)}")


def from_json(value: Any, what: str) -> Any:
    """Lists and objects are often stored as JSON text, in a CSV always, and at times encoded more than once."""
    while isinstance(value, str):
        try:
            value = parse_json(value) if value.strip() else None
        except BadRowError as error:
            raise BadRowError(f"{what} holds {excerpt(value)}, which is {error}") from None
    return value


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
