"""The layout that a run trains with: the planner's if it can be had, and else a split by size.

Tracing the layers takes seconds, so the answer is cached under a digest of all that it depends on.
"""

import hashlib
import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

import lorapipe
from lorapipe.config import Config
from lorapipe.config.schema.reporting import ReportingKeys
from lorapipe.config.schema.saving import SavingKeys
from lorapipe.core.cache_folder import cache_folder
from lorapipe.core.layout import Layout
from lorapipe.dataloader import PreparedData
from lorapipe.errors import UserError
from lorapipe.models import CausalLMPipe
from lorapipe.planner.hardware import Hardware
from lorapipe.planner.partition import split_by_size
from lorapipe.planner.planner import Planner, TracingError, tracing_errors
from lorapipe.planner.report import Report, shortfall
from lorapipe.saver.run_folder import library_versions

logger = logging.getLogger(__name__)

_IRRELEVANT_KEYS = {*SavingKeys.model_fields, *ReportingKeys.model_fields} - {"logging_steps"}


@dataclass(frozen=True)
class Forecast:
    """One stage's memory, in bytes."""

    peak: float
    first_step_peak: float
    capacity: float


@dataclass(frozen=True)
class Advice:
    layout: Layout
    forecasts: tuple[Forecast, ...] = ()
    """For each stage. There are none if the model could not be traced."""
    shortfall: str | None = None
    """Why the run is predicted not to fit."""


_AS_JSON = TypeAdapter(Advice)


def advise(config: Config, model: CausalLMPipe, data: PreparedData, hardware: Hardware, tokenizer_size: int) -> Advice:
    """Refuses a run that is predicted not to fit, unless `check_memory` is off."""
    path = cache_folder(config.cache_dir) / "plans" / f"{_digest(config, model, data, hardware)}.json"
    try:
        advice = _AS_JSON.validate_json(path.read_bytes())
    except (OSError, ValueError):
        try:
            advice = _plan(config, Planner(data, hardware, tokenizer_size, model.fast_paths))
        except TracingError as error:
            logger.warning("%s\nThe layers are split by their size instead, and the memory is not checked.", error)
            return Advice(split_by_size(config, model, hardware))
        if model.is_built_in:
            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(_AS_JSON.dump_json(advice))
    if advice.shortfall:
        logger.warning("%s Going on, because check_memory = false.", advice.shortfall)
    return advice


@tracing_errors()
def _plan(config: Config, planner: Planner) -> Advice:
    plan = planner.plan(config)
    if not plan.fits and config.check_memory:
        lines = [*Report.of(planner, plan).verdict(), "To try it as it is, set check_memory = false."]
        raise UserError("\n".join(lines))
    stages = zip(plan.loads, plan.costs.devices, strict=True)
    forecasts = tuple(Forecast(load.memory.total, load.first_step_peak, device.memory) for load, device in stages)
    return Advice(plan.layout, forecasts, None if plan.fits else shortfall(plan))


def _digest(config: Config, model: CausalLMPipe, data: PreparedData, hardware: Hardware) -> str:
    facts = [
        config.model_dump_json(exclude=_IRRELEVANT_KEYS),
        model.exported_config.to_json_string(use_diff=False),
        type(model),
        model.paths_in_use,
        model.quantization,
        model.source.saved_quantization,
        [(name, parameter.shape) for name, parameter in model.trainable.parameters.items()],
        [rows.facts("digest").tobytes() for rows in data.evals.values()],
        data.fingerprint,
        [(len(prompt.ids), prompt.total_tokens) for prompt in data.sample_prompts],
        hardware,
        library_versions(),
        config.objective.rows,
        config.objective.samples_per_row,
        config.objective.allows_dropout,
        config.objective.logit_scale,
        # The version number does not change with every change to the layers or the planner.
        [path.read_bytes() for path in sorted(Path(lorapipe.__file__).parent.rglob("*.py"))],
    ]
    return hashlib.blake2b(repr(facts).encode(), digest_size=16).hexdigest()
