"""Running the user's `after_export` command beside the training."""

import logging
import os
import re
import shlex
import shutil
from collections import deque
from pathlib import Path

from lorapipe.distributed.outcome import OUTCOME_VARIABLE
from lorapipe.distributed.sessions import Session
from lorapipe.errors import UserError
from lorapipe.saver.exports import read_export

logger = logging.getLogger(__name__)

# A command that inherited these would take itself for one of the run's ranks.
LAUNCHER_VARIABLE = re.compile(
    r"((LOCAL|GROUP|ROLE|CROSS)_)?(RANK|WORLD_SIZE)|(LOCAL|CROSS)_SIZE|MASTER_(ADDR|PORT)|TORCHELASTIC_.*"
    f"|{OUTCOME_VARIABLE}"
)


def check_command(command: tuple[str, ...]) -> None:
    if command and not shutil.which(command[0]):
        raise UserError(
            f"after_export: there is no program '{command[0]}'. It runs without a shell, so give each argument on its "
            "own, as in ['python', 'eval.py', '{dir}']."
        )


class AfterExport:
    """Runs the command on one export at a time, in their order.

    A note in the run's folder stands for each export until its command has succeeded, so a resumed run makes up for
    commands that failed, were cut short or never began.
    """

    def __init__(self, command: tuple[str, ...], run_folder: Path) -> None:
        self._command = command
        self._has_begun = False
        self._run_folder = run_folder
        self._notes = run_folder / ".after_export"
        self._queue: deque[str] = deque()
        self._process: Session | None = None
        """The command of the first in the queue."""

    def begin(self) -> None:
        """Until this is called, exports only get their notes."""
        self._has_begun = True
        records = {note.name: read_export(self._run_folder / note.name) for note in self._notes.glob("*")}
        for _, name in sorted((record.position.step, name) for name, record in records.items() if record):
            self.submit(name)

    def expect(self, name: str) -> None:
        """Call before the export is written."""
        if self._command:
            self._notes.mkdir(exist_ok=True)
            (self._notes / name).touch()

    def submit(self, name: str) -> None:
        if self._command and self._has_begun:
            self._queue.append(name)
            self.advance()

    def is_using(self, name: str) -> bool:
        return name in self._queue

    def advance(self) -> bool:
        """Start the next command if the last has ended, and say whether any is left. Never blocks."""
        while self._queue:
            folder = self._run_folder / self._queue[0]
            arguments = [argument.replace("{dir}", str(folder)) for argument in self._command]
            try:
                self._process = self._process or _start(arguments)
            except OSError as error:
                logger.warning(f"after_export could not start {shlex.join(arguments)}: {error.strerror}.")
            else:
                if (status := self._process.poll()) is None:
                    return True
                if status == 0:
                    (self._notes / folder.name).unlink(missing_ok=True)
                else:
                    logger.warning(f"after_export ended with status {status}: {shlex.join(arguments)}")
            self._process = None
            self._queue.popleft()
        return False

    def abandon(self) -> None:
        if self._process:
            self._process.terminate()
        if self._queue:
            logger.warning(f"after_export has not finished for {', '.join(self._queue)}; resuming runs it again.")
        self._process = None
        self._queue.clear()


def _start(arguments: list[str]) -> Session:
    environment = {key: value for key, value in os.environ.items() if not LAUNCHER_VARIABLE.fullmatch(key)}
    return Session(arguments, environment)
