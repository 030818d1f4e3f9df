"""A layout with all that is predicted of it, and the best such for a given number of stages."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, cycle, islice, pairwise
from typing import TypeVar

from lorapipe.core.layout import Layout, assign_micro_batches
from lorapipe.planner.partition import balance, check_stage_layers, improve
from lorapipe.planner.simulation import Simulation, simulate
from lorapipe.planner.stage_costs import Chunk, StageCosts, StageLoad

T = TypeVar("T")


@dataclass(frozen=True)
class Plan:
    costs: StageCosts
    split: tuple[int, ...]
    """Decoder layers in each chunk."""

    @cached_property
    def stage_chunks(self) -> list[tuple[Chunk, ...]]:
        bounds = pairwise(accumulate(self.split, initial=0))
        chunks = [self.costs.chunk(index, *bound) for index, bound in enumerate(bounds)]
        shape = Layout(self.split, self.split, self.costs.replicas, self.costs.schedule)
        return [tuple(chunks[index] for index in shape.chunks_of(stage)) for stage in range(shape.stages)]

    @cached_property
    def loads(self) -> list[StageLoad]:
        return [self.costs.load(stage, chunks) for stage, chunks in enumerate(self.stage_chunks)]

    @property
    def layout(self) -> Layout:
        recomputed = _in_model_order([load.recomputed for load in self.loads])
        return Layout(self.split, tuple(recomputed), self.costs.replicas, self.costs.schedule)

    @property
    def fullness(self) -> float:
        """Of the fullest GPU."""
        return max(load.fullness for load in self.loads)

    @property
    def fits(self) -> bool:
        return self.fullness <= 1

    @property
    def host_bytes(self) -> float:
        return self.costs.replicas * sum(load.host for load in self.loads)

    @cached_property
    def pass_seconds(self) -> list[tuple[tuple[float, float], ...]]:
        """For each stage and each of its chunks, the typical micro-batch's forward and backward time."""
        stages = zip(self.stage_chunks, self.loads, strict=True)
        return [tuple(map(self.costs.seconds, chunks, load.recomputed)) for chunks, load in stages]

    @cached_property
    def simulation(self) -> Simulation:
        costs = self.costs
        forward, backward = zip(*_in_model_order(self.pass_seconds), strict=True)
        sizes = list(islice(cycle(costs.workload.sample_sizes), costs.micro_batches))
        sizes += [0.0] * (costs.slots // len(costs.variants) - len(sizes))
        (order,) = assign_micro_batches(sizes, replicas=1)
        transfer = costs.dry.batch_bytes(costs.workload.typical).hidden / costs.dry.speeds.link
        in_turns = [sizes[index] for index in order for _ in costs.variants]
        return simulate(costs.schedule, forward, backward, in_turns, transfer)

    @property
    def step_seconds(self) -> float:
        return self.simulation.step_seconds + max(map(self.costs.update_seconds, self.stage_chunks))

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.costs.workload.micro_batches // self.costs.config.micro_batches_per_step(self.costs.replicas))

    @property
    def epoch_seconds(self) -> float:
        return self.step_seconds * self.steps_per_epoch


def best_plan(costs: StageCosts, *, roomiest: bool = False) -> Plan | None:
    """The split whose slowest stage is fastest, of those that fit; or else the one that comes nearest to fitting.

    `roomiest` asks for the latter in any case. None when the model has too few layers for so many stages.
    """
    layer_count = costs.dry.layer_count
    check_stage_layers(costs.config, layer_count)
    if given := costs.config.stage_layers:
        return Plan(costs, given)
    if costs.chunk_count == 1:
        return Plan(costs, (layer_count,))
    if costs.schedule == "dualpipev":
        split = _folded_split(costs)
    else:
        split = (None if roomiest else _fastest_split(costs)) or _roomiest_split(costs)
    return Plan(costs, split) if split else None


def _fastest_split(costs: StageCosts) -> tuple[int, ...] | None:
    def seconds(stage: int, start: int, stop: int) -> float:
        chunk = costs.chunk(stage, start, stop)
        load = costs.load(stage, (chunk,))
        return sum(costs.seconds(chunk, *load.recomputed)) if load.fullness <= 1 else math.inf

    return balance(costs.dry.layer_count, costs.stages, seconds)


def _roomiest_split(costs: StageCosts) -> tuple[int, ...] | None:
    def fullness(stage: int, start: int, stop: int) -> float:
        return costs.load(stage, (costs.chunk(stage, start, stop),)).fullness

    return balance(costs.dry.layer_count, costs.stages, fullness)


def _folded_split(costs: StageCosts) -> tuple[int, ...] | None:
    def chunk_seconds(index: int, start: int, stop: int) -> float:
        return sum(costs.seconds(costs.chunk(index, start, stop), 0))

    def cost(split: tuple[int, ...]) -> tuple[list[float], ...]:
        plan = Plan(costs, split)
        overflows = [max(1.0, load.fullness) for load in plan.loads]
        chunks = [[sum(passes) for passes in stage] for stage in plan.pass_seconds]
        by_stage, by_chunk = [sum(stage) for stage in chunks], [seconds for stage in chunks for seconds in stage]
        # Rounded, so that the order of a sum cannot pass for a gain.
        return tuple(sorted((round(x, 9) for x in xs), reverse=True) for xs in (overflows, by_stage, by_chunk))

    even = balance(costs.dry.layer_count, costs.chunk_count, chunk_seconds)
    return even and improve(even, cost)


def _in_model_order(by_stage: list[tuple[T, ...]]) -> list[T]:
    return [own[0] for own in by_stage] + [own[1] for own in reversed(by_stage) if len(own) > 1]
