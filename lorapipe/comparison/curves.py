"""A run's losses and speed, from `metrics.jsonl`."""

import json
import logging
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lorapipe.core.run_files import METRICS

logger = logging.getLogger(__name__)

_EVAL_LOSS = re.compile(r"eval/.+/loss", re.DOTALL)


@dataclass
class Curves:
    """The losses are by step, and are NaN where they were not finite."""

    train_losses: dict[int, float] = field(default_factory=dict)
    eval_losses: dict[int, float] = field(default_factory=dict)
    """The mean over the eval sets."""
    speeds: list[float] = field(default_factory=list)
    last_step: int = 0

    def add(self, step: int, tags: dict[str, Any]) -> None:
        self.last_step = max(self.last_step, step)
        # A step that was skipped for not being finite logs no loss.
        if "train/loss" in tags or "train/not_finite" in tags:
            self.train_losses[step] = as_number(tags.get("train/loss"))
        if losses := [as_number(value) for tag, value in tags.items() if _EVAL_LOSS.fullmatch(tag)]:
            self.eval_losses[step] = as_number(sum(losses) / len(losses))
        if not math.isnan(speed := as_number(tags.get("train/tokens_per_second"))):
            self.speeds.append(speed)

    @property
    def ends_not_finite(self) -> bool:
        losses = self.train_losses, self.eval_losses
        last = max((step for each in losses for step in each), default=0)
        return any(math.isnan(each.get(last, 0)) for each in losses)


def read_curves(folder: Path) -> Curves:
    """Empty for a run that has logged nothing yet."""
    curves, path, damaged = Curves(), folder / METRICS, 0
    if not path.is_file():
        return curves
    try:
        with path.open("rb") as file:
            for line in file:
                if entry := _entry(line):
                    curves.add(entry["step"], entry)
                elif line.endswith(b"\n") and line.strip():  # A last line may be torn because it is being written.
                    damaged += 1
    except OSError as error:
        logger.warning("%s cannot be read (%s), so its losses are not shown.", path, error.strerror)
    if damaged:
        logger.warning("%s is damaged, and %d of its lines could not be read.", path, damaged)
    return curves


def as_number(value: Any) -> float:
    """NaN for all but a finite number."""
    return float(value) if isinstance(value, int | float) and abs(value) < math.inf else math.nan


def _entry(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return entry if isinstance(entry, dict) and isinstance(entry.get("step"), int) else None
