"""The variants of a sweep: one ordinary config for each combination of the values in `[sweep]`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

from lorapipe.config.key_types import dotted
from lorapipe.config.schema import Config

MOST_VARIANTS = 32
LONGEST_NAME = 200
"""In characters. A variant's name is part of its folder's name, whose length the file system limits."""


@dataclass(frozen=True)
class Variant:
    name: str
    """As in `lora_rank=8,lr=0.001`. It is empty for a run that is no sweep."""
    settings: dict[str, Any]
    """By dotted key."""
    config: Config

    @property
    def label(self) -> str:
        """To put before a line about it."""
        return self.name and f"[{self.name}] "


def variants_of(config: Config) -> list[Variant]:
    """A config without `[sweep]` is its own only variant."""
    if not config.sweep:
        return [Variant("", {}, config)]
    lists = dict(sorted(flattened(config.sweep)))
    variants = []
    for values in product(*lists.values()):
        settings = dict(zip(lists, values, strict=True))
        name = ",".join(f"{key.rpartition('.')[2]}={settings[key]}".lower() for key in lists)
        settings["run_name"] = f"{config.run_name} {name}" if config.run_name else name
        variants.append(Variant(name, settings, config.with_keys(settings | {"sweep": None})))
    return variants


def flattened(table: Mapping[str, Any], name: str = "") -> Iterator[tuple[str, Any]]:
    """Its values by dotted key. An empty table is a value."""
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield from flattened(value, dotted(name, key))
        else:
            yield dotted(name, key), value
