"""The runs in order, best first, with what a reader must know to trust that order."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from lorapipe.comparison.eval_basis import differing_measures
from lorapipe.comparison.record import Key
from lorapipe.comparison.run import RECENT_STEPS, Run, State
from lorapipe.comparison.search import find_runs
from lorapipe.comparison.settings import differing_keys, setting
from lorapipe.comparison.table import RunTable
from lorapipe.config.findings import listed
from lorapipe.errors import UserError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison:
    runs: list[Run]
    """Best first."""
    keys: list[Key]
    """Those that a user set, and on which the runs differ."""

    @classmethod
    def of(cls, folders: Sequence[Path], *, have_ended: bool = False) -> Self:
        """Of the runs in or under these folders. A damaged one is left out with a warning, unless all are.

        A sweep passes `have_ended`, since it still holds its runs' locks and they would seem to be running.
        """
        runs, damage = [], []
        for folder in find_runs(folders):
            try:
                runs.append(Run.read(folder, has_ended=have_ended))
            except UserError as error:
                damage.append(str(error))
            except OSError as error:
                damage.append(f"{folder} cannot be read: {error.strerror}.")
        if not runs:
            raise UserError("\n".join(damage) or "There is no run to compare.")
        for message in damage:
            logger.warning("%s This run is left out.", message)
        # The keys are taken in the order of the folders, so that the columns stay put as the ranking changes.
        return cls(sorted(runs, key=_standing), differing_keys(runs))

    @property
    def cautions(self) -> list[str]:
        """Why the losses may not say which run is best."""
        cautions = []
        if len(groups := self._eval_data_groups()) > 1:
            is_certain = all(run.record.eval_fingerprint for group in groups for run in group)
            verb = "were" if is_certain else "were, by their settings and checkpoints,"
            cautions.append(
                f"The runs {verb} scored on different eval data, so their eval losses compare only within a group: "
                f"{'; '.join(map(self._numbers, groups))}."
            )
        if keys := differing_measures([run.eval_basis for run in self.runs if run.best_eval]):
            cautions.append(f"The eval losses measure different things, since the runs differ in {listed(keys)}.")
        if keys := self._differing_training_measures():
            cautions.append(f"The training losses measure different things, since the runs differ in {listed(keys)}.")
        if resumed := [run for run in self.runs if run.stale_evals]:
            cautions.append(f"A resume changed the eval of {self._numbers(resumed)}, so only the later evals count.")
        return cautions

    def to_json(self) -> list[dict[str, Any]]:
        """Best first. A number that is missing or not finite is None."""
        groups = {run: number for number, group in enumerate(self._eval_data_groups(), start=1) for run in group}
        return [
            {
                "folder": str(run.folder),
                "settings": {".".join(key): setting(run, key) for key in self.keys},
                "state": run.state.value,
                "step": run.step,
                "best_eval_loss": run.best_eval and run.best_eval.loss,
                "best_eval_step": run.best_eval and run.best_eval.step,
                "last_eval_loss": _finite(run.last_eval_loss),
                "train_loss": _finite(run.train_loss),
                "tokens_per_second": _finite(run.tokens_per_second),
                "eval_data_group": groups.get(run),
            }
            for run in self.runs
        ]

    def __rich__(self) -> RunTable:
        return RunTable(self.runs, self.keys, [*self._describe_order(), *self.cautions])

    @property
    def _ranked_by_training(self) -> list[Run]:
        return [run for run in self.runs if not run.best_eval and run.state != State.DIVERGED]

    def _describe_order(self) -> list[str]:
        if len(self.runs) == 1 or not (unscored := self._ranked_by_training):
            return []
        by_training = f"by training loss, the mean of the last {RECENT_STEPS} logged steps"
        if not any(run.best_eval for run in self.runs):
            return [f"No run has an eval loss, so the order is {by_training}."]
        return [f"Runs without an eval loss ({self._numbers(unscored)}) follow those with one, {by_training}."]

    def _differing_training_measures(self) -> list[str]:
        runs = [run for run in self._ranked_by_training if run.train_loss is not None]
        keys = [key for key in differing_measures([run.eval_basis for run in runs]) if key != "eval_max_rows"]
        reductions = [run.record.value("loss_reduction") for run in runs]
        return keys + ["loss_reduction"] * any(reduction != reductions[0] for reduction in reductions)

    def _eval_data_groups(self) -> list[list[Run]]:
        groups: list[list[Run]] = []
        for run in filter(lambda run: run.best_eval, self.runs):
            for group in groups:
                if all(run.eval_basis.has_same_rows(member.eval_basis) for member in group):
                    group.append(run)
                    break
            else:
                groups.append([run])
        return groups

    def _numbers(self, runs: list[Run]) -> str:
        return ", ".join(f"#{self.runs.index(run) + 1}" for run in runs)


def _standing(run: Run) -> tuple[float, ...]:
    losses = (run.best_eval.loss, run.last_eval_loss) if run.best_eval else (run.train_loss,)
    numbers = (math.inf if loss is None else loss for loss in map(_finite, losses))
    return run.state == State.DIVERGED, run.best_eval is None, *numbers


def _finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None
