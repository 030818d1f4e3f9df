"""Showing that a long phase, such as loading the weights, is getting on."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from lorapipe.core.console import clock, console

logger = logging.getLogger(__name__)

FIRST_LINE_SECONDS = 3.0
LONGEST_SILENCE_SECONDS = 60.0


@contextmanager
def phase(title: str, total: int | None = None, unit: str = "") -> Iterator[Callable[[int], None]]:
    """A bar on a terminal. In a log, nothing if the phase is short, and else lines at growing intervals.

    It yields a function that counts units towards the `total`. A thread draws it, so the block must not fork.
    """
    count = f": {{task.completed}} of {{task.total}} {unit}" if total else ""
    label = TextColumn(f"{title}{count}", markup=False)
    is_heard = logger.isEnabledFor(logging.INFO)
    bar = Progress(
        label,
        BarColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stderr=False,  # Rich would print each update of a download's own bar as a new line.
    )
    advance = partial(bar.advance, bar.add_task(title, total=total))
    if is_heard and console.is_interactive:
        with bar:
            yield advance
        return

    began, ended = time.monotonic(), threading.Event()

    def speak() -> None:
        pause = FIRST_LINE_SECONDS
        while not ended.wait(pause):
            logger.info("%s, %s so far", label.render(bar.tasks[0]).plain, clock(time.monotonic() - began))
            pause = min(1.3 * pause, LONGEST_SILENCE_SECONDS)

    if is_heard:
        threading.Thread(target=speak, name="lorapipe-phase", daemon=True).start()
    try:
        yield advance
    finally:
        ended.set()
