"""The time and memory of one GRPO step on one core, against TRL's. Run nothing else meanwhile.

    python -m benchmarks.grpo [--data FOLDER] [--runs 3] [--search]

Several of TRL's settings are about equally fast. The exit status is 0 only if one of lorapipe's two is 1.5 times as
fast as the fastest of them, in no more memory than the leanest.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil
import tomli_w
from transformers import AutoTokenizer

from benchmarks.data import MODEL
from benchmarks.generate import questions
from benchmarks.grpo import rewards

PROMPTS, PROMPT_TOKENS, GROUP_SIZE, NEW_TOKENS = 4, 100, 8, 64
TIME_LIMIT = 600
OURS = {"lorapipe": [], "lorapipe, recomputing": ["--set=activation_checkpointing=true"]}
FASTEST_AND_LEANEST: list[dict[str, Any]] = [{"per_device_train_batch_size": 4}, {"per_device_train_batch_size": 1}]
OTHERS: list[dict[str, Any]] = [
    {"per_device_train_batch_size": 2},
    {"per_device_train_batch_size": 8},
    {"per_device_train_batch_size": 4, "attention": "eager"},
    {"per_device_train_batch_size": 2, "cache_implementation": "static"},
    {
        "per_device_train_batch_size": 2,
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {"num_blocks": 64, "block_size": 256, "max_batch_tokens": 1024},
    },
]


class Result(NamedTuple):
    seconds: float
    peak_gib: float


def write_job(folder: Path, data: Path | None) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def distance(row: dict[str, Any]) -> int:
        ids = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
        return abs(len(ids) - PROMPT_TOKENS)

    rows = sorted(({"prompt": [{"role": "user", "content": each}]} for each in questions(data)), key=distance)[:PROMPTS]
    job = {"model": MODEL, "rows": rows, "group_size": GROUP_SIZE, "new_tokens": NEW_TOKENS}
    (folder / "job.json").write_text(json.dumps(job))
    (folder / "rows.json").write_text(json.dumps(rows))
    config = {
        "model": MODEL,
        "output_dir": str(folder / "runs"),
        "datasets": [{"dataset_path": str(folder / "rows.json")}],
        "global_batch_size": PROMPTS,
        "rl": {"method": "grpo", "rewards": [f"{rewards.__file__}:token_sum"], "num_generations": GROUP_SIZE},
        "sampling": {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS},
    }
    (folder / "config.toml").write_text(tomli_w.dumps(config))


def watch(arguments: list[str], begin: str, end: str) -> tuple[float, float, list[str]]:
    """The seconds between two lines, the GiB of the processes that it had started by then, and all lines."""
    core = str(max(os.sched_getaffinity(0)))
    command = ["timeout", str(TIME_LIMIT), "taskset", "-c", core, sys.executable, "-u", "-m", *arguments]
    on_cpu = os.environ | {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    times, lines, helpers = {}, [], 0
    with psutil.Popen(command, env=on_cpu, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        for line in process.stdout:
            lines.append(line)
            times |= {marker: time.perf_counter() for marker in (begin, end) if line.startswith(marker)}
            if line.startswith(end):
                helpers = sum(each.memory_info().rss for each in process.children()[0].children(recursive=True))
    if process.returncode:
        raise SystemExit("".join(lines[-30:]))
    return times[end] - times[begin], helpers / 2**30, lines


def time_lorapipe(folder: Path, flags: list[str]) -> Result:
    command = ["lorapipe", "train", f"--config={folder}/config.toml", *flags]
    seconds, helpers, _ = watch(command, "Training to step", "step 1/1")
    metrics = json.loads(max(folder.glob("runs/*/metrics.jsonl")).read_text())
    assert (metrics["train/completion_length"], metrics["train/no_spread_share"]) == (NEW_TOKENS, 0)
    return Result(seconds, metrics["train/stage0/peak_memory_gib"] + helpers)


def time_trl(folder: Path, settings: dict[str, Any]) -> Result:
    seconds, helpers, lines = watch(["benchmarks.grpo.peer", str(folder), json.dumps(settings)], "BEGIN", "END")
    length, peak_gib = json.loads(next(line for line in lines if line.startswith("RESULT")).removeprefix("RESULT"))
    assert length == NEW_TOKENS
    return Result(seconds, peak_gib + helpers)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="the folder with gsm8k_test.jsonl; default: generated questions")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--search", action="store_true", help="also try TRL's other settings, once each")
    args = parser.parse_args()
    results: dict[str, list[Result]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        write_job(folder := Path(scratch), args.data)
        for run in range(args.runs):
            for name, flags in OURS.items():
                results.setdefault(name, []).append(time_lorapipe(folder, flags))
            for settings in [*FASTEST_AND_LEANEST, *OTHERS * (args.search and run == 0)]:
                results.setdefault(f"TRL, {json.dumps(settings)}", []).append(time_trl(folder, settings))

    medians = {name: Result(*map(median, zip(*each, strict=True))) for name, each in results.items()}
    print("| Who | Seconds | Peak memory, GiB |\n|---|---|---|")
    for name, (seconds, peak_gib) in medians.items():
        print(
            f"| {name} | {seconds:.1f} ({min(results[name])[0]:.1f} to {max(results[name])[0]:.1f}) | {peak_gib:.2f} |"
        )
    ours = {name: medians.pop(name) for name in OURS}
    best = Result(*map(min, zip(*medians.values(), strict=True)))
    ratios = {name: (best.seconds / each.seconds, each.peak_gib / best.peak_gib) for name, each in ours.items()}
    for name, (speed, memory) in ratios.items():
        print(f"{name}: {speed:.2f}x the speed of TRL's fastest, in {memory:.2f}x the memory of its leanest.")
    return int(not any(speed >= 1.5 and memory <= 1 for speed, memory in ratios.values()))


if __name__ == "__main__":
    sys.exit(main())
