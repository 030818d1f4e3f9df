"""`--set key=value`."""

import json
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from lorapipe.config.findings import Findings
from lorapipe.config.key_types import KeyType, config_type
from lorapipe.errors import UserError

_TYPES = {bool: ("boolean",), int: ("integer", "number"), float: ("integer", "number")}


def as_flags(overrides: Iterable[str] | Mapping[str, Any] | None) -> tuple[str, ...]:
    """As `--set` takes them."""
    if isinstance(overrides, Mapping | None):
        return tuple(_flags_of(overrides or {}))
    flags = tuple(overrides) if isinstance(overrides, Iterable) and not isinstance(overrides, str) else None
    if flags is None or not all(isinstance(flag, str) for flag in flags):
        raise UserError(f"overrides must be a dict, as in {{'optimizer.lr': 1e-4}}, and is {overrides!r}.")
    return flags


def _flags_of(overrides: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """A dict sets only the keys that it names, and leaves the rest of its table alone."""
    for key, value in overrides.items():
        if value is None:
            raise UserError(f"overrides: {prefix}{key} is None, but a key cannot be unset. Remove it from the config.")
        if isinstance(value, Mapping) and value:
            yield from _flags_of(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={json.dumps(value, ensure_ascii=False, default=str)}"


def apply_override(values: dict[str, Any], override: str, findings: Findings) -> str | None:
    """Returns the key that was set."""
    origin = f"--set {override}"
    key, _, word = (part.strip() for part in override.partition("="))
    try:
        if not word:
            raise ValueError("write key=value, as in --set optimizer.lr=1e-4.")
        names = _names(key)
        put(values, names, _read(word, _type_of(names)))
    except ValueError as error:
        findings.mistakes.append((origin, str(error)))
        return None
    key = ".".join(names)
    for inner in [name for name in findings.origins if name.startswith(f"{key}.")]:
        del findings.origins[inner]
    findings.origins[key] = origin
    findings.origins.setdefault(names[0], origin)
    return key


def put(values: dict[str, Any], names: list[str], value: Any) -> None:
    """Set a key, making the tables on the way to it. The index just past a list's end adds an entry."""
    holder: Any = values
    for depth, name in enumerate(names):
        parent, is_last = ".".join(names[:depth]), depth == len(names) - 1
        key_type = _type_of(names[: depth + 1])
        empty: Any = [] if key_type and key_type.takes("array") else {}
        slot: str | int = name
        if isinstance(holder, list):
            if not name.isdecimal() or int(name) > len(holder):
                raise ValueError(f"{parent} is a list of {len(holder)}. Name an entry by its number, as in {parent}.0.")
            slot = int(name)
            if slot == len(holder):
                holder.append(empty)
        elif isinstance(holder, dict):
            holder.setdefault(name, empty)
        else:
            raise ValueError(f"{parent} is not a table, so it has no {name}.")
        if is_last:
            holder[slot] = value
        holder = holder[slot]


def _names(key: str) -> list[str]:
    """TOML splits the key, so that a quoted part may hold a dot."""
    try:
        table = tomllib.loads(f"{key} = 0")
    except tomllib.TOMLDecodeError:
        raise ValueError("a key is names and numbers joined by dots, as in datasets.0.max_rows.") from None
    names = []
    while isinstance(table, dict) and table:
        name, table = next(iter(table.items()))
        names.append(name)
    if not names:
        raise ValueError("the key is missing.")
    return names


def _type_of(names: list[str]) -> KeyType | None:
    if names[0] == "sweep" and names[1:]:
        swept = _type_of(names[1:])
        return KeyType({"type": "array", "items": swept.schema}) if swept and not swept.keys else swept
    key_type: KeyType | None = config_type()
    for name in names:
        key_type = key_type and key_type.child(name)
    return key_type


def _read(word: str, key_type: KeyType | None) -> Any:
    try:
        (value,) = tomllib.loads(f"value = {word}").values()
    except (ValueError, RecursionError):
        if word.startswith("[") and word.endswith("]") and key_type and key_type.takes("array"):
            with suppress(ValueError, RecursionError):  # Of JSON, only a list of objects is not TOML too.
                return json.loads(word)
            # The shell has eaten the quotes of ['q_proj', 'v_proj'].
            return [_read(item.strip(), key_type.item) for item in word[1:-1].split(",")]
        return word
    if isinstance(value, str | list | dict) or key_type is None or key_type.takes(*_TYPES.get(type(value), ())):
        return value
    # run_name=1.10 is text, although TOML reads it as a number.
    return word if key_type.takes("string") and not isinstance(value, bool) else value
