"""Finding the run folders in or under the folders that the user names."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from lorapipe.core.run_files import EARLIER_STARTS, GIVEN_CONFIG, METRICS, RESOLVED_CONFIG
from lorapipe.errors import UserError

logger = logging.getLogger(__name__)


def find_runs(folders: Sequence[Path]) -> list[Path]:
    """Absolute paths. A run comes once, however many names or links lead to it."""
    runs: dict[Path, Path] = {}
    for folder in folders:
        _require_folder(folder)
        found = list(_runs_under(folder.resolve() if ".." in folder.parts else folder.absolute()))
        if not found:
            raise UserError(
                f"There is no run in or under {folder}. Give a run's folder, which holds {RESOLVED_CONFIG}, or an "
                "output_dir."
            )
        for run in found:
            runs.setdefault(run.resolve(), run)
    return list(runs.values())


def _require_folder(folder: Path) -> None:
    try:
        os.scandir(folder).close()
    except FileNotFoundError as error:
        raise UserError(f"{folder}: no such folder.") from error
    except NotADirectoryError as error:
        raise UserError(f"{folder} is not a folder. Give a run's folder, or an output_dir.") from error
    except OSError as error:
        raise UserError(f"{folder}: cannot be read: {error.strerror}.") from error


def _runs_under(top: Path) -> Iterator[Path]:
    visited: set[Path] = set()
    for name, subfolders, files in os.walk(top, onerror=_warn_of_unreadable, followlinks=True):
        real = Path(name).resolve()
        is_new = real not in visited and real.parent.name != EARLIER_STARTS
        visited.add(real)
        # A run that has lost its record is found too, so that it is not left out in silence.
        is_run = RESOLVED_CONFIG in files or (GIVEN_CONFIG in files and METRICS in files)
        if is_new and is_run:
            yield Path(name)
        subfolders[:] = sorted(subfolders) if is_new and not is_run else []


def _warn_of_unreadable(error: OSError) -> None:
    logger.warning("%s cannot be read (%s), so any runs in it are left out.", error.filename, error.strerror)
