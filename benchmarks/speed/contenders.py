"""Running a contender in a process of its own, and timing it from outside by the lines that it prints."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, NamedTuple

import psutil

from benchmarks.speed.job import Job
from tests.support.runs import Run, to_toml

TIME_LIMIT = 1800
RETURN_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**16)}
"""Where memory is measured, every contender gets this, so that the size of its process follows its tensors."""


class ContenderFailed(SystemExit):
    """It ends the benchmark with its message, unless the contender was only one of several to try."""


class Reading(NamedTuple):
    clock: float
    cpu_seconds: float
    resident_gib: float
    recompilations: int
    """By `torch.compile`, so far."""


@dataclass(frozen=True)
class Result:
    begin: Reading
    end: Reading
    loss: float
    peak_gib: float
    """Over all of its processes: resident memory on a CPU, and tensors on a GPU."""
    trained_parameters: int
    idle_shares: tuple[float, ...] = ()

    @property
    def seconds(self) -> float:
        return self.end.clock - self.begin.clock

    @property
    def recompilations(self) -> int:
        return self.end.recompilations - self.begin.recompilations

    @property
    def busy_cores(self) -> float:
        return (self.end.cpu_seconds - self.begin.cpu_seconds) / self.seconds


@dataclass(frozen=True)
class Contender:
    name: str
    settings: dict[str, Any] = field(default_factory=dict)
    ranks: int = 1
    threads: int | None = 1
    """For each rank, which is pinned to as many cores. None leaves the machine as it is."""
    source: Path | None = None
    """A folder to import lorapipe from, in place of the working tree."""
    python: str = sys.executable
    needs: str | None = None
    """A module that is not among lorapipe's own requirements."""

    def is_installed(self) -> bool:
        check = f"import importlib.util, sys; sys.exit(importlib.util.find_spec({self.needs!r}) is None)"
        return not self.needs or subprocess.run([self.python, "-c", check], check=False).returncode == 0

    def run(self, job: Job) -> Result:
        raise NotImplementedError

    def _watch(self, job: Job, arguments: list[str], begin: str, end: str) -> tuple[Reading, Reading, list[str]]:
        allocator = RETURN_FREED_MEMORY if job.is_about_memory else {}
        environment = dict(os.environ, **allocator, PYTHONUNBUFFERED="1", TORCH_LOGS="recompiles")
        command = [self.python, *arguments]
        if self.source:
            environment |= {"PYTHONPATH": str(self.source), "PYTHONSAFEPATH": "1"}
        if self.threads:
            environment["OMP_NUM_THREADS"] = str(self.threads)
            cores = sorted(os.sched_getaffinity(0))[-self.ranks * self.threads :]
            command = ["taskset", "--cpu-list", ",".join(map(str, cores)), *command]
            # A setting that needs more than the machine has then fails by itself, and takes nothing else with it.
            command = ["prlimit", f"--data={psutil.virtual_memory().available}", *command]
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        readings, lines = {}, []
        with psutil.Popen(command, env=environment, start_new_session=True, **pipes) as process:
            limit = threading.Timer(TIME_LIMIT, os.killpg, [process.pid, signal.SIGKILL])
            limit.start()
            try:
                for line in process.stdout:
                    lines.append(line)
                    # Each variant of a sweep prints a line for the step, once all have taken it.
                    for marker in (begin, end):
                        if re.sub(r"^\[\S+=\S+\] ", "", line).startswith(marker) and marker not in readings:
                            readings[marker] = _read(process, sum("Recompiling function" in each for each in lines))
            except KeyboardInterrupt:
                os.killpg(process.pid, signal.SIGKILL)
                raise
            finally:
                limit.cancel()
        if process.returncode or len(readings) < 2:
            last = [line for line in lines if "[__recompiles]" not in line][-40:]
            cause = f"was killed, at its limit of {TIME_LIMIT} s or for memory"
            cause = cause if process.returncode == -signal.SIGKILL else "failed"
            raise ContenderFailed(f"{self.name} {cause}:\n{''.join(last)}")
        return readings[begin], readings[end], lines


@dataclass(frozen=True)
class Lorapipe(Contender):
    overrides: tuple[str, ...] = ()
    """KEY=VALUE, laid over the settings."""

    def run(self, job: Job) -> Result:
        for leftover in ("runs", "cache/reference"):
            shutil.rmtree(job.folder / leftover, ignore_errors=True)
        flags = [f"--set={key}={to_toml(value)}" for key, value in self.settings.items()]
        flags += [f"--set={override}" for override in self.overrides]
        last = len(job.planned_steps)
        start = "Scoring the pairs" if job.is_dpo else "Training to step"
        begin, end, _ = self._watch(
            job,
            ["-m", "lorapipe", "train", "--config", str(job.config_path), "--ranks", str(self.ranks), *flags],
            begin=f"step {job.warm_up_steps}/" if job.warm_up_steps else start,
            end=f"step {last}/{last}",
        )
        run = Run(job.folder / "runs", [], [])
        timed, resolved = (
            run.metrics[job.warm_up_steps :],
            json.loads((run.folder / "resolved_config.json").read_text()),
        )
        if self.overrides and timed[-1]["train/total_tokens"] != sum(step.tokens for step in job.planned_steps):
            raise ContenderFailed(
                f"With {', '.join(self.overrides)}, {self.name} trained on other rows than the job's."
            )
        stages = [f"train/stage{stage}" for stage in range(self.ranks)]
        return Result(
            begin,
            end,
            loss=fmean(step["train/loss"] for step in timed),
            peak_gib=sum(timed[-1][f"{stage}/peak_memory_gib"] for stage in stages),
            trained_parameters=resolved["resolved"]["trainable_parameters"],
            idle_shares=tuple(fmean(step[f"{stage}/idle_share"] for step in timed) for stage in stages),
        )


class Trl(Contender):
    script: ClassVar[str] = "peer.py"

    def run(self, job: Job) -> Result:
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node"]
        script = [str(Path(__file__).with_name(self.script)), str(job.peer_path), json.dumps(self.settings)]
        begin, end, lines = self._watch(job, [*launcher, str(self.ranks)] * (self.ranks > 1) + script, "BEGIN", "END")
        metrics = next(json.loads(line.removeprefix("RESULT")) for line in lines if line.startswith("RESULT"))
        return Result(begin, end, metrics["loss"], metrics["peak_gib"] * self.ranks, metrics["trained_parameters"])


class Unsloth(Trl):
    script: ClassVar[str] = "unsloth_peer.py"


def _read(process: psutil.Process, recompilations: int) -> Reading:
    clock, family = time.perf_counter(), [process, *process.children(recursive=True)]
    cpu_seconds = sum(sum(member.cpu_times()[:2]) for member in family)
    return Reading(clock, cpu_seconds, sum(member.memory_info().rss for member in family) / 2**30, recompilations)
