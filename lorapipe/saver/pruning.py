"""Deleting what `keep_states` does not keep. Rank 0 alone does this."""

import logging
from collections.abc import Callable
from pathlib import Path

from lorapipe.core.atomic import discard
from lorapipe.saver.checkpoints import obsolete_checkpoints

logger = logging.getLogger(__name__)


class Pruner:
    def __init__(self, run_folder: Path, keep_states: int | None, is_in_use: Callable[[str], bool]) -> None:
        self._run_folder, self._keep_states, self._is_in_use = run_folder, keep_states, is_in_use
        self._step_exports: list[str] = []
        """Those of this start, oldest first."""

    def note_export(self, name: str) -> None:
        if name.startswith("step"):
            self._step_exports.append(name)

    def prune(self) -> None:
        for folder in obsolete_checkpoints(self._run_folder, self._keep_states):
            _delete(folder)
        for name in self._step_exports[: -self._keep_states] if self._keep_states else ():
            if not self._is_in_use(name):
                _delete(self._run_folder / name)
                self._step_exports.remove(name)


def _delete(folder: Path) -> None:
    try:
        if folder.is_dir() and not folder.is_symlink():
            discard(folder)
    except OSError as error:
        logger.warning(f"Cannot prune {folder}: {error}")
