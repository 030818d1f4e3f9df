"""From a file and the command line to a `Config`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import tomli_w

from lorapipe.config.diagnostics.conflicts import check_conflicts
from lorapipe.config.diagnostics.notices import adjust, give_notices
from lorapipe.config.diagnostics.sweep import validate_sweep
from lorapipe.config.diagnostics.validation import validate
from lorapipe.config.findings import Findings
from lorapipe.config.schema import Config
from lorapipe.config.sources.deepspeed_json import apply_deepspeed_file
from lorapipe.config.sources.export import without_none
from lorapipe.config.sources.overrides import apply_override, as_flags, put
from lorapipe.config.sources.paths import resolve_paths
from lorapipe.config.sources.plugins import find_rewards, import_plugins
from lorapipe.config.sources.toml_file import parse_toml, read_text
from lorapipe.config.variants import Variant, variants_of
from lorapipe.errors import UserError

ONE_TIME_KEYS = ("resume_from_checkpoint", "load_optimizer_states", "allow_changed_data")
"""They concern one start of a run, and are not to be repeated at the next."""


@dataclass(frozen=True)
class ConfigSource:
    """The config as the user gave it."""

    path: Path
    text: str
    overrides: tuple[str, ...] = ()

    def of_variant(self, variant: Variant) -> "ConfigSource":
        """The file that would train this variant of the sweep alone."""
        findings = Findings(self.path)
        values = parse_toml(self.text, findings)
        for override in self.overrides:
            apply_override(values, override, findings)
        for key, value in variant.settings.items():
            put(values, key.split("."), value)
        own = {key: value for key, value in values.items() if key != "sweep" and key not in ONE_TIME_KEYS}
        return ConfigSource(self.path, tomli_w.dumps(without_none(own)))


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

    return checked(values, findings, Config, world_size), source


def checked(values: dict[str, Any], findings: Findings, schema: type[Config], world_size: int | None) -> Config:
    import_plugins(values, findings)
    find_rewards(values, findings)
    config = validate_sweep(values, findings) if "sweep" in values else validate(values, findings, schema)
    config = resolve_paths(config, findings)
    check_conflicts(config, world_size, findings)
    for variant in variants_of(config):
        give_notices(variant.config, findings)
    config = adjust(config, findings)
    findings.conclude()
    return config
