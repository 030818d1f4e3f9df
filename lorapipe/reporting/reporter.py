"""The one object that the trainer hands its figures to."""

import json
from pathlib import Path
from typing import Self

from lorapipe.batch import Step
from lorapipe.config import Config
from lorapipe.state import Metrics


class Reporter:
    def __init__(self, config: Config, folder: Path, *, is_main: bool, start_step: int, total_steps: int) -> None:
        self._config = config
        self._path = folder / "metrics.jsonl"
        self._is_main = is_main
        self._entries: dict[int, dict[str, float]] = {}
        if is_main and start_step and self._path.exists():
            entries = map(json.loads, self._path.read_text().splitlines())
            self._entries = {entry["step"]: entry for entry in entries if entry["step"] <= start_step}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def logs(self, step: Step) -> bool:
        return step.is_last or step.number % self._config.logging_steps == 0

    def train_step(self, step: Step, metrics: Metrics) -> None:
        if self.logs(step):
            self._write(step.number, {f"train/{name}": value for name, value in metrics.scalars.items()})

    def evaluation(self, step_number: int, results: dict[str, Metrics], seconds: float) -> None:
        tags = {f"eval/{name}/{key}": value for name in results for key, value in results[name].scalars.items()}
        self._write(step_number, tags | {"eval/eval_time_sec": seconds})

    def _write(self, step: int, scalars: dict[str, float]) -> None:
        if self._is_main:
            self._entries.setdefault(step, {"step": step}).update(scalars)
            self._path.write_text("".join(json.dumps(entry) + "\n" for entry in self._entries.values()))
