"""Calling the reward functions from rank 0, and naming the row that one of them fails on."""

import os
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from statistics import fmean
from typing import Any, NamedTuple, Self

from lorapipe.distributed.launcher import lorapipe_command
from lorapipe.distributed.processes import die_with
from lorapipe.errors import NAMED_ROWS, RewardError, StepAbandoned, UserError, first_few
from lorapipe.objectives.policy import Rewards, RewardSettings
from lorapipe.rewards.worker import Answer, Call, Setup

_POLL_SECONDS = 0.2
_SEARCH_SECONDS = 20.0
"""The most that a function gets for one row, while the row that it fails on is looked for."""
_IMPORT_SECONDS = 600.0


class RewardBatch(NamedTuple):
    keywords: dict[str, list[Any]]
    """Each has an entry for each completion."""
    rows: list[str]
    """The name of each completion's row."""


class RewardFunctions:
    """A context manager. Entering it imports them."""

    def __init__(self, settings: RewardSettings, progress: Callable[[], None], wants_stop: Callable[[], bool]) -> None:
        self._settings, self._progress, self._wants_stop = settings, progress, wants_stop
        self._process: subprocess.Popen[bytes] | None = None
        self._required: list[list[str]] = []
        self._names = _distinct([name.rpartition(":")[2] for name in settings.functions])

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self._end()

    def check_columns(self, columns: Collection[str]) -> None:
        given = sorted({"prompts", "completions", "completion_ids", *columns})
        for function, required in zip(self._settings.functions, self._required, strict=True):
            if missing := [name for name in required if name.casefold() not in map(str.casefold, given)]:
                raise UserError(f"rl.rewards: '{function}' takes '{missing[0]}', but gets only {', '.join(given)}.")

    def __call__(self, batch: RewardBatch, state: dict[str, Any]) -> Rewards:
        rewards, metrics = Rewards(), defaultdict[str, list[float]](list)
        for index, name in enumerate(self._names):
            answer = self._ask(Call(index, batch.keywords, state), self._settings.timeout_seconds)
            if answer.failure:
                where = self._find_row(index, batch, state) if answer.culprit is None else batch.rows[answer.culprit]
                raise RewardError(f"The reward function {self._settings.functions[index]} {answer.failure} on {where}.")
            rewards.by_function[name] = answer.results
            rewards.extras |= answer.extras
            for metric, values in answer.metrics.items():
                metrics[metric] += values
        rewards.metrics = {name: fmean(values) for name, values in metrics.items()}
        return rewards

    def _find_row(self, function: int, batch: RewardBatch, state: dict[str, Any]) -> str:
        """The first row on whose completions alone the function fails. If none is found, the batch's first few."""
        rows = list(dict.fromkeys(batch.rows))
        with suppress(StepAbandoned, UserError):
            for row in rows if len(rows) > 1 else ():
                places = [place for place, name in enumerate(batch.rows) if name == row]
                own = {name: [values[place] for place in places] for name, values in batch.keywords.items()}
                if self._ask(Call(function, own, state), min(self._settings.timeout_seconds, _SEARCH_SECONDS)).failure:
                    return row
        return first_few(rows, NAMED_ROWS)

    def _ask(self, call: Call, seconds: float) -> Answer:
        if self._process is None:
            self._start()
        try:
            self._connection.send(call)
            return Answer(**self._receive(seconds))
        except TimeoutError:
            failure = f"gave no answer within rl.reward_timeout_seconds = {seconds:g}"
        except (EOFError, OSError):
            failure = "ended its process"
        self._end()
        return Answer(failure=failure)

    def _receive(self, seconds: float) -> Any:
        deadline = time.monotonic() + seconds
        while not self._connection.poll(_POLL_SECONDS):
            self._progress()
            if self._wants_stop():
                self._end()
                raise StepAbandoned
            if time.monotonic() > deadline:
                raise TimeoutError
        return self._connection.recv()

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "lorapipe.rewards", str(theirs.fileno())],
                env=lorapipe_command([])[1],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the run to answer.
                preexec_fn=partial(die_with, os.getpid()),
            )
        try:
            self._connection.send(Setup(self._settings.functions, sys.path))
            answer = self._receive(_IMPORT_SECONDS)
        except (EOFError, OSError) as error:
            answer = "importing them does not end." if isinstance(error, TimeoutError) else "importing them crashed."
        if isinstance(answer, str):
            self._end()
            raise UserError(f"rl.rewards: {answer}")
        self._required = answer

    def _end(self) -> None:
        """Stop the worker, and every process that a reward function has started."""
        if process := self._process:
            self._process = None
            self._connection.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_SECONDS)  # An idle one leaves by itself, and flushes what it has printed.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _distinct(names: Sequence[str]) -> list[str]:
    counts = Counter(names)
    return [f"{name}_{number}" if counts[name] > 1 else name for number, name in enumerate(names, 1)]
