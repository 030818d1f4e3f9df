"""Sending known values between pairs of ranks, and summing over all, the way that training does."""

import os
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from lorapipe.distributed.context import RankContext
from lorapipe.distributed.groups import temporary_group
from lorapipe.errors import LorapipeError


@dataclass(frozen=True)
class LinkCheck:
    seconds: float
    """For each link."""
    elements: int = 2**22
    """Of float32. The default is about one micro-batch's hidden states."""
    pairs_across_machines: bool = True
    """The sum crosses the network in any case."""


BEFORE_TRAINING = LinkCheck(seconds=120, elements=2**18, pairs_across_machines=False)
"""Quick on any number of machines, and patient with a slow start of NCCL."""


def check_links(context: RankContext, device: torch.device, check: LinkCheck) -> dict[tuple[int, int], float]:
    """Collective. The bytes a second between each two ranks that were tried."""
    ranks, seconds = context.ranks, check.seconds
    if ranks.world_size == 1:
        return {}
    hosts, speeds = ranks.gather(socket.gethostname()), {}
    # Small whole numbers, whose sums are exact in any order. Each rank adds its own number.
    pattern = (torch.arange(check.elements, device=device) % 251 + 1).float()
    with temporary_group() as group:
        for partner in partners(ranks.rank, ranks.world_size):
            with ranks.sync_errors():  # So no pair's time runs while it waits for another pair.
                if partner != ranks.rank and (check.pairs_across_machines or hosts[partner] == hosts[ranks.rank]):
                    first, second = sorted((ranks.rank, partner))
                    link = f"The link between ranks {first} and {second}"
                    with context.time_limit(seconds, f"{link} hangs: nothing came in {seconds:g} s. {_remedy(device)}"):
                        speeds[first, second] = _exchange(ranks.rank, partner, pattern, group, link)

        what = "A sum over all ranks"
        with ranks.sync_errors(), context.time_limit(seconds, f"{what} hangs for {seconds:g} s. {_remedy(device)}"):
            total = pattern + ranks.rank
            dist.all_reduce(total, group=group)
            _require_equal(total, ranks.world_size * pattern + sum(range(ranks.world_size)), what)
    return {pair: speed for share in ranks.gather(speeds) for pair, speed in share.items()}


def partners(rank: int, world_size: int) -> Iterator[int]:
    """One for each round, or the rank itself when it sits the round out. Every two ranks meet once."""
    return ((round_number - rank) % world_size for round_number in range(world_size))


def _exchange(rank: int, partner: int, pattern: Tensor, group: dist.ProcessGroup, link: str) -> float:
    """Bytes a second. The first exchange also opens the connection, so the second is the one that is timed."""
    outgoing, incoming = pattern + rank, torch.zeros_like(pattern)
    for _ in range(2):
        incoming.zero_()[-1].item()
        started = time.perf_counter()
        for sender in sorted((rank, partner)):
            if sender == rank:
                dist.send(outgoing, partner, group)
            else:
                dist.recv(incoming, partner, group)
        incoming[-1].item()  # NCCL returns at once. Reading a value waits for it.
        elapsed = time.perf_counter() - started
    _require_equal(incoming, pattern + partner, link)
    return 2 * outgoing.nbytes / elapsed


def _require_equal(received: Tensor, expected: Tensor, what: str) -> None:
    if not torch.equal(received, expected):
        raise LorapipeError(f"{what} delivers wrong values. {_remedy(received.device)}")


def _remedy(device: torch.device) -> str:
    if os.environ.get("NCCL_P2P_DISABLE") == os.environ.get("NCCL_IB_DISABLE") == "1":
        advice = "Peer-to-peer is off already. Run this again with NCCL_DEBUG=INFO to see what NCCL tries."
    else:
        advice = (
            "Where GPUs lack working peer-to-peer, as RTX 40 GPUs commonly do, set NCCL_P2P_DISABLE=1 and "
            "NCCL_IB_DISABLE=1 for every run."
        )
    interface = "NCCL_SOCKET_IFNAME" if device.type == "cuda" else "GLOO_SOCKET_IFNAME"
    return f"{advice} Between machines, name the right network in {interface}."
