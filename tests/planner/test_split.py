"""The split is the best of all that there are."""

import math
import random
from itertools import accumulate, pairwise, product

import pytest

from lorapipe.planner import Device, Hardware, Plan
from lorapipe.planner.hardware import GIB
from lorapipe.planner.partition import balance, improve


def all_splits(layers, stages):
    return [s for s in product(range(layers + 1), repeat=stages) if sum(s) == layers and 0 not in s[1:-1]]


@pytest.mark.parametrize("seed", range(200))
def test_the_split_is_the_brute_force_optimum(seed):
    draw = random.Random(seed)
    layers, stages = draw.randint(1, 9), draw.randint(1, 4)
    seconds, sizes, kept = ([draw.randint(1, 9) for _ in range(layers + 2)] for _ in range(3))
    devices = [draw.randint(20, 90) for _ in range(stages)]

    def cost(stage, start, stop):
        own = slice(start + (stage > 0), stop + 1 + (stage == stages - 1))
        fits = sum(sizes[own]) + (stages - stage) * sum(kept[own]) <= devices[stage]
        return sum(seconds[own]) if fits else math.inf

    def slowest_first(split):
        return sorted((cost(i, *ends) for i, ends in enumerate(pairwise(accumulate(split, initial=0)))), reverse=True)

    best = min(map(slowest_first, all_splits(layers, stages)), default=[math.inf])
    split = balance(layers, stages, cost)
    assert split is None if best[0] == math.inf else slowest_first(split) == best


def test_the_planner_finds_the_optimum_of_real_layers_on_unequal_gpus(planner_for, wide):
    planner, config = planner_for([24], wide, gradient_accumulation_steps=8, pipeline_schedule="1f1b")
    outcomes = set()
    for seed in range(30):
        draw = random.Random(seed)
        stages = draw.randint(2, 3)
        planner.hardware = Hardware(tuple(Device(draw.uniform(5, 20) * GIB) for _ in range(stages)))
        keys = {"pipeline_stages": stages, "activation_checkpointing": draw.choice([False, True, "auto", "cpu"])}
        plan = planner.plan(config.with_keys(keys))

        def slowest(plan):
            return max(sum(passes) for (passes,) in plan.pass_seconds)

        everything = [Plan(plan.costs, split) for split in all_splits(16, stages)]
        fitting = [other for other in everything if other.fits]
        assert plan.fits == bool(fitting)
        if fitting:
            assert slowest(plan) == min(map(slowest, fitting))
        else:
            assert plan.fullness == min(other.fullness for other in everything)
        outcomes.add(plan.fits)
    assert outcomes == {True, False}


def test_improving_a_folded_split_evens_out_the_stages():
    def cost(split):  # The head is worth three layers.
        return sorted([split[0] + split[3] + 3, split[1] + split[2]], reverse=True)

    split = improve((9, 1, 1, 0), cost)
    assert cost(split) == [7, 7]
    assert min(split[1:-1]) >= 1
