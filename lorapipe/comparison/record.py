"""What a start of a run recorded: the value of every key, and which keys its user set."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from lorapipe.config.findings import Findings
from lorapipe.config.key_types import KeyType, config_type
from lorapipe.config.sources.overrides import apply_override
from lorapipe.config.sources.toml_file import parse_toml, read_text
from lorapipe.core.run_files import GIVEN_CONFIG, RESOLVED_CONFIG
from lorapipe.errors import UserError

logger = logging.getLogger(__name__)

Key = tuple[str, ...]
"""The parts of a dotted key, since a part may itself hold a dot."""


class Record(BaseModel):
    """What a comparison reads of `resolved_config.json`. The config is not validated, since its files may be gone."""

    config: dict[str, Any]
    overrides: list[str] = []
    resumed_from: str | None = None
    eval_fingerprint: str | None = None
    ending: str | None = None

    def value(self, *key: str) -> Any:
        """None where the key is unset. A key that is newer than the run had its default then."""
        value: Any = self.config
        key_type: KeyType | None = config_type()
        for name in key:
            key_type = key_type and key_type.child(name)
            if isinstance(value, list) and name.isdecimal() and int(name) < len(value):
                value = value[int(name)]
            elif isinstance(value, dict):
                # The schema of [rl] also has the keys of the objectives that the run did not use.
                value = value.get(name, key_type.schema.get("default") if key_type and key[0] != "rl" else None)
            else:
                return None
        return value

    def has_place_for(self, key: Key) -> bool:
        """False for a key of a dataset, a table or an objective that the run does not have."""
        table = self.value(*key[:-1])
        return isinstance(table, dict) and (key[0] != "rl" or key[-1] in table)


def read_record(folder: Path) -> Record:
    path = folder / RESOLVED_CONFIG
    if not path.is_file():
        raise UserError(f"{path} is missing.")
    try:
        return Record.model_validate(json.loads(path.read_bytes(), parse_constant=lambda _: None))
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"])) or "its content"
        raise UserError(f"{path} is damaged: {place} is missing or has a wrong value.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged: it is not JSON.") from error


def read_given_keys(folder: Path, record: Record) -> list[Key]:
    """Those of the run's config file and of its `--set` flags, in the user's order."""
    findings = Findings(folder / GIVEN_CONFIG)
    try:
        values = parse_toml(read_text(findings.path), findings)
    except UserError:
        logger.warning("%s is missing or damaged, so the keys that only it set are not shown.", findings.path)
        values = {}
    for override in record.overrides:
        apply_override(values, override, findings)
    return [key for name, value in values.items() for key in _leaves(value, (name,))]


def is_table_list(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _leaves(value: Any, key: Key) -> Iterator[Key]:
    if value and isinstance(value, dict):
        for name, inner in value.items():
            yield from _leaves(inner, (*key, name))
    elif is_table_list(value):
        for index, entry in enumerate(value):
            yield from _leaves(entry, (*key, str(index)))
    else:
        yield key
