"""Control messages between the ranks of a run."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import ReferenceType

import torch.distributed as dist

from lorapipe.errors import LorapipeError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process among the others. `Ranks()` is a process on its own.

    Every method is collective. They use a gloo group, because NCCL takes no CPU tensors and times out on long waits.
    """

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    group: ReferenceType[dist.ProcessGroup] | None = None
    """Weak, so that destroying the group ends its threads. One that frees a tensor as Python exits would abort it."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def is_local_main(self) -> bool:
        return self.local_rank == 0

    @property
    def _group(self) -> dist.ProcessGroup | None:
        return self.group() if self.group else None

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def from_local_main(self, value: T) -> T:
        """The value of the first rank on this machine. Launchers may deal the ranks out to the machines in turn."""
        host, usual = socket.gethostname(), self.rank - self.local_rank
        everyone = self.gather((host, value) if self.is_local_main else None)
        mains = {rank: entry for rank, entry in enumerate(everyone) if entry}
        # Containers may give one machine several names, or several machines one.
        _, found = mains[min(mains, key=lambda rank: (mains[rank][0] != host, rank != usual))]
        return found

    def gather_on_main(self, value: T) -> list[T]:
        """The same for large values: the other ranks get an empty list."""
        if self.world_size == 1:
            return [value]
        values: list[Any] | None = [None] * self.world_size if self.is_main else None
        dist.gather_object(value, values, dst=0, group=self._group)
        return values or []

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        box = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(box, src=0, group=self._group)
        return box[0]

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """Wait for all ranks at the end of the block; if any raised a `LorapipeError`, all raise the first one.

        The block itself must not be collective: a rank that fails leaves it early.
        """
        failure = None
        try:
            yield
        except LorapipeError as error:
            failure = error
        for first_failure in filter(None, self.gather(failure)):
            raise first_failure

    def run_on_rank0(self, decision: Callable[[], T]) -> T:
        """Run `decision` on rank 0 alone, and give every rank its result or its error."""
        with self.sync_errors():
            result: Any = decision() if self.is_main else None
        return self.broadcast(result)
