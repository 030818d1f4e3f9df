"""What is wrong with a config, gathered so that one message can name it all."""

import json
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lorapipe.errors import UserError

logger = logging.getLogger(__name__)

MAX_SHOWN_LENGTH = 200


@dataclass
class Findings:
    """Keys are dotted, as in `optimizer.lr` and `datasets.0.name`."""

    path: Path
    origins: dict[str, int | str] = field(default_factory=dict)
    """Where each key was set: a line of the file, or some words."""
    mistakes: list[tuple[int | str | None, str]] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    unreadable: set[str] = field(default_factory=set)
    """Keys whose value is not known, because of a mistake that is already named."""

    def mistake(self, message: str, *keys: str) -> None:
        """Record a mistake that follows from the keys' values, unless one of those is not known."""
        if all(map(self.is_known, keys)):
            origins = (origin for key in keys if (origin := self.origin(key)))
            self.mistakes.append((next(origins, None), message))

    def reject(self, key: str, message: str) -> None:
        """Record a mistake that leaves the key's value unknown."""
        self.mistake(message, key)
        self.unreadable.add(key)

    def notice(self, message: str) -> None:
        self.notices.append(message)

    def is_known(self, key: str) -> bool:
        return self.unreadable.isdisjoint(_with_parents(key))

    def origin(self, key: str) -> int | str | None:
        return next((self.origins[name] for name in _with_parents(key) if name in self.origins), None)

    def error(self) -> UserError:
        in_file_order = sorted(self.mistakes, key=lambda found: found[0] if isinstance(found[0], int) else float("inf"))
        lines = list(dict.fromkeys(f"  {_label(origin)}{message}" for origin, message in in_file_order))
        count = "a mistake" if len(lines) == 1 else f"{len(lines)} mistakes"
        return UserError("\n".join([f"{self.path} has {count}:", *map(_printable, lines)]))

    def conclude(self) -> None:
        """Raise the mistakes, or give the notices."""
        if self.mistakes:
            raise self.error()
        for notice in dict.fromkeys(self.notices):
            logger.warning("%s", _printable(notice))


def show(value: Any) -> str:
    """A value about as TOML spells it."""
    if isinstance(value, list | tuple):
        text = f"[{', '.join(map(show, value))}]"
    elif isinstance(value, dict):
        text = "{" + ", ".join(f"{name} = {show(item)}" for name, item in value.items()) + "}"
    elif isinstance(value, str):
        text = f"'{value}'" if value.isprintable() and "'" not in value else json.dumps(value, ensure_ascii=False)
    else:
        text = str(value).lower() if isinstance(value, bool) else str(value)
    return text if len(text) <= MAX_SHOWN_LENGTH else f"{text[:MAX_SHOWN_LENGTH]}..."


def listed(words: list[str], conjunction: str = "and") -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} {conjunction} {words[-1]}"


def _with_parents(key: str) -> list[str]:
    parts = key.split(".")
    return [".".join(parts[:length]) for length in range(len(parts), 0, -1)]


def _label(origin: int | str | None) -> str:
    return "" if origin is None else f"line {origin}: " if isinstance(origin, int) else f"{origin}: "


def _printable(text: str) -> str:
    """Makes invisible characters visible, and keeps escape codes from the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
