"""A thread on every rank that ends the whole run, with one message, when any part of it fails or stalls.

It needs nothing from the main thread, which may be blocked inside NCCL or gloo. To end a run, a rank tells all others
why, and each answers with what it knows. The lowest rank that answered prints the first cause and says so. Only then
does any rank exit, because a launcher kills the rest as soon as one has.
"""

import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import NoReturn

import psutil

from lorapipe.distributed import diagnosis
from lorapipe.distributed.diagnosis import Cause, Kind, Pulse
from lorapipe.distributed.logging_setup import hand_back_terminal, print_error
from lorapipe.distributed.peers import Message, Peers
from lorapipe.distributed.placement import Placement
from lorapipe.distributed.processes import find_launchers, is_alive, kill_descendants
from lorapipe.distributed.signals import StopSignals

STACK_SIGNAL = signal.SIGUSR2
"""Makes a rank print its stacks, even where its Python threads cannot run."""

SETUP_PATIENCE_SECONDS = 60.0
"""Outside the training loop the limit is at least this, since an import alone can freeze a process for a while."""

_TICK_SECONDS = 0.1
_PULSES_PER_TIMEOUT = 20
_ANSWER_SECONDS = 3.0
_UNWIND_SECONDS = 1.0
_LAST_RESORT_SECONDS = 20.0


class Watchdog:
    def __init__(self, placement: Placement, timeout_seconds: float, signals: StopSignals, *, trains: bool) -> None:
        self.peers = Peers()
        # The main thread writes these three.
        self.progressed = False
        self.watching = False
        self.training_began = False

        self._placement, self._timeout, self._signals = placement, timeout_seconds, signals
        self._trains = trains
        self._launchers = find_launchers()
        self._stage: int | None = None
        self._pulse = Pulse()
        self._pulses: dict[int, Pulse] = {}
        # Times are on a clock of our own, which stands still while the whole job is suspended.
        self._now = self._last_progress = self._next_pulse = 0.0
        self._last_heard: dict[int, float] = {}

        self._causes: list[Cause] = []
        self._answered: set[int] = set()
        self._reported: Cause | None = None
        self._main_unwound = threading.Event()
        self._dismissed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="lorapipe-watchdog", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def dismiss(self) -> None:
        self._dismissed.set()
        self._thread.join()

    def name_stage(self, stage: int) -> None:
        self._stage = stage
        self.peers.send({"pulse": asdict(Pulse(stage))})

    def report(self, error: BaseException) -> None:
        """Begin to end the run. Any thread may call this."""
        self._causes.append(diagnosis.failure(self._name(self._placement.rank), error))

    def fail(self, error: BaseException) -> NoReturn:
        """End the run from the main thread. The sockets stay open meanwhile, so no other rank trips over them."""
        self.report(error)
        self._main_unwound.set()
        self._thread.join()
        raise error

    def _run(self) -> None:
        try:
            while not self._causes:
                if self._dismissed.is_set():
                    return
                began = time.monotonic()
                self._listen()
                self._check_signals()
                self._send_pulse()
                self._check_stall()
                self._now += min(time.monotonic() - began, 1.0)
            self._end_run()
        except Exception:  # Without its watchdog, a run could hang or ignore its signals.
            traceback.print_exc()
            self._exit(1)

    def _listen(self) -> None:
        for rank, message in self.peers.receive(_TICK_SECONDS):
            self._last_heard[rank] = self._now
            if message is not None:
                self._hear(rank, message)
            elif rank not in self._answered:
                self._causes.append(diagnosis.death(self._name(rank)))

    def _hear(self, rank: int, message: Message) -> None:
        if "pulse" in message:
            self._pulses[rank] = Pulse(**message["pulse"])
            return
        self._answered.add(rank)
        self._causes.append(Cause(**message["cause"]))
        if message["reported"]:
            self._reported = self._causes[-1]

    def _check_signals(self) -> None:
        if not all(map(is_alive, self._launchers)):
            self._signals.request()
        if self._signals.requested and not self.training_began:
            message = "Stopped before training began; there was nothing to save."
        elif self._signals.urgent:
            message = "Stopped at once, without saving. Earlier checkpoints are whole."
        else:
            return
        self._causes.append(Cause(Kind.SIGNAL, message if self._trains else "Stopped."))

    @property
    def _limit(self) -> float:
        return self._timeout if self.watching else max(self._timeout, SETUP_PATIENCE_SECONDS)

    def _send_pulse(self) -> None:
        # Tokenizing or loading may take hours. Outside the loop, a rank is idle only while it waits for another.
        if self.progressed or not (self.watching or diagnosis.is_communicating()):
            self.progressed, self._last_progress = False, self._now
        stalled = bool(self.peers.identities) and self._now - self._last_progress >= self._limit
        if stalled == self._pulse.stalled and self._now < self._next_pulse:
            return
        if stalled:
            waiting = diagnosis.is_communicating() or diagnosis.gpu_has_work_queued(self._placement.local_rank)
            self._pulse = Pulse(self._stage, True, waiting, diagnosis.main_stack())
        else:
            self._pulse = Pulse(self._stage)
        self._next_pulse = self._now + self._timeout / _PULSES_PER_TIMEOUT
        self.peers.send({"pulse": asdict(self._pulse)})

    def _check_stall(self) -> None:
        for rank in sorted(self.peers.connected):
            if self._now - self._last_heard.setdefault(rank, self._now) > self._limit:
                self._causes.append(diagnosis.silence(self._name(rank), self._limit))
        pulses = self._pulses | {self._placement.rank: self._pulse}
        if len(pulses) == self._placement.world_size and all(pulse.stalled for pulse in pulses.values()):
            by_name = {self._name(rank): pulses[rank] for rank in sorted(pulses)}
            self._causes.append(diagnosis.stall(by_name, self._limit))

    def _end_run(self) -> NoReturn:
        # Printing itself can block, on a pipe that nobody reads.
        threading.Timer(_LAST_RESORT_SECONDS, os._exit, [1]).start()
        rank = self._placement.rank
        self.peers.send({"cause": asdict(min(self._causes)), "reported": False})
        self._listen_until(lambda: self.peers.connected <= self._answered)
        self._main_unwound.wait(_UNWIND_SECONDS)  # It may have the same error, and files to close.

        if self.peers.identities:
            self._listen()
            self._listen_until(
                lambda: self._reported is not None or all(rank < other for other in self._able_to_speak()),
                seconds=2 * _ANSWER_SECONDS,
            )
        elif self._placement.local_rank > 0:  # The ranks have not met, so each machine's first one speaks.
            self._reported = min(self._causes)

        if (cause := self._reported) is None:
            cause = min(self._causes)
            print_error(cause.message)
            self.peers.send({"cause": asdict(cause), "reported": True})
        self._end_unresponsive_neighbours(shows_stacks=cause.kind != Kind.SIGNAL)
        self._exit(cause.exit_status)

    def _able_to_speak(self) -> set[int]:
        return self._answered & self.peers.connected

    def _end_unresponsive_neighbours(self, *, shows_stacks: bool) -> None:
        """A stopped or frozen rank cannot end itself, so the lowest one on its machine that can does it."""
        neighbours = {rank: process for rank, process in self.peers.neighbours.items() if rank in self.peers.connected}
        if any(rank < self._placement.rank and rank in self._answered for rank in neighbours):
            return
        unresponsive = {rank: process for rank, process in neighbours.items() if rank not in self._answered}
        for process in unresponsive.values():
            with suppress(psutil.Error):
                if shows_stacks:
                    process.send_signal(STACK_SIGNAL)
                process.resume()  # It then hears the news, and exits with the run's status.
        self._listen_until(lambda: self.peers.connected.isdisjoint(unresponsive))
        for rank in self.peers.connected.intersection(unresponsive):
            kill_descendants(unresponsive[rank].pid)
            with suppress(psutil.Error):
                unresponsive[rank].kill()

    def _listen_until(self, done: Callable[[], bool], seconds: float = _ANSWER_SECONDS) -> None:
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline:
            self._listen()

    def _name(self, rank: int) -> str:
        stage = self._stage if rank == self._placement.rank else self._pulses.get(rank, Pulse()).stage
        identities = self.peers.identities
        where = f" on {identities[rank].host}" if len({identity.host for identity in identities}) > 1 else ""
        return f"Rank {rank}{where}" if stage is None else f"Stage {stage} (rank {rank}{where})"

    def _exit(self, status: int) -> NoReturn:
        """Not `sys.exit`: shutting the interpreter down would wait for NCCL."""
        kill_descendants(os.getpid())
        hand_back_terminal()
        os._exit(status)
