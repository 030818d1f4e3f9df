"""Fitting the model and the data to the ranks: the layout, and the loaders that go with it."""

import logging
from dataclasses import asdict
from typing import Any

from lorapipe.config import Config
from lorapipe.dataloader import PipelineDataLoader, PreparedData
from lorapipe.engine.partition import balance_work
from lorapipe.errors import UserError
from lorapipe.layout import Layout
from lorapipe.models import CausalLMPipe, layer_costs
from lorapipe.ranks import Ranks

logger = logging.getLogger(__name__)

SAMPLED_MICRO_BATCHES = 64


def arrange(
    config: Config, model: CausalLMPipe, data: PreparedData, ranks: Ranks
) -> tuple[Layout, PipelineDataLoader, dict[str, PipelineDataLoader]]:
    """The layout, the training loader, and each eval set's."""

    def loader_for(rows: Any, micro_batches_per_step: int) -> PipelineDataLoader:
        return PipelineDataLoader(
            rows,
            config,
            micro_batches_per_step=micro_batches_per_step,
            packed=model.packs_rows,
            share_prefixes=model.shares_prefixes(data.longest_sequence),
        )

    layout = _balanced_layout(config, model, loader_for(data.train, SAMPLED_MICRO_BATCHES), ranks.world_size)
    # Without a backward pass nothing piles up, so a long stretch costs no memory and keeps all stages busy.
    eval_stretch = (config.eval_gradient_accumulation_steps or 16 * layout.stages) * layout.replicas
    return (
        layout,
        loader_for(data.train, config.micro_batches_per_step(layout.replicas)),
        {name: loader_for(rows, eval_stretch) for name, rows in data.evals.items()},
    )


def _balanced_layout(config: Config, model: CausalLMPipe, sampler: PipelineDataLoader, world_size: int) -> Layout:
    stages, layer_count = int(config.pipeline_stages), model.skeleton.layer_count
    stage_layers = config.stage_layers
    if stage_layers is None:
        sequences = [sequence for row in next(sampler.steps()).rows for sequence in row.sequences]
        tokens = sum(map(len, sequences))
        costs = layer_costs(
            model,
            mean_length=sum(len(sequence) ** 2 for sequence in sequences) / tokens,
            trained_share=sum(sequence.trained_tokens for sequence in sequences) / tokens,
            recomputes=bool(config.activation_checkpointing),
        )
        stage_layers = balance_work(costs, stages)
    if stage_layers is None:
        raise UserError(f"pipeline_stages = {stages} is too many for a model of {layer_count} layers.")
    if sum(stage_layers) != layer_count or 0 in stage_layers[1:-1]:
        raise UserError(
            f"stage_layers = {list(stage_layers)} must add up to the model's {layer_count} layers, "
            "with at least one on each stage between the first and the last."
        )
    return Layout(
        stage_layers, stage_layers if config.activation_checkpointing else (0,) * stages, world_size // stages
    )


def describe(model: CausalLMPipe, layout: Layout) -> dict[str, Any]:
    """Say what is about to be loaded, and return the same facts for the run folder."""
    trainable = sum(parameter.numel() for parameter in set(model.trainable.parameters.values()))
    dtype = str(model.dtype).removeprefix("torch.")
    logger.info(
        "Loading %s in %s on %s: layers %s by stage, %d replica%s, %s; %s parameters train.",
        model.config.model,
        dtype + (", quantized," if model.config.is_quantized else ""),
        model.device.type.upper(),
        " + ".join(map(str, layout.stage_layers)),
        layout.replicas,
        "s" * (layout.replicas > 1),
        model.attention.name,
        f"{trainable:,}",
    )
    return {
        **asdict(layout),
        "pipeline_stages": layout.stages,
        "model_weight_dtype": dtype,
        "attention": model.attention.name,
        "trainable_parameters": trainable,
    }
