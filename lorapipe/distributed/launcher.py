"""Our own launcher: it starts one machine's ranks, passes signals on, and outlives them."""

import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from lorapipe.distributed.placement import LOOPBACK, Placement
from lorapipe.distributed.processes import die_with, kill_descendants
from lorapipe.distributed.signals import StopSignals
from lorapipe.errors import LorapipeError

GRACE_SECONDS = 15.0
"""How long ranks get to report a failure and end by themselves. A stop on request has no limit: saving takes time."""


def start_ranks(argv: Sequence[str], count: int, *, passes_interrupts: bool = False) -> int:
    """Run `lorapipe *argv` as `count` ranks, and return the run's exit status.

    With `passes_interrupts`, it is for rank 0 to say what Ctrl-C means.
    """
    command, env = lorapipe_command(argv)
    return supervise(command, count, env, passes_interrupts=passes_interrupts)


def lorapipe_command(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """A command line and its environment, which import this very package and nothing from the working directory."""
    env, root = dict(os.environ), Path(__file__).parents[2]
    if root.name not in ("site-packages", "dist-packages"):
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root), env.get("PYTHONPATH")]))
    return [sys.executable, "-P", "-m", "lorapipe", *argv], env


def supervise(
    command: Sequence[str], count: int, env: Mapping[str, str] = os.environ, *, passes_interrupts: bool = False
) -> int:
    ranks: list[subprocess.Popen[bytes]] = []
    with StopSignals() as signals, _reserved_port() as port:
        try:
            for rank in range(count):
                place = Placement(rank, count, rank, count, LOOPBACK, port).variables()
                ranks.append(subprocess.Popen(command, env={**env, **place}, preexec_fn=partial(die_with, os.getpid())))
            if passes_interrupts:
                signals.keep_interrupts()
            statuses = _wait(ranks, signals)
        finally:
            for process in ranks:
                if process.poll() is None:
                    kill_descendants(process.pid)
                    process.kill()
                    process.wait()
        return _exit_status(statuses, signals.requested)


@contextmanager
def _reserved_port() -> Iterator[int]:
    """Bound but not listening: the kernel gives the port to no one else, while rank 0 can still listen on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((LOOPBACK, 0))
        yield holder.getsockname()[1]


def _wait(ranks: Sequence[subprocess.Popen[bytes]], signals: StopSignals) -> list[int | None]:
    deadline = math.inf
    passed_on = None
    while None in (statuses := [process.poll() for process in ranks]) and time.monotonic() < deadline:
        if signals.take_interrupt():
            ranks[0].send_signal(signal.SIGINT)
        # Not SIGINT: the terminal sends the ranks their own, and they would count ours as a second Ctrl-C.
        wish = signal.SIGQUIT if signals.urgent else signal.SIGTERM if signals.requested else None
        if wish and wish != passed_on:
            passed_on = wish
            for process in ranks:
                process.send_signal(wish)
        if any(statuses) or signals.urgent:
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        time.sleep(0.05)
    return statuses


def _exit_status(statuses: list[int | None], stop_requested: bool) -> int:
    if all(status == 0 for status in statuses):
        return 0
    if reported := [status for status in statuses if status and status > 0]:
        return 2 if 2 in reported else 1
    # No rank lived to give a reason.
    if stop_requested:
        raise LorapipeError("Stopped without saving.")
    rank, status = next((rank, status) for rank, status in enumerate(statuses) if status)
    raise LorapipeError(f"Rank {rank} was ended by signal {-status} ({signal.strsignal(-status)}).")
