"""The end of a sweep: its table, and handing the winner over."""

import logging
from collections.abc import Sequence
from pathlib import Path

from lorapipe.comparison import Comparison
from lorapipe.core.console import console
from lorapipe.distributed.ranks import Ranks
from lorapipe.errors import DivergedError
from lorapipe.reporting import Summary
from lorapipe.trainer.run import Run

logger = logging.getLogger(__name__)

ALL_DIVERGED = "All variants of the sweep have diverged. Try lower learning rates."


def conclude_sweep(runs: Sequence[Run], summaries: Sequence[Summary], folders: Sequence[Path], ranks: Ranks) -> Summary:
    """Collective. Returns the winner's summary; or if the sweep was stopped, that of a variant that was."""
    ranking = ranks.run_on_rank0(lambda: _show_table(folders))
    results = {run.saver.folder: (run, summary) for run, summary in zip(runs, summaries, strict=True)}
    ranked = [results[folder] for folder in ranking if folder in results and not results[folder][0].has_diverged]
    if not ranked:
        raise DivergedError(ALL_DIVERGED)
    if stopped := [summary for run, summary in ranked if run.saver.has_stopped]:
        return stopped[0]
    winner, summary = ranked[0]
    logger.info("The winner is %s.", winner.saver.variant.name)
    winner.saver.win()
    for run, _ in ranked:
        run.saver.check_nothing_missed()
    return summary


def _show_table(folders: Sequence[Path]) -> list[Path]:
    """Returns the folders, best first."""
    comparison = Comparison.of(folders, have_ended=True)
    console.print(comparison)
    given = {folder.resolve(): folder for folder in folders}
    return [given[row.folder.resolve()] for row in comparison.runs]
