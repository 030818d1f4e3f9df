"""Playing DeepSpeed's own schedules over given times, to see how long a step takes and what each stage holds."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from deepspeed.runtime.pipe import schedule as deepspeed

from lorapipe.core.layout import Schedule, chunks_per_stage


class _Pass(NamedTuple):
    chunk: int
    is_backward: bool
    micro_batch: int


_Exchange = list[_Pass]
"""Messages that a stage posts together and waits for, each named by the pass that made it."""


@dataclass(frozen=True)
class Simulation:
    step_seconds: float
    idle_shares: tuple[float, ...]
    """Of each stage."""


def simulate(
    schedule: Schedule,
    forward_seconds: Sequence[float],
    backward_seconds: Sequence[float],
    micro_batches: int | Sequence[float],
    transfer_seconds: float = 0.0,
) -> Simulation:
    """One replica's step, without its update.

    The times are one micro-batch's on each chunk, in the model's order: a chunk a stage under 1F1B, and two under
    DualPipeV. `micro_batches` is their number, or the factor by which each one's times differ from those given.
    A message travels once both ends have posted it, and both wait for it.
    """
    sizes = [1.0] * micro_batches if isinstance(micro_batches, int) else micro_batches
    stages = len(forward_seconds) // chunks_per_stage(schedule)
    programs = [_program(schedule, stages, stage, len(sizes)) for stage in range(stages)]
    clocks, busy, places = [0.0] * stages, [0.0] * stages, [0] * stages
    posted: dict[_Pass, dict[int, float]] = {}

    def advance(stage: int) -> None:
        for action in programs[stage][places[stage] :]:
            if isinstance(action, _Pass):
                times = backward_seconds if action.is_backward else forward_seconds
                seconds = times[action.chunk] * sizes[action.micro_batch]
                clocks[stage] += seconds
                busy[stage] += seconds
            else:
                for message in action:
                    posted.setdefault(message, {})[stage] = clocks[stage]
                if any(len(posted[message]) < 2 for message in action):
                    return
                clocks[stage] = max(
                    max(posted[message].values()) + transfer_seconds * sizes[message.micro_batch] for message in action
                )
            places[stage] += 1

    while any(place < len(program) for place, program in zip(places, programs, strict=True)):
        for stage in range(stages):
            advance(stage)
    step_seconds = max(clocks)
    return Simulation(step_seconds, tuple(max(0.0, 1 - seconds / step_seconds) for seconds in busy))


class Moment(NamedTuple):
    """A pass on one of a stage's chunks. The tuples have an entry for each of them."""

    place: int
    """Which of the stage's chunks is running."""
    is_backward: bool
    has_gradients: tuple[bool, ...]
    waiting: tuple[int, ...]
    """Other micro-batches that have been through the forward pass and not yet through the backward pass."""


@lru_cache(maxsize=256)
def fullest_moments(schedule: Schedule, stages: int, stage: int, micro_batches: int) -> tuple[Moment, ...]:
    """Those at which the stage's memory may peak."""
    # After so many, a schedule only repeats itself.
    program = _program(schedule, stages, stage, min(micro_batches, 4 * stages))
    passes = [action for action in program if isinstance(action, _Pass)]
    chunks = sorted({action.chunk for action in passes})
    waiting, has_gradients, moments = [0] * len(chunks), [False] * len(chunks), set()
    for chunk, is_backward, _ in passes:
        place = chunks.index(chunk)
        waiting[place] -= is_backward
        moments.add(Moment(place, is_backward, tuple(has_gradients), tuple(waiting)))
        waiting[place] += not is_backward
        has_gradients[place] |= is_backward

    def exceeds(one: Moment, other: Moment) -> bool:
        return one != other and one[:3] == other[:3] and all(map(int.__ge__, one.waiting, other.waiting))

    return tuple(sorted(moment for moment in moments if not any(exceeds(other, moment) for other in moments)))


@lru_cache(maxsize=256)
def _program(schedule: Schedule, stages: int, stage: int, micro_batches: int) -> list[_Pass | _Exchange]:
    program: list[_Pass | _Exchange] = []
    queued: _Exchange = []
    counts: Counter[tuple[type, int]] = Counter()
    schedule_class = deepspeed.DualPipeVSchedule if schedule == "dualpipev" else deepspeed.TrainSchedule
    for instruction in chain.from_iterable(schedule_class(micro_batches, stages, stage).steps()):
        kind = type(instruction)
        chunk = 2 * stages - 1 - stage if getattr(instruction, "phase", 0) else stage
        number = counts[kind, chunk]
        counts[kind, chunk] += 1
        if kind in (deepspeed.ForwardPass, deepspeed.BackwardPass):
            program.append(_Pass(chunk, kind is deepspeed.BackwardPass, number))
        elif kind in _MESSAGES:
            offset, is_backward = _MESSAGES[kind]
            queued.append(_Pass(chunk + offset, is_backward, number))
        if queued and (schedule == "1f1b" or kind is deepspeed.CommitP2P):
            program.append(queued)
            queued = []
    return program


_MESSAGES = {
    deepspeed.SendActivation: (0, False),
    deepspeed.RecvActivation: (-1, False),
    deepspeed.SendGrad: (0, True),
    deepspeed.RecvGrad: (1, True),
}
"""Where the chunk that made the message lies from the one that handles it, and whether it is a gradient."""
