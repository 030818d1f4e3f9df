"""Fitting the model and the data to the ranks: the layout, and the loaders that go with it."""

import logging
from dataclasses import asdict
from typing import Any

from lorapipe.config import Config
from lorapipe.core.layout import Layout
from lorapipe.dataloader import PipelineDataLoader, PreparedData
from lorapipe.distributed.ranks import Ranks
from lorapipe.errors import UserError
from lorapipe.models import CausalLMPipe
from lorapipe.planner import Device, Hardware, Planner, Report, make_loader
from lorapipe.planner.report import shortfall
from lorapipe.trainer.memory import Forecast, MemoryWatch

logger = logging.getLogger(__name__)


def arrange(
    config: Config, model: CausalLMPipe, data: PreparedData, ranks: Ranks, tokenizer_size: int
) -> tuple[Layout, MemoryWatch]:
    """Collective. Refuses a run that is predicted not to fit."""
    ranks_on_machine = 1 + max(ranks.gather(ranks.local_rank))
    devices = ranks.gather(Device.of(model.device, ranks_on_machine))
    layout, forecasts = ranks.run_on_rank0(
        lambda: _plan(config, data, Hardware.configured(devices, config), tokenizer_size)
    )
    return layout, MemoryWatch(config, forecasts[ranks.rank], model.device, ranks)


def _plan(config: Config, data: PreparedData, hardware: Hardware, tokenizer_size: int) -> tuple[Layout, list[Forecast]]:
    planner = Planner(data, hardware, tokenizer_size)
    plan = planner.plan(config)
    if not plan.fits and config.check_memory:
        lines = [*Report.of(planner, plan).verdict(), "To try it as it is, set check_memory = false."]
        raise UserError("\n".join(lines))
    if not plan.fits:
        logger.warning("%s Going on, because check_memory = false.", shortfall(plan))
    stages = hardware.stages_of_ranks(plan.costs.stages, config.use_column_major_topology)
    return plan.layout, Forecast.for_ranks(plan, stages)


def make_loaders(
    config: Config, model: CausalLMPipe, data: PreparedData, layout: Layout
) -> tuple[PipelineDataLoader, dict[str, PipelineDataLoader]]:
    """The training loader, and each eval set's."""
    # Without a backward pass nothing piles up, so a long stretch costs no memory and keeps all stages busy.
    eval_stretch = (config.eval_gradient_accumulation_steps or 16 * layout.stages) * layout.replicas
    return (
        make_loader(config, model, data, data.train, config.micro_batches_per_step(layout.replicas)),
        {name: make_loader(config, model, data, rows, eval_stretch) for name, rows in data.evals.items()},
    )


def describe(model: CausalLMPipe, layout: Layout) -> dict[str, Any]:
    """Say what is about to be loaded, and return the same facts for the run folder."""
    trainable = sum(parameter.numel() for parameter in set(model.trainable.parameters.values()))
    dtype = str(model.dtype).removeprefix("torch.")
    logger.info(
        "Loading %s in %s on %s: layers %s by %s, %d replica%s, %s; %s parameters train.",
        model.config.model,
        dtype + (", quantized," if model.config.is_quantized else ""),
        model.device.type.upper(),
        " + ".join(map(str, layout.stage_layers)),
        "chunk (DualPipeV)" if layout.schedule == "dualpipev" else "stage",
        layout.replicas,
        "s" * (layout.replicas > 1),
        model.attention.name,
        f"{trainable:,}",
    )
    if model.config.activation_checkpointing == "auto":
        logger.info("Recomputing %s of those layers.", " + ".join(map(str, layout.recomputed_layers)))
    return {
        **asdict(layout),
        "pipeline_stages": layout.stages,
        "model_revision": model.config.model_revision,
        "model_weight_dtype": dtype,
        "attention": model.attention.name,
        "trainable_parameters": trainable,
    }
