"""How a model is laid over the ranks, and which replica takes which micro-batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

Schedule = Literal["1f1b", "dualpipev"]


def chunks_per_stage(schedule: Schedule) -> int:
    return 2 if schedule == "dualpipev" else 1


def slots_for(micro_batches: int, stages: int, schedule: Schedule) -> int:
    """A replica's micro-batches in a step, with fillers: DualPipeV needs at least one for each chunk."""
    return max(micro_batches, 2 * stages if schedule == "dualpipev" else 1)


@dataclass(frozen=True)
class Layout:
    """The model is cut into chunks. Under 1F1B each stage holds one. Under DualPipeV each holds two, since the model
    runs down the stages and back up: the first stage has the embedding and the head."""

    stage_layers: tuple[int, ...]
    """Decoder layers in each chunk, in the model's order. The first also has the embedding, and the last the head."""
    recomputed_layers: tuple[int, ...]
    """How many of each chunk's decoder layers, from its first, are recomputed in the backward pass."""
    replicas: int
    schedule: Schedule = "1f1b"

    @property
    def stages(self) -> int:
        return len(self.stage_layers) // chunks_per_stage(self.schedule)

    def chunks_of(self, stage: int) -> tuple[int, ...]:
        return (stage, 2 * self.stages - 1 - stage) if self.schedule == "dualpipev" else (stage,)

    @property
    def head_stage(self) -> int:
        return 0 if self.schedule == "dualpipev" else self.stages - 1

    @property
    def pipeline_layers(self) -> int:
        """The decoder layers, the embedding and the head."""
        return sum(self.stage_layers) + 2

    @property
    def bounds(self) -> list[int]:
        """Where each chunk begins among all pipeline layers, and where the last one ends."""
        *ends, last_end = accumulate(self.stage_layers)
        return [0, *(end + 1 for end in ends), last_end + 2]

    def layers_of(self, stage: int) -> list[int]:
        """Its pipeline layers."""
        return [index for chunk in self.chunks_of(stage) for index in range(*self.bounds[chunk : chunk + 2])]

    def recomputes(self, pipeline_layer: int) -> bool:
        starts = accumulate(self.stage_layers, initial=1)
        return any(
            0 <= pipeline_layer - start < count for start, count in zip(starts, self.recomputed_layers, strict=False)
        )


def assign_micro_batches(sizes: Sequence[float], replicas: int) -> list[list[int]]:
    """For each replica, the indices of its micro-batches in the order that they run.

    `replicas` must divide their number. The assignment changes only how long the ranks wait for each other.
    """
    largest_first = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    rounds = [largest_first[start : start + replicas] for start in range(0, len(sizes), replicas)]
    # Every other round goes the other way, so that no replica always gets the largest.
    rounds = [indices[::-1] if number % 2 else indices for number, indices in enumerate(rounds)]
    # Sizes rise and then fall. A stage waits for its neighbour's micro-batch, which is then about as large as its own,
    # and the pipeline fills and drains on the smallest.
    rising = rounds[::-1]
    return [list(own) for own in zip(*rising[::2], *rising[1::2][::-1], strict=True)]


def assign_parameters(sizes: dict[str, int], replicas: int) -> dict[str, int]:
    """The replica that owns each parameter. The largest go first, each to the replica that has least."""
    loads, owner = [0] * replicas, {}
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        owner[name] = loads.index(min(loads))
        loads[owner[name]] += sizes[name]
    return owner
