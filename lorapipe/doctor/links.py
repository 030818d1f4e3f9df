"""Sending known values between every two ranks, and summing over all, the way that training does."""

import logging
import os
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from lorapipe.distributed.context import RankContext
from lorapipe.errors import LorapipeError

logger = logging.getLogger(__name__)

ELEMENTS = 2**22
"""Of float32: about one micro-batch's hidden states."""


def check_links(context: RankContext, device: torch.device, seconds: float) -> None:
    ranks = context.ranks
    if ranks.world_size == 1:
        logger.info("Links: none, with one rank.")
        return
    speeds = {}
    for partner in partners(ranks.rank, ranks.world_size):
        with ranks.sync_errors():  # So no pair's time runs while it waits for another pair.
            if partner != ranks.rank:
                first, second = sorted((ranks.rank, partner))
                link = f"The link between ranks {first} and {second}"
                with context.time_limit(seconds, f"{link} hangs: nothing came in {seconds:g} s. {_remedy(device)}"):
                    speeds[first, second] = _exchange(ranks.rank, partner, device, link)

    what = "A sum over all ranks"
    with ranks.sync_errors(), context.time_limit(seconds, f"{what} hangs for {seconds:g} s. {_remedy(device)}"):
        total = _message(ranks.rank, device)
        dist.all_reduce(total)
        _require_equal(total, ranks.world_size * _message(0, device) + sum(range(ranks.world_size)), what)

    speeds = {pair: speed for share in ranks.gather(speeds) for pair, speed in share.items()}
    slowest = min(speeds, key=speeds.__getitem__)
    gigabytes = speeds[slowest] / 1e9
    logger.info("Links: all work. The slowest, between ranks %d and %d, moves %.2f GB/s.", *slowest, gigabytes)


def partners(rank: int, world_size: int) -> Iterator[int]:
    """One for each round, or the rank itself when it sits the round out. Every two ranks meet once."""
    return ((round_number - rank) % world_size for round_number in range(world_size))


def _exchange(rank: int, partner: int, device: torch.device, link: str) -> float:
    """Bytes a second. The first exchange also opens the connection, so the second is the one that is timed."""
    outgoing, incoming = _message(rank, device), torch.zeros(ELEMENTS, device=device)
    for _ in range(2):
        incoming.zero_()[-1].item()
        started = time.perf_counter()
        for sender in sorted((rank, partner)):
            if sender == rank:
                dist.send(outgoing, partner)
            else:
                dist.recv(incoming, partner)
        incoming[-1].item()  # NCCL returns at once. Reading a value waits for it.
        elapsed = time.perf_counter() - started
    _require_equal(incoming, _message(partner, device), link)
    return 2 * outgoing.nbytes / elapsed


def _message(rank: int, device: torch.device) -> Tensor:
    """Small whole numbers, whose sums are exact in any order."""
    return (torch.arange(ELEMENTS, device=device) % 251 + rank + 1).float()


def _require_equal(received: Tensor, expected: Tensor, what: str) -> None:
    if not torch.equal(received, expected):
        raise LorapipeError(f"{what} delivers wrong values. {_remedy(received.device)}")


def _remedy(device: torch.device) -> str:
    if os.environ.get("NCCL_P2P_DISABLE") == os.environ.get("NCCL_IB_DISABLE") == "1":
        advice = "Peer-to-peer is off already. Run this again with NCCL_DEBUG=INFO to see what NCCL tries."
    else:
        advice = (
            "Where GPUs lack working peer-to-peer, as RTX 40 GPUs commonly do, set NCCL_P2P_DISABLE=1 and "
            "NCCL_IB_DISABLE=1, here and for training."
        )
    interface = "NCCL_SOCKET_IFNAME" if device.type == "cuda" else "GLOO_SOCKET_IFNAME"
    return f"{advice} Between machines, name the right network in {interface}."
