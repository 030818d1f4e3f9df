"""From a file and the command line to a `Config`."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from lorapipe.config.schema import Config
from lorapipe.errors import UserError


@dataclass(frozen=True)
class ConfigSource:
    path: Path
    text: str
    overrides: tuple[str, ...] = ()


def load_config(
    path: str | Path,
    *,
    overrides: Sequence[str] = (),
    deepspeed_config: Path | None = None,
    world_size: int | None = None,
) -> tuple[Config, ConfigSource]:
    if deepspeed_config:
        raise UserError("--deepspeed_config is not read yet.")
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        values = tomllib.loads(text)
        for override in overrides:
            key, _, word = override.partition("=")
            *tables, name = key.split(".")
            table = values
            for part in tables:
                table = table[int(part)] if part.isdigit() else table.setdefault(part, {})  # type: ignore[index]
            try:
                table[name] = tomllib.loads(f"value = {word}")["value"]
            except tomllib.TOMLDecodeError:
                table[name] = word
        return Config.model_validate(values), ConfigSource(Path(path), text, tuple(overrides))
    except (OSError, tomllib.TOMLDecodeError, ValidationError) as error:
        raise UserError(f"{path}: {error}") from error
