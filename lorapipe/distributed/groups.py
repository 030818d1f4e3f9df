"""Starting and ending torch.distributed, and DeepSpeed's layer over it."""

import os
import socket
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import deepspeed
import psutil
import torch
import torch.distributed as dist

from lorapipe.distributed.placement import LOOPBACK, Placement
from lorapipe.distributed.ranks import Ranks
from lorapipe.errors import LorapipeError

_PATIENCE = timedelta(days=7)
"""The watchdog judges stalls. A backend's own timeout would blame a rank that was only waiting."""


def open_groups(placement: Placement) -> Ranks:
    """Wait for the other ranks. NCCL connects on first use, so this makes no CUDA context."""
    if sys.platform == "linux" and placement.master_addr in (LOOPBACK, "localhost"):
        # Otherwise gloo listens on whatever the host's name resolves to, if it resolves at all.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    backend = deepspeed.get_accelerator().communication_backend_name()
    try:
        dist.init_process_group(
            backend,
            store=dist.HashStore() if placement.world_size == 1 else None,
            rank=placement.rank,
            world_size=placement.world_size,
            timeout=_PATIENCE,
        )
    except dist.DistError as error:
        hint = " Another program has the port; choose another." if "EADDRINUSE" in str(error) else ""
        raise LorapipeError(
            f"The ranks cannot meet at {placement.master_addr}:{placement.master_port} (MASTER_ADDR and MASTER_PORT)."
            f"{hint}\n{str(error).splitlines()[0]}"
        ) from error
    # DeepSpeed would probe for compilers and, on a CPU, spend a minute building an op that pipelines do not use.
    deepspeed.ops.__compatible_ops__ = {}
    deepspeed.init_distributed(backend)
    control = dist.new_group(backend="gloo", timeout=_PATIENCE)
    return Ranks(placement.rank, placement.world_size, placement.local_rank, weakref.ref(control))


@contextmanager
def temporary_group() -> Iterator[dist.ProcessGroup]:
    """Of all ranks. NCCL keeps buffers on the GPU for every pair that has talked, until their group is destroyed."""
    group = dist.new_group(timeout=_PATIENCE)
    yield group
    # Not after an error: that ends the run, and destroying a group with a broken link may hang.
    dist.destroy_process_group(group)


def lift_timeouts() -> None:
    """DeepSpeed makes its groups with torch's default timeout, which is ten minutes under NCCL."""
    for group in dist.distributed_c10d._world.pg_map:
        group.set_timeout(_PATIENCE)


def share_cores(ranks: Ranks) -> None:
    """Collective. Without this, each of a machine's ranks would start a thread for every core."""
    cores = os.sched_getaffinity(0) if sys.platform == "linux" else set(range(os.cpu_count() or 1))
    host = socket.gethostname()
    sharers = sum(host == other_host and bool(cores & others) for other_host, others in ranks.gather((host, cores)))
    if "OMP_NUM_THREADS" not in os.environ and sharers > 1:
        torch.set_num_threads(max(1, min(len(cores), psutil.cpu_count(logical=False) or len(cores)) // sharers))


def close_groups() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
