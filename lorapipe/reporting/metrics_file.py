"""`metrics.jsonl`: one JSON object for each logged step."""

import json
import math
import os
from pathlib import Path
from typing import Any

from lorapipe.core.state import Metrics
from lorapipe.reporting.record_file import RecordFile


class MetricsFile:
    """A step's line is written at once, so that no checkpoint is ever ahead of it, and grows when its eval follows."""

    def __init__(self, folder: Path, start_step: int) -> None:
        path = folder / "metrics.jsonl"
        self._entry: dict[str, Any] = {}
        start, last = 0, b""
        if path.exists():
            start, last, self._entry = _last_entry(path, start_step)
            os.truncate(path, start + len(last))
        self._file = RecordFile(path, start=start, last=last)

    def write(self, step: int, metrics: Metrics) -> None:
        # JSON has no NaN.
        scalars = {tag: value if math.isfinite(value) else None for tag, value in metrics.scalars.items()}
        is_new = self._entry.get("step") != step
        self._entry = ({"step": step} if is_new else self._entry) | scalars
        line = f"{json.dumps(self._entry)}\n".encode()
        if is_new:
            self._file.append(line)
        else:
            self._file.replace_last(line)

    def close(self, failed: bool) -> None:
        self._file.flush()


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
