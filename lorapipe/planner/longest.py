"""The longest rows that a run could take.

Tracing a layer is slow, and its memory is nearly linear in the length. So the search runs along the line through the
two lengths that were traced last, and then traces the length that it found.
"""

import math
from collections.abc import Callable
from functools import partial

from lorapipe.objectives import RowKind
from lorapipe.planner.dry_model import DryModel
from lorapipe.planner.plan import Plan, best_plan
from lorapipe.planner.planner import Planner
from lorapipe.planner.workload import BatchShape

SHORTEST = 16
TRIALS, TOLERANCE = 8, 0.01


def longest_sequence(planner: Planner, plan: Plan) -> int:
    """The longest rows that fit on as many stages, up to the model's context, with all of their tokens trained.

    Every micro-batch has the config's number of them, or one under a token budget. 0 if not even short ones fit.
    """
    costs, config = plan.costs, plan.costs.config
    rows = 1 if config.batch_size_tokens else config.micro_batch_size_per_gpu
    given = {RowKind.PAIRS: 2, RowKind.PROMPTS: 0}.get(config.objective.rows, 1)
    shape = partial(BatchShape.of_rows, rows * (given + config.objective.samples_per_row))
    if config.activation_checkpointing == "auto":
        config = config.model_copy(update={"activation_checkpointing": True})
    schedule = costs.schedule if config.pipeline_schedule == "dualpipev" else "1f1b"

    def fullness(dry: DryModel, length: int) -> float:
        workload = costs.workload.with_all(shape(length))
        roomiest = best_plan(planner.costs(config, costs.stages, schedule, workload, dry), roomiest=True)
        return roomiest.fullness if roomiest else math.inf

    context = getattr(costs.dry.model.text_config, "max_position_embeddings", None) or 2**20
    earlier = min(max(costs.workload.largest.longest, SHORTEST), context)
    length = min(4 * earlier, context) if plan.fits and earlier < context else earlier // 2
    fits, fails, shortest = 0, context + 1, min(SHORTEST, context)
    for _ in range(TRIALS):
        found = _longest_fitting(partial(fullness, costs.dry.along(shape(earlier), shape(length))), length, fails - 1)
        fits, fails = (length, fails) if found >= length else (fits, length)
        if fails <= shortest or (fits == length and found <= (1 + 1.5 * TOLERANCE) * fits):
            break
        aim = found if found == context else max(int(found * (1 - TOLERANCE)), fits, shortest)
        if aim == fits:
            break
        # Attention and the head work in blocks, so the line through two close lengths could have any slope.
        if abs(aim - length) > 0.1 * aim or aim == earlier:
            earlier = length
        length = aim
    return fits


def _longest_fitting(fullness: Callable[[int], float], start: int, limit: int) -> int:
    """By secants. `start` is tried first."""
    fits, fails, length, shortest = 0, limit + 1, max(start, 2), min(SHORTEST, limit)
    previous: tuple[int, float] | None = None
    for _ in range(2 * TRIALS):
        level = fullness(length)
        fits, fails = (length, fails) if level <= 1 else (fits, length)
        if fails - fits <= max(1, TOLERANCE * fits) or fails <= shortest:
            break
        slope = (level - previous[1]) / (length - previous[0]) if previous else 0
        aim = length + (1 - level) / slope if slope > 0 else length / level
        # A little to the far side of the estimate, so that the two bounds close in on it.
        aim *= 1 + TOLERANCE / 3 * (1 if level <= 1 else -1)
        previous, length = (length, level), min(max(round(aim), fits + 1, shortest), fails - 1)
    return fits
