"""Running a contender in a process of its own, and timing it from outside by the lines that it prints."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import psutil

from benchmarks.speed.job import Job
from tests.support.runs import Run, to_toml

TIME_LIMIT = 900
RETURN_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**16)}
"""Where memory is measured, every contender gets this, so that the size of its process follows its tensors."""


class Reading(NamedTuple):
    clock: float
    cpu_seconds: float
    resident_gib: float


@dataclass(frozen=True)
class Result:
    begin: Reading
    end: Reading
    loss: float
    peak_gib: float
    """Over all of its processes: resident memory on a CPU, and tensors on a GPU."""
    idle_shares: tuple[float, ...] = ()

    @property
    def seconds(self) -> float:
        return self.end.clock - self.begin.clock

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

    def run(self, job: Job) -> Result:
        raise NotImplementedError

    def _watch(self, job: Job, arguments: list[str], begin: str, end: str) -> tuple[Reading, Reading, list[str]]:
        allocator = RETURN_FREED_MEMORY if job.is_about_memory else {}
        environment, command = dict(os.environ, **allocator, PYTHONUNBUFFERED="1"), [sys.executable, *arguments]
        if self.source:
            environment |= {"PYTHONPATH": str(self.source), "PYTHONSAFEPATH": "1"}
        if self.threads:
            environment["OMP_NUM_THREADS"] = str(self.threads)
            cores = sorted(os.sched_getaffinity(0))[-self.ranks * self.threads :]
            command = ["taskset", "--cpu-list", ",".join(map(str, cores)), *command]
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        readings, lines = {}, []
        with psutil.Popen(command, env=environment, start_new_session=True, **pipes) as process:
            limit = threading.Timer(TIME_LIMIT, os.killpg, [process.pid, signal.SIGKILL])
            limit.start()
            try:
                for line in process.stdout:
                    lines.append(line)
                    for marker in (begin, end):
                        if line.startswith(marker) and marker not in readings:
                            readings[marker] = _read(process)
            except KeyboardInterrupt:
                os.killpg(process.pid, signal.SIGKILL)
                raise
            finally:
                limit.cancel()
        if process.returncode or len(readings) < 2:
            raise SystemExit(f"{self.name} failed:\n{''.join(lines[-40:])}")
        return readings[begin], readings[end], lines


class Lorapipe(Contender):
    def run(self, job: Job) -> Result:
        for leftover in ("runs", "cache/reference"):
            shutil.rmtree(job.folder / leftover, ignore_errors=True)
        flags = [f"--set={key}={to_toml(value)}" for key, value in self.settings.items()]
        last = len(job.planned_steps)
        start = "Scoring the pairs" if job.is_dpo else "Training to step"
        begin, end, _ = self._watch(
            job,
            ["-m", "lorapipe", "train", "--config", str(job.config_path), "--ranks", str(self.ranks), *flags],
            begin=f"step {job.warm_up_steps}/" if job.warm_up_steps else start,
            end=f"step {last}/{last}",
        )
        timed = Run(job.folder / "runs", [], []).metrics[job.warm_up_steps :]
        stages = [f"train/stage{stage}" for stage in range(self.ranks)]
        return Result(
            begin,
            end,
            loss=fmean(step["train/loss"] for step in timed),
            peak_gib=sum(timed[-1][f"{stage}/peak_memory_gib"] for stage in stages),
            idle_shares=tuple(fmean(step[f"{stage}/idle_share"] for step in timed) for stage in stages),
        )


class Trl(Contender):
    def run(self, job: Job) -> Result:
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node"]
        script = [str(Path(__file__).with_name("peer.py")), str(job.peer_path), json.dumps(self.settings)]
        begin, end, lines = self._watch(job, [*launcher, str(self.ranks)] * (self.ranks > 1) + script, "BEGIN", "END")
        metrics = next(json.loads(line.removeprefix("RESULT")) for line in lines if line.startswith("RESULT"))
        return Result(begin, end, metrics["loss"], metrics["peak_gib"] * self.ranks)


def _read(process: psutil.Process) -> Reading:
    clock, family = time.perf_counter(), [process, *process.children(recursive=True)]
    cpu_seconds = sum(sum(member.cpu_times()[:2]) for member in family)
    return Reading(clock, cpu_seconds, sum(member.memory_info().rss for member in family) / 2**30)
