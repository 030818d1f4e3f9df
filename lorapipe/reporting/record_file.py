"""A log file that a full disk cannot tear, as it can one from `open`."""

import contextlib
import os
from pathlib import Path


class RecordFile:
    """Appends records, each straight to the operating system, so that a killed process has lost none.

    A write that fails is undone, and its records are kept and tried again with the next one.
    """

    def __init__(self, path: Path, *, start: int = 0, last: bytes = b"") -> None:
        """The file's last record is `last`, at offset `start`."""
        self._path = path
        self._start = start
        self._on_disk = last
        self._waiting = bytearray()
        self._last = last

    def append(self, record: bytes) -> None:
        self._waiting += self._last
        self.replace_last(record)

    def replace_last(self, record: bytes) -> None:
        self._last = record
        self.flush()

    def flush(self) -> None:
        if not self._waiting and self._last == self._on_disk:
            return
        try:
            self._end_with(self._waiting + self._last)
        except OSError:
            with contextlib.suppress(OSError):
                self._end_with(self._on_disk)
            raise
        self._start += len(self._waiting)
        self._waiting.clear()
        self._on_disk = self._last

    def _end_with(self, data: bytes | bytearray) -> None:
        descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            written = 0
            while written < len(data):
                written += os.pwrite(descriptor, data[written:], self._start + written)
            os.ftruncate(descriptor, self._start + len(data))
        finally:
            os.close(descriptor)
