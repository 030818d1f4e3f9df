"""`--deepspeed_config`: a DeepSpeed JSON file, translated into our keys.

The engine builds its own DeepSpeed config, so every setting here is translated, named as unused, or refused.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import hjson

from lorapipe.config.findings import Findings, listed, show
from lorapipe.config.sources.deepspeed_names import DTYPES, EQUALS, is_comment, is_tuning, refusal, usual_spelling
from lorapipe.config.sources.overrides import put
from lorapipe.config.sources.toml_file import pasting_fault, read_text
from lorapipe.errors import UserError

_SCHEDULERS = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}


def apply_deepspeed_file(
    values: dict[str, Any], path: Path, findings: Findings, *, world_size: int | None, keep: Collection[str]
) -> None:
    """Write the file's values over `values`, except for the keys in `keep`."""
    try:
        settings = _settings(path)
    except UserError as error:
        findings.mistakes.append(("--deepspeed_config", str(error)))
        return
    refusals: list[str] = []
    ours = {key: settings.pop(name) for name, key in EQUALS.items() if name in settings}
    ours |= _dtype(settings, refusals) | _optimizer(settings, refusals)
    ours |= _scheduler(settings, refusals, lr=ours.get("optimizer.lr", _get(values, "optimizer.lr")))
    if "global_batch_size" in ours:
        _split_batch(ours, values, world_size, refusals)
    unused = _sort_out_the_rest(settings, refusals)

    findings.mistakes.extend((str(path), message) for message in refusals)
    if unused:
        findings.notice(f"{path}: not used, and of no effect on the result: {listed(unused)}.")
    renamed = {key: name for name, key in EQUALS.items() if key != name}
    for key, value in ours.items():
        before = _get(values, key)
        if before is not None and str(before) != str(value) and before != value:
            winner = f"--set gives {show(before)}, which wins" if key in keep else f"that wins over {show(before)}"
            findings.notice(f"{path} gives {key} = {show(value)}; {winner}.")
        if key not in keep:
            # When the TOML file's table is no table, that is named as a mistake of its own.
            with contextlib.suppress(ValueError):
                put(values, key.split("."), value)
                findings.origins[key] = f"{path}, {renamed[key]}" if key in renamed else str(path)


def _settings(path: Path) -> dict[str, Any]:
    """By dotted name in its usual spelling, without the blocks that are switched off."""
    settings: dict[str, Any] = {}
    written: dict[str, str] = {}
    for name, value in _flatten(_read(path)):
        usual = usual_spelling(name)
        if name == "zero_optimization" and isinstance(value, bool):  # The form from before there were stages.
            value = int(value)
        if usual in settings and settings[usual] != value:
            raise UserError(f"{path}: {written[usual]} and {name} are one setting, with two values. Remove one.")
        settings[usual], written[usual] = value, name
    for name, value in list(settings.items()):
        block, _, last = name.rpartition(".")
        if (last == "enabled" and value is False) or (last == "device" and value == "none"):
            _drop(settings, f"{block}.")
    return settings


def _read(path: Path) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        pairs = [(name, value) for name, value in pairs if not is_comment(name)]
        if repeated := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
            raise UserError(f"{path} sets {listed(repeated)} twice. Remove one.")
        return dict(pairs)

    text = read_text(path)
    try:
        # DeepSpeed's own parser, which allows comments and trailing commas.
        document = hjson.loads(text, object_pairs_hook=without_repeats)
    except hjson.HjsonDecodeError as error:
        cause = pasting_fault(text) or f"line {error.lineno}: this is not JSON: {error.msg}."
        raise UserError(f"{path}, {cause}") from error
    except (ValueError, IndexError, OverflowError, RecursionError) as error:
        raise UserError(f"{path} is cut off, or has a value that is too large or nested too deeply.") from error
    if not isinstance(document, dict) or not document:
        raise UserError(f"{path} must hold one JSON object, with at least one setting.")
    if "compute_environment" in document or "deepspeed_config" in document:
        raise UserError(f"{path} is a config of Accelerate. Give DeepSpeed's own JSON file, or set zero_stage.")
    return document


def _flatten(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict) and prefix.count(".") < 2:
            yield from _flatten(value, f"{prefix}{name}.")
        elif isinstance(value, str) and value.strip().lower() == "auto":
            # An "auto" warm-up length is the TOML file's, whereas none at all is DeepSpeed's default.
            if name == "warmup_num_steps":
                yield prefix + name, "auto"
        elif value is not None:
            yield prefix + name, value


def _dtype(settings: dict[str, Any], refusals: list[str]) -> dict[str, Any]:
    dtypes = {dtype for name, dtype in DTYPES.items() if settings.get(name) is True and settings.pop(name)}
    if len(dtypes) > 1:
        refusals.append("bf16 and fp16 are both enabled. Keep one.")
    return {"model_weight_dtype": dtypes.pop()} if len(dtypes) == 1 else {}


def _optimizer(settings: dict[str, Any], refusals: list[str]) -> dict[str, Any]:
    """All our optimizers are AdamW, as DeepSpeed's Adam is by default, so the TOML file still picks the variant."""
    kind = settings.pop("optimizer.type", "AdamW")
    if str(kind).lower() not in ("adam", "adamw", "fusedadam"):
        refusals.append(f"optimizer.type = {show(kind)} is not supported. Use AdamW.")
        _drop(settings, "optimizer.")
    if settings.get("optimizer.params.adam_w_mode") is False:
        del settings["optimizer.params.adam_w_mode"]
        if str(kind).lower() != "adamw":
            refusals.append("optimizer.params.adam_w_mode = false is not supported: weight decay is decoupled.")
    match settings.pop("optimizer.params.betas", None):
        case [beta1, beta2]:
            return {"optimizer.beta1": beta1, "optimizer.beta2": beta2}
        case betas if betas is not None:
            refusals.append(f"optimizer.params.betas = {show(betas)} must be a list of two numbers.")
    return {}


def _scheduler(settings: dict[str, Any], refusals: list[str], lr: Any) -> dict[str, Any]:
    if (kind := settings.pop("scheduler.type", None)) is None:
        return {}
    if str(kind) not in _SCHEDULERS:
        refusals.append(f"scheduler.type = {show(kind)} is not supported. Use {listed(list(_SCHEDULERS), 'or')}.")
        _drop(settings, "scheduler.")
        return {}
    ours: dict[str, Any] = {"lr_scheduler": _SCHEDULERS[kind]}
    if (peak := settings.pop("scheduler.params.warmup_max_lr", None)) is not None:
        ours["optimizer.lr"] = peak
    if (warmup := settings.pop("scheduler.params.warmup_num_steps", 1000)) != "auto":
        ours["warmup_steps"] = warmup
        if "scheduler.params.warmup_type" not in settings:
            refusals.append(
                "scheduler.params.warmup_type is 'log' when it is not given, and only a linear warm-up is supported. "
                'Add "warmup_type": "linear".'
            )
    if kind != "WarmupLR" and (total := settings.pop("scheduler.params.total_num_steps", None)) is not None:
        if _count(total) and _count(warmup):
            ours["lr_decay_steps"] = max(1, _count(total) - _count(warmup))
        else:
            refusals.append(
                'scheduler.params.total_num_steps and warmup_num_steps must be two numbers, or both "auto".'
            )
    if kind == "WarmupCosineLR" and (ratio := settings.pop("scheduler.params.cos_min_ratio", None)) is not None:
        try:
            ours["optimizer.lr_min"] = float(ratio) * float(ours.get("optimizer.lr", lr))
        except (TypeError, ValueError):
            refusals.append("scheduler.params.cos_min_ratio must be a number, and needs the optimizer's lr to be set.")
    return ours


def _split_batch(ours: dict[str, Any], values: dict[str, Any], world_size: int | None, refusals: list[str]) -> None:
    """As in DeepSpeed, `train_batch_size` settles whichever of its factors the file leaves out."""
    total, steps = _count(ours["global_batch_size"]), _count(ours.get("gradient_accumulation_steps"))
    stages = _count(values.get("pipeline_stages", 1))
    replicas = max(1, world_size // stages) if world_size and stages else 1
    if steps and total and "micro_batch_size_per_gpu" not in ours:
        ours["micro_batch_size_per_gpu"] = max(1, total // (steps * replicas))
    rows = _count(ours.get("micro_batch_size_per_gpu", values.get("micro_batch_size_per_gpu", 1)))
    if not (total and rows):
        return
    has_budget = "batch_size_tokens" in values
    if has_budget or "gradient_accumulation_steps" in values:
        steps = ours.setdefault("gradient_accumulation_steps", max(1, total // (rows * replicas)))
    if has_budget:
        # Rows are not counted, so the size stands only for the number of micro-batches.
        del ours["global_batch_size"]
        if world_size and total != rows * _count(steps) * replicas:
            refusals.append(f"train_batch_size = {total} is not {rows} rows x {steps} steps x {replicas} replicas.")


def _sort_out_the_rest(settings: dict[str, Any], refusals: list[str]) -> list[str]:
    """Refuse what would change the result or the memory, and return the names of the mere tuning."""
    unused = []
    for name, value in settings.items():
        if is_tuning(name, value):
            unused.append(name)
        elif not name.endswith("warmup_num_steps") and (message := refusal(name, value)):
            refusals.append(message)
    return unused


def _drop(settings: dict[str, Any], prefix: str) -> None:
    for name in [name for name in settings if name.startswith(prefix)]:
        del settings[name]


def _get(values: Any, key: str) -> Any:
    for name in key.split("."):
        values = values.get(name) if isinstance(values, dict) else None
    return values


def _count(value: Any) -> int:
    """0 for what is no count. Validation names those later."""
    return int(float(value)) if re.fullmatch(r"\d{1,15}(\.0)?", str(value)) else 0
