"""Checking `[sweep]`: which keys it may hold, and each of their values as if it stood at the top of the file."""

import copy
import math
from collections.abc import Iterator
from typing import Any

from lorapipe.config.diagnostics.unknown_keys import likeliest_key
from lorapipe.config.diagnostics.validation import validate
from lorapipe.config.findings import Findings, listed, show
from lorapipe.config.key_types import config_type, dotted
from lorapipe.config.schema import Config
from lorapipe.config.sources.overrides import put
from lorapipe.config.variants import MOST_VARIANTS, flattened
from lorapipe.core.key_marks import SWEEPABLE
from lorapipe.objectives import OBJECTIVES

_WHAT_CAN = (
    "All variants share one frozen model and the same batches, so they may differ only in the adapter's rank, alpha "
    "and dropout, the optimizer, the schedule, clipping, and the objective's coefficients."
)


def validate_sweep(values: dict[str, Any], findings: Findings) -> Config:
    """As `validate`. The swept keys get the values of the first variant, so that one may be a required key."""
    values = dict(values)
    lists = _read_lists(values.pop("sweep"), values, findings)
    if (count := math.prod(map(len, lists.values()))) > MOST_VARIANTS:
        factors = " x ".join(f"{len(options)} of {key}" for key, options in lists.items())
        message = f"[sweep] makes {count:,} variants ({factors}), and the limit is {MOST_VARIANTS}. Shorten the lists."
        findings.mistake(message, "sweep")
        lists = {}
    given = dict(flattened(values))
    for key in lists:
        if key in given:
            findings.notice(f"{key} = {show(given[key])} has no effect, since [sweep] sets that key.")
        findings.origins[key] = findings.origin(f"sweep.{key}") or "[sweep]"

    first = {key: options[0] for key, options in lists.items()}
    config, sweep = validate(_with(values, first), findings), dict[str, Any]()
    for key, options in lists.items():
        configs = [validate(_with(values, first | {key: option}), findings) for option in options]
        checked = [each.lookup(key) for each in configs]
        if any(_shared_work(each) != _shared_work(config) for each in configs):
            findings.mistake(f"sweep.{key} cannot be swept. {_WHAT_CAN}", key)
        elif twice := [option for option in checked if checked.count(option) > 1]:
            findings.mistake(f"sweep.{key} lists {show(twice[0])} twice. Remove one.", key)
        elif findings.is_known(key):
            put(sweep, key.split("."), checked)
    return config.with_keys({"sweep": sweep})


def _read_lists(sweep: Any, values: dict[str, Any], findings: Findings) -> dict[str, list[Any]]:
    """Those that have nothing wrong with their key or their form."""
    if not isinstance(sweep, dict) or not sweep:
        findings.mistake(
            "[sweep] must be a table of lists, such as lora_rank = [8, 32]. Fill it, or remove it.", "sweep"
        )
        return {}
    lists, sweepable = {}, list(_sweepable_keys(values))
    for key, options in flattened(sweep):
        name = f"sweep.{key}"
        if key in sweepable and not isinstance(options, list):
            findings.mistake(f"{name} = {show(options)} must be a list of values to try, as in [a, b].", name)
        elif key in sweepable and not options:
            findings.mistake(f"{name} is an empty list. Fill it, or remove it.", name)
        elif key in lists:
            findings.mistake(f"{name} is set twice. Remove one.", name)
        elif key in sweepable:
            lists[key] = options
        else:
            _refuse_key(key, options, sweepable, findings)
    return lists


def _sweepable_keys(values: dict[str, Any]) -> Iterator[str]:
    """Those that the schema marks, and the real numbers among the objective's."""
    types = config_type().keys
    for name, key in Config.model_fields.items():
        if SWEEPABLE in key.metadata and isinstance(values.get(name, {}), dict if types[name].keys else object):
            yield from [dotted(name, inner) for inner in types[name].keys] or [name]
    if isinstance(rl := values.get("rl"), dict) and (objective := OBJECTIVES.get(str(rl.get("method")))):
        yield from (f"rl.{name}" for name in objective.model_fields if types["rl"].keys[name].takes("number"))


def _refuse_key(key: str, options: Any, sweepable: list[str], findings: Findings) -> None:
    name, (table, _, leaf) = f"sweep.{key}", key.rpartition(".")
    if whole := next((other for other in sweepable if other.endswith(f".{key}")), None):
        findings.mistake(f"{name} goes by its whole name. Write {whole} = {show(options)}.", name)
    elif table in ("", "optimizer") and (meant := likeliest_key(table, leaf)) in sweepable:
        findings.mistake(f"{name} cannot be swept. Did you mean '{meant}'?", name)
    elif isinstance(options, list | dict):
        of_rl = listed([other for other in sweepable if other.startswith("rl.")] or ["none in [rl]"])
        coefficients = f" This objective has {of_rl}." * key.startswith("rl.")
        findings.mistake(f"{name} cannot be swept. {_WHAT_CAN}{coefficients}", name)
    else:
        findings.mistake(f"{name} cannot be swept. If it is meant for all variants, move it out of [sweep].", name)


def _shared_work(config: Config) -> tuple[Any, ...]:
    """What decides the work that the variants share. A swept key of the objective must not change it."""
    objective = config.objective
    has_cached_reference = objective.needs_reference and not objective.samples_per_row
    return has_cached_reference, objective.samples_per_row, objective.reward_settings, objective.logit_scale


def _with(values: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    values = copy.deepcopy(values)
    for key, value in settings.items():
        put(values, key.split("."), value)
    return values
