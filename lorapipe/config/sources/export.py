"""The config that an export implies, for commands that are given no file."""

import json
from pathlib import Path
from typing import Any

from lorapipe.config.schema.data import BatchKeys, DataKeys, DatasetEntry
from lorapipe.config.schema.model import ContextKeys, ModelKeys
from lorapipe.config.schema.recipe import LossKeys
from lorapipe.core.run_files import PROGRESS, RESOLVED_CONFIG
from lorapipe.errors import UserError

_FROM_THE_RUN = {
    *(key for keys in (ModelKeys, ContextKeys, DataKeys, BatchKeys, LossKeys) for key in keys.model_fields),
    *("add_tokens", "init_adapter", "offload_mlp_to_cpu", "eval_max_rows", "sampling", "seed"),
} - {"tokenizer", "chat_template", "global_batch_size"}
"""The keys that are taken from the run's record. The tokenizer and its template come from the export itself."""


def is_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").is_file()


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer_config.json").is_file()


def check_export(folder: Path) -> None:
    if is_adapter(folder) or (folder / "config.json").is_file():
        return
    if (folder / PROGRESS).is_file():
        raise UserError(f"{folder} is a checkpoint, which serves only to resume from. Name one of the run's exports.")
    inside = [*folder.glob("[!.]*/adapter_config.json"), *folder.glob("*/final/adapter_config.json")]
    hint = f" These are: {', '.join(sorted(str(path.parent) for path in inside))}." if inside else ""
    raise UserError(f"{folder} is not a folder with an adapter_config.json.{hint}")


def values_of_export(folder: Path) -> dict[str, Any]:
    """Those of its run, while it lies in the run's folder. Otherwise the few that it holds itself."""
    run = _read(folder.resolve().parent / RESOLVED_CONFIG) if (folder / "lorapipe.json").is_file() else {}
    recorded, resolved = run.get("config", {}), run.get("resolved", {})
    values = without_none({key: value for key, value in recorded.items() if key in _FROM_THE_RUN})
    for entry in (*values.get("datasets", ()), *values.get("eval_datasets", ())):
        if entry.get("train_on") == DatasetEntry.model_fields["train_on"].default:
            del entry["train_on"]  # The record has every key, and an objective may have a default of its own.
    # ZeRO-3 is for a model that fits no single GPU.
    values["pipeline_stages"] = (
        "auto" if recorded.get("zero_stage", 3) == 3 else resolved.get("pipeline_stages", "auto")
    )
    adapter = _read(folder / "adapter_config.json")
    base = {"model": adapter.get("base_model_name_or_path"), "model_revision": adapter.get("revision")}
    return without_none(_read(folder / "trained_base.json")) | values | without_none(base)


def without_none(value: Any) -> Any:
    """TOML has no None. A key that is left out has its default."""
    if isinstance(value, dict):
        return {key: without_none(item) for key, item in value.items() if item is not None}
    return list(map(without_none, value)) if isinstance(value, list) else value


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{path} cannot be read: {error}") from error
