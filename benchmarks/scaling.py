"""Train a tiny model on two stages with ten times the rows, and for ten times the steps. Run nothing else meanwhile.

    python -m benchmarks.scaling

The exit status is 0 only if the time grows no faster than the work, and the peak memory stays flat.
"""

import json
import random
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import psutil

from tests.support.runs import TIME_LIMIT, Run, start_training
from tests.support.tiny import save_tiny_model

ROWS, STEPS, FACTOR = 20_000, 100, 10
SLACK = 1.05
"""On both the time and the memory."""


class Cost(NamedTuple):
    preparing_seconds: float
    """From the start to the beginning of the first step, with nothing cached."""
    training_seconds: float
    """From there to the exit, with evals, checkpoints and exports."""
    peak_gib: float
    """Of both ranks together, without mapped files, whose pages the system takes back when it needs them."""
    resident_gib: float
    """The same with them."""


def write_chats(path: Path, count: int) -> Path:
    draw = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            first, second = draw.randrange(10**6), draw.randrange(10**6)
            turns = {"user": f"What is {first} plus {second}?", "assistant": f"It is {first + second}."}
            print(json.dumps({"messages": [{"role": role, "content": turns[role]} for role in turns]}), file=file)
    return path


def measure(folder: Path, model: Path, rows: int, steps: int) -> Cost:
    folder.mkdir()
    config = {
        "model": model,
        "datasets": [{"dataset_path": write_chats(folder / "chats.jsonl", rows), "eval_size": 8}],
        "pipeline_stages": 2,
        "batch_size_tokens": 128,
        "gradient_accumulation_steps": 2,
        "max_steps": steps,
        **dict.fromkeys(("eval_steps", "checkpoint_steps", "save_steps"), 50),
        "keep_states": 2,
    }
    began = time.time()
    ranks, peak = start_training(folder, config), 0
    processes = [psutil.Process(process.pid) for process in ranks.processes]
    with suppress(psutil.NoSuchProcess):
        while time.time() < began + TIME_LIMIT and not wait([ranks.processes[0].sentinel], timeout=0.02):
            peak = max(peak, sum(memory.rss - memory.shared for memory in map(psutil.Process.memory_info, processes)))
    run, ended = Run(folder / "runs", *ranks.wait()), time.time()
    if any(run.statuses):
        sys.exit(run.output)
    ready = (run.folder / "config.toml").stat().st_mtime
    resident = sum(run.metrics[-1][f"train/stage{stage}/peak_memory_gib"] for stage in range(2))
    return Cost(ready - began, ended - ready, peak / 2**30, resident)


def main(folder: Path) -> int:
    model = save_tiny_model(folder / "model")
    measure(folder / "warm-up", model, 100, 1)  # It starts the server that the ranks are forked from.
    print("| Rows | Steps | Before the first step, s | Training, s | Private GiB | Resident GiB |\n" + "|---" * 6 + "|")
    costs = []
    for rows, steps in (ROWS, STEPS), (FACTOR * ROWS, STEPS), (ROWS, FACTOR * STEPS), (ROWS, STEPS):
        costs.append(measure(folder / str(len(costs)), model, rows, steps))
        print(f"| {rows:,} | {steps:,} | {{:.1f}} | {{:.1f}} | {{:.3f}} | {{:.3f}} |".format(*costs[-1]), flush=True)
    before, more_rows, more_steps, after = costs
    base = Cost(*map(fmean, zip(before, after, strict=True)))
    checks = {
        "Ten times the rows, time before the first step": (more_rows[0] / base[0], FACTOR),
        "Ten times the steps, training time": (more_steps[1] / base[1], FACTOR),
        "Ten times the rows, memory": (more_rows.peak_gib / base.peak_gib, 1),
        "Ten times the steps, memory": (more_steps.peak_gib / base.peak_gib, 1),
    }
    for name, (ratio, bound) in checks.items():
        print(f"{name}: {ratio:.2f}x{' (TOO HIGH)' * (ratio > SLACK * bound)}")
    return int(any(ratio > SLACK * bound for ratio, bound in checks.values()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
