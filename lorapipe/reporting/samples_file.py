"""`samples.jsonl` and `completions.jsonl`: one JSON object for each reply."""

import json
import os
from contextlib import suppress
from pathlib import Path

from lorapipe.core.state import Metrics
from lorapipe.core.text import json_lines


class SamplesFile:
    def __init__(self, folder: Path, kind: str, start_step: int) -> None:
        self._path, self._kind = folder / f"{kind}.jsonl", kind
        self._size = 0
        """Of its whole lines. A write that failed may have left half of another."""
        if self._path.exists():
            # A run that starts over answers at step 0 again.
            with self._path.open("rb") as file, suppress(ValueError, KeyError, TypeError):
                for line in file:
                    if not (start_step and line.endswith(b"\n") and json.loads(line)["step"] <= start_step):
                        break
                    self._size += len(line)
            os.truncate(self._path, self._size)

    def write(self, step: int, metrics: Metrics) -> None:
        if samples := metrics.samples.get(self._kind):
            lines = json_lines({**sample.row, "step": step} for sample in samples)
            with self._path.open("ab") as file:
                file.truncate(self._size)
                file.write(lines)
            self._size += len(lines)

    def close(self, failed: bool) -> None:
        """Each write has closed the file."""
