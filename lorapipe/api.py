"""Training and generating from Python. Each runs its command in processes of its own, so it needs no `__main__`
guard, leaves no state in the caller, and cannot end the caller's process."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tomli_w
from pydantic_core import to_jsonable_python

from lorapipe.config.sources.export import without_none
from lorapipe.config.sources.overrides import as_flags
from lorapipe.core.run_files import BEST, FINAL, METRICS
from lorapipe.distributed.launcher import lorapipe_command
from lorapipe.distributed.outcome import ERROR, OUTCOME_VARIABLE, RUN_FOLDER, read_outcome
from lorapipe.distributed.processes import die_with
from lorapipe.errors import LorapipeError, UserError


@dataclass(frozen=True)
class RunResult:
    folder: Path

    @property
    def final(self) -> Path | None:
        """The export after the last step. None if the run was stopped before it."""
        return self._export(FINAL)

    @property
    def best(self) -> Path | None:
        """The export with the lowest eval loss. None without an eval set, or if no eval beat that of step 0."""
        return self._export(BEST)

    @property
    def metrics(self) -> list[dict[str, float | None]]:
        """For each logged step, `step` and the value of each tag."""
        path = self.folder / METRICS
        return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []

    def _export(self, name: str) -> Path | None:
        return self.folder / name if (self.folder / name).is_dir() else None


def train(
    config: str | Path | Mapping[str, Any],
    overrides: Mapping[str, Any] | Sequence[str] | None = None,
    *,
    ranks: int | None = None,
) -> RunResult:
    """Train as `lorapipe train` does, from a TOML file or a dict of the same keys, and wait for the end.
    Of a sweep, it returns the winner.

    `overrides` are values by dotted key, as in `{"optimizer.lr": 1e-4}`. A mistake in the config or the data raises
    `UserError`. An interrupt lets the run save and stop, and is then raised again; a second one stops it at once.
    """
    flags = _flags(overrides, ranks)
    with tempfile.TemporaryDirectory(prefix="lorapipe-") as name:
        scratch = Path(name)
        path = _write_toml(config, scratch / "config.toml") if isinstance(config, Mapping) else config
        if not isinstance(path, str | os.PathLike):
            raise UserError(f"The config must be a TOML file's path or a dict, and is a {type(config).__name__}.")
        status = _run(["train", f"--config={os.fspath(path)}", *flags], scratch)
        folder, error = read_outcome(scratch, RUN_FOLDER), read_outcome(scratch, ERROR)
    if status == 0 and folder:
        return RunResult(Path(folder))
    error = error or f"The run ended with status {status}. Its output says why."
    if isinstance(config, Mapping):  # The file and its lines would mean nothing to the caller.
        error = re.sub(r"(?m)^  line \d+: ", "  ", error).replace(str(path), "The config").replace(f" or {scratch}", "")
    raise _failure(error, status)


def generate(
    export: str | Path,
    prompts: Sequence[str | Sequence[Mapping[str, Any]] | Mapping[str, Any]],
    overrides: Mapping[str, Any] | Sequence[str] | None = None,
    *,
    config: str | Path | None = None,
    ranks: int | None = None,
) -> list[str]:
    """The replies of a run's export, as `lorapipe generate` writes them. Each call loads the model.

    A prompt is a question, a list of messages or a row of a dataset. `overrides` are as in `train`, such as
    `{"sampling.temperature": 0}`. Without a `config` file, the export's own settings apply.
    """
    if not isinstance(export, str | os.PathLike):
        raise UserError(f"generate takes the folder of an export, and got {export!r}.")
    if isinstance(prompts, str | Mapping):
        raise UserError("generate takes a list of prompts. Put this one in brackets.")
    columns: dict[type, str] = {str: "prompt", list: "messages"}
    given = to_jsonable_python(list(prompts), fallback=str)
    rows = [{columns[type(each)]: each} if type(each) in columns else each for each in given]
    if not rows:
        return []
    flags = _flags(overrides, ranks) + [f"--config={config}"] * (config is not None)
    with tempfile.TemporaryDirectory(prefix="lorapipe-") as name:
        scratch = Path(name)
        source, output = scratch / "prompts.jsonl", scratch / "replies.jsonl"
        source.write_text("".join(json.dumps(row) + "\n" for row in rows))
        status = _run(["generate", f"--adapter={export}", f"--prompts={source}", f"--output={output}", *flags], scratch)
        if status == 0:
            return [json.loads(line)["completion"] for line in output.read_bytes().splitlines()]
        error = read_outcome(scratch, ERROR) or f"Generating ended with status {status}. Its output says why."
    raise _failure(error.replace(f"{source}, line", "Prompt"), status)


def _flags(overrides: Mapping[str, Any] | Sequence[str] | None, ranks: int | None) -> list[str]:
    return [f"--set={flag}" for flag in as_flags(overrides)] + [f"--ranks={ranks}"] * (ranks is not None)


def _failure(message: str, status: int) -> LorapipeError:
    return UserError(message) if status == UserError.exit_status else LorapipeError(message)


def _write_toml(config: Mapping[str, Any], path: Path) -> Path:
    try:
        path.write_text(tomli_w.dumps(without_none(to_jsonable_python(dict(config), fallback=str))), encoding="utf-8")
    except (TypeError, ValueError) as error:
        raise UserError(f"The config holds a value that TOML cannot: {error}") from error
    return path


def _run(argv: Sequence[str], outcome_folder: Path) -> int:
    command, env = lorapipe_command(argv)
    env[OUTCOME_VARIABLE] = str(outcome_folder)
    # A terminal gets the progress bar. Elsewhere, as in a notebook, plain lines go through `sys.stdout`.
    output = None if sys.stdout is sys.__stdout__ and os.isatty(1) else subprocess.PIPE
    if output:
        env |= {"PYTHONUNBUFFERED": "1", "TTY_COMPATIBLE": "0"}
    with subprocess.Popen(
        command,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output and subprocess.STDOUT,
        errors="replace",
        # Only the caller gets an interrupt, and passes it on once. If the caller dies, the run saves and stops.
        start_new_session=True,
        preexec_fn=partial(die_with, os.getpid(), signal.SIGTERM),
    ) as process:
        try:
            return _wait(process)
        except BaseException:
            _stop(process)
            raise


def _wait(process: subprocess.Popen[str]) -> int:
    for line in process.stdout or ():
        with suppress(OSError, ValueError):  # A line that cannot be shown is no reason to stop training.
            print(line, end="", flush=True)
    return process.wait()


def _stop(process: subprocess.Popen[str]) -> None:
    process.terminate()
    try:
        _wait(process)
    except KeyboardInterrupt:
        process.send_signal(signal.SIGQUIT)
        process.wait()
