"""Cutting the layers into stages."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import permutations
from typing import Any

from lorapipe.config import Config
from lorapipe.core.layout import Layout, Schedule, chunks_per_stage
from lorapipe.errors import UserError
from lorapipe.models import CausalLMPipe
from lorapipe.planner.hardware import Hardware

StageCost = Callable[[int, int, int], float]
"""Of a stage, by its index, its first decoder layer and the one after its last. Infinite where they do not fit."""


def check_stage_layers(config: Config, layer_count: int) -> None:
    if (given := config.stage_layers) and (sum(given) != layer_count or 0 in given[1:-1]):
        raise UserError(
            f"stage_layers = {list(given)} must add up to the model's {layer_count} layers, "
            "with at least one on each stage between the first and the last."
        )


def too_many_stages(config: Config, layer_count: int) -> UserError:
    schedule = " under DualPipeV" * (config.pipeline_schedule == "dualpipev")
    return UserError(
        f"pipeline_stages = {config.pipeline_stages} is too many{schedule} for a model of {layer_count} layers."
    )


def balance(layer_count: int, stages: int, cost: StageCost) -> tuple[int, ...] | None:
    """The decoder layers for each stage that make the costliest stage cheapest, then the next; None if none fit.

    Only the outer stages, which have the embedding and the head, may go without.
    """

    @cache
    def best(stage: int, start: int) -> tuple[list[float], tuple[int, ...]]:
        if stage == stages - 1:
            return [cost(stage, start, layer_count)], (layer_count - start,)
        options = []
        for stop in range(start + (stage > 0), layer_count + 1):
            if math.isfinite(own := cost(stage, start, stop)):
                later_costs, later_layers = best(stage + 1, stop)
                options.append((sorted([own, *later_costs], reverse=True), (stop - start, *later_layers)))
        return min(options, default=([math.inf], ()))

    costs, stage_layers = best(0, 0)
    return stage_layers if math.isfinite(costs[0]) else None


def improve(split: Sequence[int], cost: Callable[[tuple[int, ...]], Any]) -> tuple[int, ...]:
    """Move one layer at a time from any chunk to any other, for as long as that lowers the cost of the whole.

    For layouts where a stage holds several chunks, whose costs cannot be judged apart.
    """
    current = tuple(split)
    while True:
        options = [current]
        for giver, taker in permutations(range(len(current)), 2):
            if current[giver] > (0 < giver < len(current) - 1):
                options.append(tuple(n - (place == giver) + (place == taker) for place, n in enumerate(current)))
        if (best := min(options, key=cost)) is current:
            return current
        current = best


def split_by_size(config: Config, model: CausalLMPipe, hardware: Hardware) -> Layout:
    """For a model that cannot be traced: each GPU gets weights in proportion to its memory.

    With no forecast, each `'auto'` saves all that it can.
    """
    ranks, layer_count = len(hardware.devices), model.skeleton.layer_count
    stages = config.pipeline_stages
    wanted: Schedule = "dualpipev" if config.pipeline_schedule == "dualpipev" else "1f1b"
    if stages == "auto":
        most = layer_count // chunks_per_stage(wanted)
        stages = max(count for count in range(1, max(1, most) + 1) if ranks % count == 0)
    schedule: Schedule = wanted if stages > 1 else "1f1b"
    chunks = stages * chunks_per_stage(schedule)
    devices = hardware.smallest_devices(stages, config.use_column_major_topology)
    embedding, *layers, head = layer_bytes(model)

    def fullness(chunk: int, start: int, stop: int) -> float:
        size = sum(layers[start:stop]) + embedding * (chunk == 0) + head * (chunk == chunks - 1)
        return size / devices[min(chunk, 2 * stages - 1 - chunk)].room

    check_stage_layers(config, layer_count)
    split = config.stage_layers or balance(layer_count, chunks, fullness)
    if split is None:
        raise too_many_stages(config, layer_count)
    return Layout(split, split if config.activation_checkpointing else (0,) * chunks, ranks // stages, schedule)


def layer_bytes(model: CausalLMPipe) -> list[float]:
    """Of each pipeline layer's weights on its device, roughly."""
    skeleton, (bnb, hqq) = model.skeleton, (model.quantization.bnb, model.quantization.hqq)
    bits = hqq.nbits if hqq else bnb and bnb.bits
    sizes = [0.0] * (skeleton.layer_count + 2)
    on_host = model.host_tables if model.device.type == "cuda" else ()
    for name, parameter in skeleton.model.named_parameters(remove_duplicate=False):
        if skeleton.is_text(name) and name.removesuffix(".weight") not in on_host:
            size: float = parameter.numel() * model.dtype.itemsize
            if skeleton.layer_of(name) is not None and not parameter.requires_grad:
                packed = model.source.packed_bytes(model.trainable.origins[parameter])
                size = parameter.numel() * bits / 8 if bits else packed or size
            sizes[model.layer_index(name)] += size
    return sizes
