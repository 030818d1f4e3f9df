"""One rank's part in a run."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import deepspeed
import torch.distributed as dist

from lorapipe.config import Config
from lorapipe.launch.placement import Placement, find_placement
from lorapipe.ranks import Ranks


class Member:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._stop = False

    def stop_requested(self) -> bool:
        return self._stop

    def name_stage(self, stage: int) -> None:
        self._stage = stage

    def progress(self) -> None:
        pass

    @contextmanager
    def watching(self) -> Iterator[None]:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(self, "_stop", True))
        yield


@contextmanager
def join_run(config: Config) -> Iterator[Member]:
    placement = find_placement() or Placement()
    os.environ.update(placement.variables())
    backend = deepspeed.get_accelerator().communication_backend_name()
    store = dist.HashStore() if placement.world_size == 1 else None
    dist.init_process_group(backend, store=store, rank=placement.rank, world_size=placement.world_size)
    deepspeed.ops.__compatible_ops__ = {}
    deepspeed.init_distributed(backend)
    group = dist.new_group(backend="gloo", timeout=timedelta(days=7))
    yield Member(Ranks(placement.rank, placement.world_size, placement.local_rank, group))
    dist.barrier(group)
    dist.destroy_process_group()
