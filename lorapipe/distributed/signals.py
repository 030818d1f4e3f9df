"""What Ctrl-C and its relatives ask of a run."""

import math
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

_ECHO_SECONDS = 1.0
"""One Ctrl-C can arrive twice: from the terminal, and again from a launcher that passes it on."""
_QUICK_ECHO_SECONDS = 0.25
"""The same where Ctrl-C is pressed often. Our own launcher is this quick."""


class StopSignals:
    """SIGINT, SIGTERM and SIGHUP ask for a stop. A second SIGINT, or SIGQUIT, asks for one at once.

    Python runs handlers on the main thread, which may be blocked inside NCCL for good. So the handlers do nothing, and
    the signals are read from the interpreter's wake-up socket by whichever thread asks.
    """

    def __init__(self) -> None:
        self._requested = self._urgent = False
        self._first_interrupt: float | None = None
        self._keeps_interrupts = self._has_interrupt = False
        self._last_interrupt = -math.inf
        self._lock = threading.RLock()  # A handler may run while the main thread holds it.

    def __enter__(self) -> Self:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._previous_wakeup = signal.set_wakeup_fd(self._writer.fileno())
        numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT]
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # Under nohup, it stays ignored.
            numbers.append(signal.SIGHUP)
        self._previous = {number: signal.signal(number, lambda *_: None) for number in numbers}
        return self

    def __exit__(self, *_: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
        signal.set_wakeup_fd(self._previous_wakeup)
        self._reader.close()
        self._writer.close()

    @property
    def requested(self) -> bool:
        self._read()
        return self._requested

    @property
    def urgent(self) -> bool:
        self._read()
        return self._urgent

    def request(self) -> None:
        self._requested = True

    def keep_interrupts(self) -> None:
        """From now on Ctrl-C asks for no stop, and waits for `take_interrupt`."""
        self._read()
        self._keeps_interrupts = True

    def take_interrupt(self) -> bool:
        self._read()
        with self._lock:
            has_interrupt, self._has_interrupt = self._has_interrupt, False
        return has_interrupt

    @contextmanager
    def raising_interrupts(self) -> Iterator[None]:
        """Around a wait for input, while interrupts are kept."""

        def interrupt(*_: Any) -> None:
            if self.take_interrupt():
                raise KeyboardInterrupt

        previous = signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)

    def forget_in_child(self) -> None:
        """A forked worker dies of its signals, quietly, instead of passing them off as its parent's."""
        signal.set_wakeup_fd(-1)
        for number in self._previous:
            signal.signal(number, signal.SIG_DFL)

    def _read(self) -> None:
        with self._lock, suppress(OSError):  # Nothing has come, or the socket is closed.
            for number in self._reader.recv(256):
                if number == signal.SIGINT and self._keeps_interrupts:
                    self._has_interrupt |= time.monotonic() - self._last_interrupt > _QUICK_ECHO_SECONDS
                    self._last_interrupt = time.monotonic()
                    continue
                self._requested |= number in self._previous
                self._urgent |= number == signal.SIGQUIT or (number == signal.SIGINT and self._is_second_interrupt())

    def _is_second_interrupt(self) -> bool:
        if self._first_interrupt is None:
            self._first_interrupt = time.monotonic()
        return time.monotonic() - self._first_interrupt > _ECHO_SECONDS
