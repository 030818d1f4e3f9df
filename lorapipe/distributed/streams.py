"""Standard output and error that never fail and never hold a run up, whatever is at their other end."""

import errno
import io
import os
import select
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lorapipe.core.courier import Courier

PATIENCE_SECONDS = 2.0

# A dead pipe, a closed terminal, a dropped connection. A full disk is not among them, since it may get room again.
_GONE = (errno.EPIPE, errno.EIO, errno.EBADF, errno.ECONNRESET)


@contextmanager
def unfailing_output() -> Iterator[None]:
    """What cannot be written is dropped. Streams that the calling program has put in place are left alone."""
    for descriptor in (0, 1, 2):
        try:
            os.fstat(descriptor)
        except OSError:  # The next file to be opened would get this number, and with it the libraries' output.
            _point_at_null(descriptor)
    with ExitStack() as stack:
        for descriptor, name in ((1, "stdout"), (2, "stderr")):
            original = getattr(sys, name)
            if original is getattr(sys, f"__{name}__"):
                output = _Output(descriptor)
                stack.callback(output.courier.drain, PATIENCE_SECONDS)
                stack.callback(setattr, sys, name, original)
                encoding = original.encoding if original else "utf-8"
                setattr(sys, name, io.TextIOWrapper(output, encoding, "backslashreplace", write_through=True))
        yield


class _Output(io.RawIOBase):
    def __init__(self, descriptor: int) -> None:
        self.name = self._descriptor = descriptor
        self.courier = Courier(PATIENCE_SECONDS)
        self._pid = os.getpid()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        if os.getpid() != self._pid:  # A fork has the courier's state, but not its thread.
            self.courier, self._pid = Courier(PATIENCE_SECONDS), os.getpid()
        self.courier.send(partial(self._deliver, bytes(data)))
        return len(data)

    def _deliver(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])
            except OSError as error:
                if error.errno in _GONE:  # Native code and child processes write there too.
                    _point_at_null(self._descriptor)
                return


def _point_at_null(descriptor: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    if null != descriptor:
        os.dup2(null, descriptor)
        os.close(null)
    os.set_inheritable(descriptor, True)
