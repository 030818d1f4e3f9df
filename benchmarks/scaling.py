"""Train a tiny model on two stages with ten times the rows, and for ten times the steps. Run nothing else meanwhile.

    python -m benchmarks.scaling

The exit status is 0 only if the time grows no faster than the work, and the peak memory stays flat.
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.support.runs import train
from tests.support.tiny import save_tiny_model

ROWS, STEPS, FACTOR = 20_000, 200, 10
SLACK = 1.05
"""On both the time and the memory."""


class Cost(NamedTuple):
    preparing_seconds: float
    """From the start to the beginning of the first step, with nothing cached."""
    training_seconds: float
    """From there to the exit, with evals, checkpoints and exports."""
    peak_gib: float
    """Of both ranks' whole processes together."""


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
    run = train(folder, config)
    ended, last = time.time(), run.metrics[-1]
    ready = (run.folder / "config.toml").stat().st_mtime
    return Cost(ready - began, ended - ready, sum(last[f"train/stage{stage}/peak_memory_gib"] for stage in range(2)))


def main(folder: Path) -> int:
    model = save_tiny_model(folder / "model")
    measure(folder / "warm-up", model, 100, 1)  # It starts the server that the ranks are forked from.
    print("| Rows | Steps | Before the first step, s | Training, s | Peak memory, GiB |\n" + "|---" * 5 + "|")
    costs = []
    for rows, steps in (ROWS, STEPS), (FACTOR * ROWS, STEPS), (ROWS, FACTOR * STEPS):
        costs.append(measure(folder / f"{rows}-{steps}", model, rows, steps))
        print(f"| {rows:,} | {steps:,} | {{:.1f}} | {{:.1f}} | {{:.3f}} |".format(*costs[-1]), flush=True)
    base, more_rows, more_steps = costs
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
