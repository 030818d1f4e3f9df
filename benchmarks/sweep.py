"""Time a sweep of four variants against their four solo runs, on two stages. Run nothing else meanwhile.

python -m benchmarks.sweep [--runs 5]
"""

import argparse
import random
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median

from benchmarks.speed.cases import MODEL
from benchmarks.speed.contenders import Lorapipe
from benchmarks.speed.job import Job
from lorapipe.planner.simulation import simulate

RANKS, RATES = (8, 32), (1e-4, 3e-4)
VARIANTS = len(RANKS) * len(RATES)
MICRO_BATCHES, TOKENS, STEPS = 2, 128, 4
TARGET_SPEED, TARGET_MEMORY = 1.15, 1.3


def measure(folder: Path, runs: int) -> None:
    draw = random.Random(0)
    rows = [{"input_ids": draw.choices(range(1000), k=TOKENS)} for _ in range(STEPS * MICRO_BATCHES)]
    job = Job(folder, MODEL, rows, {"gradient_accumulation_steps": MICRO_BATCHES, "pipeline_stages": 2}, STEPS)
    sweep = Lorapipe("sweep", {"sweep": {"lora_rank": RANKS, "optimizer": {"lr": RATES}}}, ranks=2)
    solos = [replace(sweep, settings={"lora_rank": rank, "optimizer.lr": rate}) for rank in RANKS for rate in RATES]

    print("| Run | Solo runs, s | Sweep, s | Speed | Smallest solo, GiB | Sweep, GiB | Memory | Idle: solo, sweep |")
    print("|---" * 8 + "|")
    speeds, memories = [], []
    for number in range(1, runs + 1):
        # The sweep runs in the middle, so that a machine that slows down or speeds up favours neither side.
        before, together, after = [s.run(job) for s in solos[::2]], sweep.run(job), [s.run(job) for s in solos[1::2]]
        alone = before + after
        seconds, smallest = sum(each.seconds for each in alone), min(each.peak_gib for each in alone)
        speeds.append(seconds / together.seconds)
        memories.append(together.peak_gib / smallest)
        print(
            f"| {number} | {seconds:.1f} | {together.seconds:.1f} | {speeds[-1]:.2f}x | {smallest:.2f} "
            f"| {together.peak_gib:.2f} | {memories[-1]:.2f}x "
            f"| {fmean(fmean(each.idle_shares) for each in alone):.0%}, {fmean(together.idle_shares):.0%} |",
            flush=True,
        )
    print(f"\nThe median speed is {median(speeds):.2f}x that of the solo runs; the target is at least {TARGET_SPEED}x.")
    print(f"The median memory is {median(memories):.2f}x that of one; the target is at most {TARGET_MEMORY}x.")


def print_simulation() -> None:
    print(
        "\nA simulation of DeepSpeed's 1F1B schedule on equal stages, with a backward pass as long as a forward pass:"
    )
    print("\n| Stages | Micro-batches | Idle alone | Idle in a sweep of four | Speed |\n" + "|---" * 5 + "|")
    for stages, count in (2, 2), (4, 2), (8, 2), (4, 8), (8, 8):
        alone, together = (simulate("1f1b", [1] * stages, [1] * stages, count * n) for n in (1, VARIANTS))
        print(
            f"| {stages} | {count} | {fmean(alone.idle_shares):.0%} | {fmean(together.idle_shares):.0%} "
            f"| {VARIANTS * alone.step_seconds / together.step_seconds:.2f}x |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=5)
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), parser.parse_args().runs)
    print_simulation()
