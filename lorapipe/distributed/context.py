"""One rank's part in a run, from meeting the others to leaving with them."""

import faulthandler
import logging
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from lorapipe.distributed.diagnosis import failure
from lorapipe.distributed.outcome import record_error
from lorapipe.distributed.peers import Peers
from lorapipe.distributed.placement import Placement, find_placement
from lorapipe.distributed.processes import die_with
from lorapipe.distributed.signals import StopSignals
from lorapipe.distributed.watchdog import SETUP_PATIENCE_SECONDS, STACK_SIGNAL, Watchdog
from lorapipe.errors import LorapipeError, UserError

if TYPE_CHECKING:
    from lorapipe.distributed.ranks import Ranks

logger = logging.getLogger(__name__)

CLEAN_UP_SECONDS = 10.0
_STDERR = 2


class RankContext:
    """What the trainer knows of the processes around it."""

    def __init__(self, ranks: "Ranks", signals: StopSignals, watchdog: Watchdog) -> None:
        self.ranks = ranks
        self.signals = signals
        self._watchdog = watchdog

    def stop_requested(self) -> bool:
        """Whether this rank has been asked to save and stop. The others may not have been."""
        return self.signals.requested

    def name_stage(self, stage: int) -> None:
        self._watchdog.name_stage(stage)

    def progress(self) -> None:
        self._watchdog.progressed = True

    @contextmanager
    def time_limit(self, seconds: float, message: str) -> Iterator[None]:
        """End the run with this message if the block takes longer, even if it is blocked inside NCCL."""
        timer = threading.Timer(seconds, self._watchdog.report, [LorapipeError(message)])
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the training loop: some rank must call `progress` every `timeout_seconds`.

        From here to the run's end there is work to lose, so a signal only sets `stop_requested`.
        """
        from lorapipe.distributed.groups import lift_timeouts

        lift_timeouts()
        self.progress()
        self._watchdog.training_began = self._watchdog.watching = True
        try:
            yield
        except BaseException as error:
            # `join_run` reports it once the caller has cleaned up, unless cleaning up blocks.
            if self.ranks.world_size > 1:
                threading.Timer(CLEAN_UP_SECONDS, self._watchdog.report, [error]).start()
            raise
        finally:
            self._watchdog.watching = False


@contextmanager
def join_run(timeout_seconds: float, *, trains: bool = True) -> Iterator[RankContext]:
    """Meet the other ranks. If there are any, an error in the block ends all their processes, and this one."""
    placement = find_placement() or Placement()
    if not placement.master_addr:
        raise UserError(
            "The launcher has not said where the ranks meet. Set MASTER_ADDR on every rank to the address of "
            "rank 0's machine, as in `mpirun -x MASTER_ADDR=node1`."
        )
    with ExitStack() as stack:
        stack.enter_context(_exported(placement.variables() | placement.outer_launcher_variables()))
        stack.enter_context(_stacks_on_request())
        signals = stack.enter_context(StopSignals())
        watchdog = Watchdog(placement, timeout_seconds, signals, trains=trains)
        watchdog.start()
        stack.callback(watchdog.dismiss)

        # This import takes seconds, so it comes once signals are being handled.
        from lorapipe.distributed.groups import close_groups, open_groups, share_cores

        stack.callback(close_groups)
        with _awaiting_others(placement, max(timeout_seconds, SETUP_PATIENCE_SECONDS), watchdog):
            ranks = open_groups(placement)
            watchdog.peers = peers = Peers.connect(ranks, placement.master_addr)
        stack.callback(peers.close)
        stack.enter_context(_detaching_forks(peers, signals))
        try:
            share_cores(ranks)
            yield RankContext(ranks, signals, watchdog)
            ranks.gather("done")
        except BaseException as error:
            if placement.world_size == 1:
                record_error(failure("The run", error).message)
                raise
            watchdog.fail(error)
        # No rank may close its sockets while another would still take that for its death.
        watchdog.dismiss()
        ranks.gather("dismissed")


@contextmanager
def _exported(variables: Mapping[str, str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous)


@contextmanager
def _stacks_on_request() -> Iterator[None]:
    if not faulthandler.is_enabled():  # A crash in native code then shows where it was.
        faulthandler.enable(_STDERR, all_threads=False)
    faulthandler.register(STACK_SIGNAL, _STDERR)
    try:
        yield
    finally:
        faulthandler.unregister(STACK_SIGNAL)


@contextmanager
def _awaiting_others(placement: Placement, seconds: float, watchdog: Watchdog) -> Iterator[None]:
    ranks = f"all {placement.world_size} ranks to meet at {placement.master_addr}:{placement.master_port}"
    hint = "If a machine has not started its ranks, or they ended with an error, its own output says why."
    timers = [
        threading.Timer(SETUP_PATIENCE_SECONDS / 2, logger.warning, [f"Still waiting for {ranks}. {hint}"]),
        threading.Timer(seconds, watchdog.report, [LorapipeError(f"Waited {seconds:g} s for {ranks}. {hint}")]),
    ]
    for timer in timers:
        timer.start()
    try:
        yield
    finally:
        for timer in timers:
            timer.cancel()


@contextmanager
def _detaching_forks(peers: Peers, signals: StopSignals) -> Iterator[None]:
    """A forked tokenizer worker must not outlive its rank, nor hide the rank's death by holding its sockets open."""
    rank_pid = os.getpid()
    active = True

    def detach() -> None:
        nonlocal active
        if active:
            active = False
            peers.close()
            signals.forget_in_child()
            die_with(rank_pid)

    os.register_at_fork(after_in_child=detach)
    try:
        yield
    finally:
        active = False
