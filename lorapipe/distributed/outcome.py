"""How the processes that `lorapipe.train` or `generate` started tell it their run folder or their error."""

import os
from contextlib import suppress
from pathlib import Path

OUTCOME_VARIABLE = "LORAPIPE_OUTCOME_DIR"
"""Names the folder that the caller reads afterwards. It is unset on the command line."""
RUN_FOLDER, ERROR = "run_folder", "error"


def record_run_folder(folder: Path) -> None:
    _record(RUN_FOLDER, str(folder))


def record_error(message: str) -> bool:
    """Whether a caller will raise the message, so that it need not be printed."""
    return _record(ERROR, message)


def is_scratch_file(path: Path) -> bool:
    """Whether the caller wrote it, and deletes it after the run."""
    return str(path.parent) == os.environ.get(OUTCOME_VARIABLE)


def read_outcome(folder: Path, name: str) -> str | None:
    path = folder / name
    return os.fsdecode(path.read_bytes()) if path.exists() else None


def _record(name: str, text: str) -> bool:
    with suppress(KeyError, OSError):
        Path(os.environ[OUTCOME_VARIABLE], name).write_bytes(os.fsencode(text))
        return True
    return False
