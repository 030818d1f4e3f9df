"""Logging for many processes: only rank 0 prints, and the libraries print only their errors."""

import logging
import os
import signal
import sys
import termios
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from lorapipe.core.escaping import printable
from lorapipe.distributed.outcome import record_error
from lorapipe.distributed.placement import Placement, find_placement
from lorapipe.errors import LorapipeError, UserError

_REPORTER_HEAD_START_SECONDS = 5
_terminal_settings: list[Any] = []

# Each library reads its variable when it is imported. A value that the user has set wins.
_QUIET_VARIABLES = {
    "TRANSFORMERS_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_VERBOSITY": "error",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}
_QUIET_LOGGERS = ("DeepSpeed", "bitsandbytes", "bitsandbytes.autograd._functions", "peft")
_QUIET_MODULES = r"(torch|deepspeed|transformers|peft|bitsandbytes|hqq|datasets|huggingface_hub)(\.|$)"


class _ConsoleHandler(logging.Handler):
    """Prints through the console, which keeps lines above a live progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from lorapipe.core.console import console

        with suppress(OSError, ValueError):  # A terminal that has gone must not stop the run from saving.
            if record.levelno >= logging.WARNING:
                console.print(f"{record.levelname.lower()}: {self.format(record)}", style="yellow")
            else:
                console.print(self.format(record))


def set_up_logging() -> None:
    """Call this before the libraries are imported."""
    logger = logging.getLogger("lorapipe")
    logger.setLevel(logging.INFO if _placement().rank == 0 else logging.ERROR)
    logger.handlers = [_ConsoleHandler()]
    if sys.warnoptions:  # `-W` or PYTHONWARNINGS: the user wants the libraries' warnings.
        return
    for name, value in _QUIET_VARIABLES.items():
        os.environ.setdefault(name, value)
    for name in _QUIET_LOGGERS:
        # The level reaches a library's submodules. The filter is for DeepSpeed, which sets a level of its own.
        logging.getLogger(name).setLevel(logging.ERROR)
        logging.getLogger(name).addFilter(_is_error)
    warnings.filterwarnings("ignore", module=_QUIET_MODULES)


@contextmanager
def muted(name: str = "lorapipe") -> Iterator[None]:
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def without_repeats() -> Iterator[None]:
    """In this block, each message is printed only the first time."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        is_first = record.getMessage() not in said
        said.add(record.getMessage())
        return is_first

    with ExitStack() as filters:
        for handler in logging.getLogger("lorapipe").handlers:
            handler.addFilter(is_new)
            filters.callback(handler.removeFilter, is_new)
        yield


def print_error(message: str) -> None:
    if record_error(message):
        return
    if sys.stdout:
        with suppress(OSError):
            sys.stdout.flush()
    with suppress(OSError):
        print(f"error: {printable(message)}", file=sys.stderr, flush=True)


def remember_terminal() -> None:
    """Before waiting for typed input, for which line editing turns the terminal's echo off."""
    _terminal_settings[:] = termios.tcgetattr(sys.stdin)


def hand_back_terminal() -> None:
    """Before an exit that skips all clean-up: a live display has hidden the cursor, and left it mid-line."""
    from lorapipe.core.console import console

    with suppress(OSError, termios.error):
        if _terminal_settings:
            termios.tcsetattr(sys.stdin, termios.TCSANOW, _terminal_settings)
        if console.is_terminal and _placement().rank == 0:
            console.show_cursor()
            console.file.write("\n")
        console.file.flush()


def report_once(error: LorapipeError) -> None:
    """Report an error that came before the ranks could talk. Each machine reads its own files, so each reports."""
    if _placement().local_rank == 0:
        print_error(str(error))
        return
    # A launcher kills every rank once one has failed, so the one that reports has to go first.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(error.exit_status))
    time.sleep(_REPORTER_HEAD_START_SECONDS)


def _placement() -> Placement:
    try:
        return find_placement() or Placement()
    except UserError:  # The commands that start ranks report it, and no other depends on these variables.
        return Placement()


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR
