"""`metrics.jsonl`: one JSON object for each logged step."""

import json
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from lorapipe.core.run_files import METRICS
from lorapipe.core.state import Metrics


class MetricsFile:
    """A step's line is written at once, so that no checkpoint is ever ahead of it, and grows when its eval follows.

    A full disk cannot tear the file: a write that fails is undone, and its lines are tried again with the next one.
    """

    def __init__(self, folder: Path, start_step: int) -> None:
        self._path = folder / METRICS
        self._start, self._on_disk = 0, b""
        """The offset and the bytes of the file's last line."""
        self._entry: dict[str, Any] = {}
        if self._path.exists():
            self._start, self._on_disk, self._entry = _last_entry(self._path, start_step)
            os.truncate(self._path, self._start + len(self._on_disk))
        self._lines = [self._on_disk]
        """What the file should hold from that offset on."""

    def write(self, step: int, metrics: Metrics) -> None:
        if self._entry.get("step") == step:
            self._lines.pop()
        else:
            self._entry = {"step": step}
        # JSON has no NaN.
        self._entry |= {tag: value if math.isfinite(value) else None for tag, value in metrics.scalars.items()}
        self._lines.append(f"{json.dumps(self._entry)}\n".encode())
        self._flush()

    def close(self, failed: bool) -> None:
        self._flush()

    def _flush(self) -> None:
        if self._lines == [self._on_disk]:
            return
        try:
            self._end_with(b"".join(self._lines))
        except OSError:
            with suppress(OSError):
                self._end_with(self._on_disk)
            raise
        *finished, self._on_disk = self._lines
        self._start += sum(map(len, finished))
        self._lines = [self._on_disk]

    def _end_with(self, data: bytes) -> None:
        with self._path.open("r+b" if self._path.exists() else "wb") as file:
            file.seek(self._start)
            file.write(data)
            file.truncate()


def _last_entry(path: Path, step: int) -> tuple[int, bytes, dict[str, Any]]:
    """The offset, line and content of the last whole entry up to `step`."""
    found: tuple[int, bytes, dict[str, Any]] = (0, b"", {})
    offset = 0
    with path.open("rb") as file:
        for line in file:
            try:
                entry = json.loads(line)
                if entry["step"] > step:
                    break
                if line.endswith(b"\n"):
                    found = (offset, line, entry)
            except (ValueError, KeyError, TypeError):
                pass  # A damaged line is no reason to drop the whole ones after it.
            offset += len(line)
    return found
