"""Cutting the layers into stages."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import permutations
from typing import Any

from lorapipe.config import Config
from lorapipe.errors import UserError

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
