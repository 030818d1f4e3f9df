"""Calls that may block for good, such as a write to a pipe that nobody reads."""

import threading
from collections import deque
from collections.abc import Callable

MAX_BACKLOG = 10_000


class Courier:
    """Makes calls in their order, on a thread of its own. They must not raise.

    The sender waits for each call, so a kill loses nothing that was sent. Once a call has outlasted `patience`
    seconds, the sender no longer waits until the backlog is done, and calls past `MAX_BACKLOG` push out the oldest.
    """

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._backlog: deque[Callable[[], object]] = deque(maxlen=MAX_BACKLOG)
        self._changed = threading.Condition()
        self._is_busy = self._is_late = False

    def send(self, call: Callable[[], object]) -> None:
        with self._changed:
            self._backlog.append(call)
            if not self._is_busy:
                # Not a thread pool, whose threads Python waits for when it exits.
                threading.Thread(target=self._work, name="lorapipe-courier", daemon=True).start()
                self._is_busy = True
            if not self._is_late:
                self._is_late = not self._changed.wait_for(lambda: not self._is_busy, self._patience)

    def drain(self, patience: float) -> bool:
        """Wait as long as no single call takes `patience` seconds, and say whether all are done."""
        with self._changed:
            while self._is_busy and self._changed.wait(patience):
                pass
            return not self._is_busy

    def _work(self) -> None:
        while call := self._take():
            call()

    def _take(self) -> Callable[[], object] | None:
        with self._changed:
            self._changed.notify_all()
            if self._backlog:
                return self._backlog.popleft()
            self._is_busy = self._is_late = False
            return None
