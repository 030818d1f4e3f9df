"""Cutting the layers into stages."""

import math
from collections.abc import Callable
from functools import cache

StageCost = Callable[[int, int, int], float]
"""Of a stage, by its index, its first decoder layer and the one after its last. Infinite where they do not fit."""


def balance(layer_count: int, stages: int, cost: StageCost) -> tuple[int, ...] | None:
    """The decoder layers for each stage that make the costliest stage cheapest, then the next; None if none fit.

    Only the last stage, which has the head, may go without, unless there are too few layers to go round.
    """
    fewest = [1] * (stages - 1) + [0]
    if layer_count < stages - 1:
        fewest[0] = 0

    @cache
    def best(stage: int, start: int) -> tuple[list[float], tuple[int, ...]]:
        if stage == stages - 1:
            return [cost(stage, start, layer_count)], (layer_count - start,)
        options = []
        for stop in range(start + fewest[stage], layer_count + 1):
            later_costs, later_layers = best(stage + 1, stop)
            options.append(
                (sorted([cost(stage, start, stop), *later_costs], reverse=True), (stop - start, *later_layers))
            )
        return min(options, default=([math.inf], ()))

    costs, stage_layers = best(0, 0)
    return stage_layers if math.isfinite(costs[0]) else None


def balance_work(layer_costs: list[float], stages: int) -> tuple[int, ...] | None:
    """`layer_costs` are those of the embedding, each decoder layer and the head."""
    embedding, *decoder_layers, head = layer_costs

    def cost(stage: int, start: int, stop: int) -> float:
        return sum(decoder_layers[start:stop]) + embedding * (stage == 0) + head * (stage == stages - 1)

    return balance(len(decoder_layers), stages, cost)
