"""One run, as its folder shows it: how far it came, how well it did, and how it ended."""

import fcntl
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from statistics import median
from typing import NamedTuple, Self

from lorapipe.comparison.curves import Curves, as_number, read_curves
from lorapipe.comparison.eval_basis import EvalBasis, differing_measures
from lorapipe.comparison.record import Key, Record, read_given_keys, read_record
from lorapipe.core import run_files
from lorapipe.core.atomic import MANIFEST, read_json
from lorapipe.errors import UserError

RECENT_STEPS = 5
"""The logged steps over which the training loss is averaged."""


class State(StrEnum):
    RUNNING = "running"
    FINISHED = "finished"
    STOPPED_EARLY = run_files.STOPPED_EARLY
    DIVERGED = run_files.DIVERGED
    UNFINISHED = "unfinished"


class Score(NamedTuple):
    loss: float
    step: int


@dataclass(frozen=True, eq=False)
class Run:
    folder: Path
    record: Record
    given_keys: list[Key]
    eval_basis: EvalBasis
    curves: Curves
    best_eval: Score | None
    step: int
    state: State
    stale_evals: int
    """How many evals are left out, since they came before a resume that changed what eval measures."""

    @classmethod
    def read(cls, folder: Path, *, has_ended: bool = False) -> Self:
        """Raises a `UserError` if the run's record is damaged."""
        # Asked first, so that a run which ends while it is being read does not seem unfinished.
        is_running = not has_ended and _is_locked(folder)
        record, curves = read_record(folder), read_curves(folder)
        checkpoints = _numbered(folder, run_files.CHECKPOINT_PREFIX)
        step = max(curves.last_step, _export_step(folder / run_files.FINAL) or 0, *checkpoints)
        changed_at = _step_of_eval_change(folder, record)
        stale = [number for number in curves.eval_losses if changed_at is not None and number <= changed_at]
        for number in stale:
            del curves.eval_losses[number]
        return cls(
            folder=folder,
            record=record,
            given_keys=read_given_keys(folder, record),
            eval_basis=EvalBasis(record, _data_fingerprint(checkpoints)),
            curves=curves,
            best_eval=_best_eval(folder, curves),
            step=step,
            state=State.RUNNING if is_running else _ending(folder, record, curves, step),
            stale_evals=len(stale),
        )

    @property
    def last_eval_loss(self) -> float | None:
        """NaN if it was not finite."""
        losses = self.curves.eval_losses
        return losses[max(losses)] if losses else None

    @property
    def train_loss(self) -> float | None:
        """The mean of the last few logged steps, without any that were skipped. NaN if the last one was not finite."""
        recent = [loss for _, loss in sorted(self.curves.train_losses.items())[-RECENT_STEPS:]]
        if not recent:
            return None
        finite = [loss for loss in recent if not math.isnan(loss)]
        return math.nan if math.isnan(recent[-1]) else sum(loss / len(finite) for loss in finite)

    @property
    def tokens_per_second(self) -> float | None:
        """The median, since the first step also compiles and warms up."""
        return median(self.curves.speeds) if self.curves.speeds else None


def _is_locked(folder: Path) -> bool:
    """`filelock` would create the file and open it for writing, so its `flock` is probed by hand."""
    try:
        descriptor = os.open(folder / run_files.LOCK, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        # Shared, so that two comparisons do not take each other for the run. Closing releases it.
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(descriptor)
    return False


def _ending(folder: Path, record: Record, curves: Curves, step: int) -> State:
    if record.ending in (State.DIVERGED, State.STOPPED_EARLY):
        return State(record.ending)
    final = folder / run_files.FINAL
    # A run that was extended keeps its earlier final export until it has a new one.
    if final.is_dir() and _export_step(final) in (step, None):
        return State.FINISHED
    return State.DIVERGED if curves.ends_not_finite else State.UNFINISHED


def _best_eval(folder: Path, curves: Curves) -> Score | None:
    losses, export = curves.eval_losses, folder / run_files.BEST
    # A full disk may have cost the log an eval whose export is there.
    if (step := _export_step(export)) is not None:
        losses = {step: as_number(read_json(export / MANIFEST).get("best_loss"))} | losses
    return min((Score(loss, step) for step, loss in losses.items() if not math.isnan(loss)), default=None)


def _export_step(export: Path) -> int | None:
    match read_json(export / MANIFEST):
        case {"position": {"step": int(step)}}:
            return step
    return None


def _data_fingerprint(checkpoints: dict[int, Path]) -> str | None:
    if not checkpoints:
        return None
    return read_json(checkpoints[max(checkpoints)] / run_files.PROGRESS).get("data_fingerprint")


def _step_of_eval_change(folder: Path, record: Record) -> int | None:
    """The checkpoint from which the run was last resumed with another eval. The metrics up to it stay in the log."""
    later = record
    for _, start in sorted(_numbered(folder / run_files.EARLIER_STARTS).items(), reverse=True):
        with suppress(UserError):
            earlier = read_record(start)
            bases = EvalBasis(earlier), EvalBasis(later)
            # Without fingerprints, data that has only moved cannot be told from other data.
            prints = {earlier.eval_fingerprint, later.eval_fingerprint}
            if differing_measures(bases) or (None not in prints and len(prints) > 1):
                return run_files.folder_number(Path(later.resumed_from or "").name, run_files.CHECKPOINT_PREFIX)
            later = earlier
    return None


def _numbered(parent: Path, prefix: str = "") -> dict[int, Path]:
    folders = parent.glob(f"{prefix}*/")
    return {number: each for each in folders if (number := run_files.folder_number(each.name, prefix)) is not None}
