"""The process that imports the reward functions and calls them, as TRL does."""

import asyncio
import inspect
import math
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from lorapipe.config.sources.plugins import describe_failure, import_plugin
from lorapipe.errors import did_you_mean

TRAINER_KEYWORDS = ("trainer_state", "log_extra", "log_metric")


class Setup(NamedTuple):
    functions: Sequence[str]
    search_path: list[str]


class Call(NamedTuple):
    function: int
    keywords: dict[str, list[Any]]
    state: dict[str, Any]
    """Fields of Transformers' `TrainerState`."""


@dataclass
class Answer:
    results: list[float | None] = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    extras: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    failure: str | None = None
    """What the function did wrong, as the rest of a sentence about it."""
    culprit: int | None = None
    """The completion at fault, where that is known."""


def serve(connection: Connection) -> None:
    """The first answer has each function's required keywords, or else why one cannot be loaded."""
    setup: Setup = connection.recv()
    sys.path[:] = setup.search_path
    functions = []
    for name in setup.functions:
        try:
            functions.append(_load(name))
        except (Exception, SystemExit) as error:
            connection.send(f"'{name}': {error if isinstance(error, _NoFunction) else describe_failure(error)}")
            return
    connection.send([_required(function) for function in functions])
    with asyncio.Runner() as runner, suppress(EOFError):
        while True:
            call: Call = connection.recv()
            connection.send(vars(_answer(functions[call.function], call, runner)))


class _NoFunction(Exception):
    pass


def _load(name: str) -> Callable[..., Any]:
    place, _, attribute = name.rpartition(":")
    module = import_plugin(place, [Path.cwd()])
    if not callable(function := getattr(module, attribute, None)):
        own = [name for name, value in vars(module).items() if callable(value)]
        raise _NoFunction(f"there is no function {attribute} in it.{did_you_mean(attribute, own)}")
    if "trainer_state" in inspect.signature(function).parameters:
        from transformers import TrainerState  # noqa: F401 - It takes seconds, which are not the function's.
    return function


def _required(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return [each.name for each in named if each.default is each.empty and each.name not in TRAINER_KEYWORDS]


def _answer(function: Callable[..., Any], call: Call, runner: asyncio.Runner) -> Answer:
    answer = Answer()
    try:
        returned = function(**_keywords(function, call, answer))
        returned = runner.run(returned) if inspect.iscoroutine(returned) else returned
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return Answer(failure=f"raised {type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})")
    count = len(call.keywords["completions"])
    returned = returned.tolist() if hasattr(returned, "tolist") else returned
    if not isinstance(returned, list | tuple):
        return Answer(failure=f"returned a {type(returned).__name__} instead of a list")
    if len(returned) != count:
        return Answer(failure=f"returned {len(returned)} rewards for {count} completions")
    for index, result in enumerate(returned):
        if result is not None and not _is_finite_number(result):
            return Answer(failure=f"returned {result!r:.60} instead of a finite number or None", culprit=index)
        answer.results.append(None if result is None else float(result))
    return answer


def _keywords(function: Callable[..., Any], call: Call, answer: Answer) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    keywords: dict[str, Any] = {name: value for name, value in call.keywords.items() if takes_all or name in parameters}
    in_any_case = {name.casefold(): value for name, value in call.keywords.items()}
    keywords = {name: in_any_case[name.casefold()] for name in parameters if name.casefold() in in_any_case} | keywords
    if "trainer_state" in parameters:
        from transformers import TrainerState

        keywords["trainer_state"] = TrainerState(**call.state)
    if "log_metric" in parameters:
        keywords["log_metric"] = lambda name, value: answer.metrics[str(name)].append(float(value))
    if "log_extra" in parameters:
        keywords["log_extra"] = lambda column, values: answer.extras[str(column)].extend(
            to_jsonable_python(list(values), inf_nan_mode="null", fallback=str)
        )
    return keywords


def _is_finite_number(value: Any) -> bool:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        return math.isfinite(value)
    return False
