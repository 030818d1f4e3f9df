"""From a file and the command line to a `Config`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from lorapipe.config.diagnostics.conflicts import check_conflicts
from lorapipe.config.diagnostics.notices import adjust, give_notices
from lorapipe.config.diagnostics.validation import validate
from lorapipe.config.findings import Findings
from lorapipe.config.schema import Config
from lorapipe.config.sources.deepspeed_json import apply_deepspeed_file
from lorapipe.config.sources.overrides import apply_override, as_flags
from lorapipe.config.sources.paths import resolve_paths
from lorapipe.config.sources.plugins import import_plugins
from lorapipe.config.sources.toml_file import parse_toml, read_text
from lorapipe.errors import UserError


@dataclass(frozen=True)
class ConfigSource:
    """The config as the user gave it."""

    path: Path
    text: str
    overrides: tuple[str, ...] = ()


def load_config(
    path: str | Path,
    *,
    overrides: Sequence[str] | Mapping[str, Any] | None = (),
    deepspeed_config: Path | None = None,
    world_size: int | None = None,
) -> tuple[Config, ConfigSource]:
    """Raises one `UserError` that names every mistake; otherwise logs what is set in vain.

    `overrides` are `key=value` strings, or values by dotted key. They win over `deepspeed_config`, and that over the
    file. Local paths come back absolute. Without `world_size`, what depends on the number of ranks is not checked.
    """
    if not isinstance(path, str | PathLike):
        raise UserError(f"load_config takes the path of a TOML file, and got a {type(path).__name__}.")
    source = ConfigSource(Path(path), read_text(Path(path)), as_flags(overrides))
    findings = Findings(source.path)

    values = parse_toml(source.text, findings)
    overridden = {key for override in source.overrides if (key := apply_override(values, override, findings))}
    if deepspeed_config is not None:
        apply_deepspeed_file(values, Path(deepspeed_config), findings, world_size=world_size, keep=overridden)

    import_plugins(values, findings)
    config = resolve_paths(validate(values, findings), findings)
    check_conflicts(config, world_size, findings)
    give_notices(config, findings)
    config = adjust(config, findings)
    findings.conclude()
    return config, source
