"""Comparing a config with the one that a run was saved under, by the resume policy of each key."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, TypeAdapter

from lorapipe.config import Config
from lorapipe.config.schema.rl import policy_of_rl_key
from lorapipe.config.schema.sampling import NOT_DECIDING
from lorapipe.core.key_marks import OnResume


def _policies(table: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, OnResume]]:
    """A table that has a policy of its own stands for all of its keys."""
    for name, key in table.model_fields.items():
        if policy := next((item for item in key.metadata if isinstance(item, OnResume)), None):
            yield prefix + name, policy
            continue
        inner = next(iter(get_args(key.annotation)), key.annotation)
        if not (isinstance(inner, type) and issubclass(inner, BaseModel)):
            raise TypeError(f"The key {prefix}{name} needs an OnResume in its annotation.")
        yield from _policies(inner, f"{prefix}{name}.")


_POLICIES = dict(_policies(Config))
_AS_JSON: TypeAdapter[Any] = TypeAdapter(Any, config=ConfigDict(ser_json_inf_nan="constants"))
_FIRST_RL_KEYS = ("dpo_beta", "orpo_lambda")
"""Stored runs recorded both under either method, and their digests must not change."""


def policy_of(key: str) -> OnResume:
    """The keys that the schema does not have are those of an objective."""
    return _POLICIES.get(key) or policy_of_rl_key(key.removeprefix("rl."))


@dataclass(frozen=True)
class Change:
    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        return f"{self.key}: {_shown(self.before)} -> {_shown(self.after)}"


def settings(config: Config) -> dict[str, Any]:
    """The config by dotted key, in JSON values, with two ways of saying one thing made equal."""
    bnb = config.bnb and config.bnb.model_copy(update={"load_in_4bit": config.bnb.bits == 4})
    targets = config.target_modules
    config = config.model_copy(
        update={
            "load_in_4bit": bool(bnb and bnb.load_in_4bit),
            "quantization": config.quantization.model_copy(update={"bnb": bnb}),
            "optimizer": config.optimizer.model_copy(update={"lr": config.peak_lr}),
            "lora_alpha": config.lora_alpha or config.lora_rank,
            "layers_to_transform": config.layer_indices and sorted(config.layer_indices),
            "target_modules": targets if isinstance(targets, str) else sorted(targets),
            "modules_to_save": sorted(config.modules_to_save),
        }
    )
    rl_keys = (*_FIRST_RL_KEYS, *(type(config.objective).model_fields if config.rl else ()))
    values = {key: config.lookup(key) for key in _POLICIES}
    values |= {f"rl.{name}": getattr(config.rl, name, None) for name in rl_keys}
    if config.objective.samples_per_row:  # Elsewhere these keys change nothing that is learnt.
        values["rl.sampling"] = config.sampling.model_dump(exclude=set(NOT_DECIDING), exclude_defaults=True) or None
    return _AS_JSON.dump_python(values, mode="json", exclude_defaults=True)


def compare(saved: dict[str, Any], current: dict[str, Any]) -> list[Change]:
    """A key that is newer than the saved settings had its default then."""
    before = _defaults() | saved
    return [Change(key, before.get(key), after) for key, after in current.items() if before.get(key) != after]


def policy_for(change: Change, config: Config) -> OnResume:
    """The key's policy, where the rest of the config does not make it stricter or milder."""
    if change.key == "model_weight_dtype" and config.full_fine_tune:
        return OnResume.OPTIMIZER
    if change.key == "micro_batch_size_per_gpu" and config.batch_size_tokens:
        return OnResume.RECIPE
    rows_go_alone = config.micro_batch_size_per_gpu == 1 and not config.batch_size_tokens
    if change.key in ("sample_packing", "share_prefixes") and rows_go_alone:
        return OnResume.RECIPE
    return policy_of(change.key)


def recipe_digest(config: Config, data_fingerprint: str, weights: dict[str, str]) -> str:
    """Equal for two configs that train the same model, wherever their files lie."""
    policies = set(OnResume) - {OnResume.FREE, OnResume.EVAL, OnResume.DATA}
    return _digest(config.model_copy(update=weights), policies, data_fingerprint)


def is_same_recipe(recorded: dict[str, Any], config: Config) -> bool:
    """Whether a config that a start recorded has this one's values, in all keys that decide what is learnt."""
    ignored = {key for key, policy in _POLICIES.items() if policy in (OnResume.FREE, OnResume.EVAL)}
    return _agree(recorded, config.model_dump(mode="json", exclude=ignored))


def _agree(recorded: Any, current: Any) -> bool:
    """A key that only one of them has came with a later version."""
    if isinstance(recorded, dict) and isinstance(current, dict):
        return all(_agree(recorded[key], current[key]) for key in recorded.keys() & current.keys())
    if isinstance(recorded, list) and isinstance(current, list):
        return len(recorded) == len(current) and all(map(_agree, recorded, current))
    return recorded == current


def eval_digest(config: Config) -> str:
    """Equal for two configs of one run whose eval losses can be compared."""
    return _digest(config, {OnResume.EVAL, OnResume.OBJECTIVE})


def weight_fingerprints(config: Config) -> dict[str, str]:
    """A digest of samples from each local folder of weights: it knows a moved folder, and notices a refilled one."""
    fingerprints = {}
    for key, folder in {"model": config.model, "init_adapter": config.init_adapter}.items():
        if folder and (files := sorted(filter(Path.is_file, Path(folder).glob("*.safetensors")))):
            fingerprints[key] = hashlib.sha256(b"".join(map(_samples, files))).hexdigest()
    return fingerprints


def _samples(path: Path, count: int = 256, length: int = 64) -> bytes:
    size = path.stat().st_size
    samples = []
    with path.open("rb", buffering=0) as file:
        for index in range(count):
            file.seek(size * index // count)
            samples.append(file.read(length))
    return b"".join(samples)


def _digest(config: Config, policies: set[OnResume], *more: str) -> str:
    # Defaults are left out, so that a new key does not change the digest of an old run.
    chosen = {change.key: change.after for change in compare({}, settings(config)) if policy_of(change.key) in policies}
    return hashlib.sha256(json.dumps([chosen, more], sort_keys=True).encode()).hexdigest()[:16]


def _defaults() -> dict[str, Any]:
    return settings(Config.model_construct(model="", output_dir=Path(), datasets=()))


def _shown(value: Any) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 300 else f"{text[:300]}..."
