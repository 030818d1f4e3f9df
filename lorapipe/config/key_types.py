"""What each key may hold, read from the JSON Schema. Messages and the reference page both describe keys from here."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from lorapipe.config.findings import listed, show
from lorapipe.config.schema import Config
from lorapipe.objectives import OBJECTIVES, Objective

_NOUNS = {"integer": "whole number", "number": "number", "string": "string", "object": "table", "array": "list"}
_BOUNDS = {
    "minimum": "at least {}",
    "exclusiveMinimum": "above {}",
    "maximum": "at most {}",
    "exclusiveMaximum": "below {}",
    "multipleOf": "a multiple of {}",
}


@dataclass(frozen=True)
class KeyType:
    schema: dict[str, Any]

    @property
    def options(self) -> list[dict[str, Any]]:
        """The members of a union, or the one schema. TOML has no null."""
        options = [_resolve(option) for option in self.schema.get("anyOf", [self.schema])]
        return [option for option in options if option.get("type") != "null"]

    def takes(self, *types: str) -> bool:
        return any(option.get("type") in types for option in self.options)

    @property
    def choices(self) -> list[Any]:
        return [choice for option in self.options for choice in _choices(option)]

    @property
    def keys(self) -> dict[str, "KeyType"]:
        """Empty unless this is a table with fixed keys."""
        return {name: KeyType(schema) for name, schema in self._find("properties", {}).items()}

    @property
    def required(self) -> list[str]:
        return self._find("required", [])

    @property
    def item(self) -> "KeyType | None":
        """What a list holds, or a table whose keys the user chooses."""
        schema = self._find("items", None) or self._find("additionalProperties", None)
        return KeyType(schema) if isinstance(schema, dict) else None

    @property
    def is_table_list(self) -> bool:
        return self.takes("array") and self.item is not None and bool(self.item.keys)

    def child(self, name: str) -> "KeyType | None":
        return self.keys.get(name) or self.item

    def describe(self) -> str:
        """As in "a whole number above 0 or 'auto'"."""
        return listed([phrase for option in self.options for phrase in _phrases(option)], "or")

    def tables(self, name: str = "") -> Iterator[tuple[str, "KeyType"]]:
        """This table and those within it, by dotted name. `N` stands for a list index, `NAME` for a chosen key."""
        if self.keys:
            yield name, self
            for key, key_type in self.keys.items():
                yield from key_type.tables(dotted(name, key))
        elif self.item:
            yield from self.item.tables(dotted(name, "N" if self.takes("array") else "NAME"))

    def _find(self, keyword: str, default: Any) -> Any:
        return next((option[keyword] for option in self.options if keyword in option), default)


def config_type() -> KeyType:
    return _config_type(*OBJECTIVES.values())


@cache
def _config_type(*objectives: type[Objective]) -> KeyType:
    """The objectives are the cache's key, because a plugin's adds keys to `[rl]`."""
    return KeyType(Config.model_json_schema())


def dotted(table: str, key: str | int) -> str:
    return f"{table}.{key}" if table else str(key)


def header(table: str) -> str:
    """The line that opens a table in TOML."""
    name, _, last = table.rpartition(".")
    return f"[[{name}]]" if last == "N" or last.isdigit() else f"[{table}]"


def _resolve(schema: dict[str, Any]) -> dict[str, Any]:
    return config_type().schema["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema


def _choices(option: dict[str, Any]) -> list[Any]:
    return [option["const"]] if "const" in option else option.get("enum", [])


def _phrases(option: dict[str, Any]) -> list[str]:
    if choices := _choices(option):
        return [show(choice) for choice in choices]
    if option.get("type") == "boolean":
        return ["true", "false"]
    return [f"a {_noun(option)}"]


def _noun(option: dict[str, Any], plural: str = "") -> str:
    noun = _NOUNS.get(option.get("type", ""), "value") + plural
    if option.get("minLength") or option.get("minItems"):
        noun = f"non-empty {noun}"
    if "items" in option:
        return f"{noun} of {_noun(_resolve(option['items']), 's')}"
    bounds = " and ".join(phrase.format(f"{option[name]:g}") for name, phrase in _BOUNDS.items() if name in option)
    return f"{noun} {'of ' * bounds.startswith('at')}{bounds}".strip()
