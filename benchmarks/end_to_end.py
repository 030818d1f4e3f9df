"""QLoRA on 200 rows of GSM8K as a user would run it, and TRL on the same rows and settings. Run nothing else meanwhile.

python -m benchmarks.end_to_end --data FOLDER [--picture curves.png]

It audits, plans, trains on two stages, interrupts, resumes on one stage, merges and generates.
"""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from transformers import AutoTokenizer

from benchmarks.quality import TIME_LIMIT, lorapipe, stock_loss
from benchmarks.speed.cases import MODEL, trl
from benchmarks.speed.job import Job
from benchmarks.speed.rows import math_rows
from tests.support.oracle import load_model
from tests.support.runs import Run

ROWS, TEST_ROWS, ROWS_A_STEP, INTERRUPTED_AT = 200, 50, 20, 8
Curve = list[tuple[float, float]]


def timed_steps(command: list[str], begin: str, interrupt_at: int | None = None) -> list[float]:
    """The seconds from `begin` to each line of a step."""
    times: list[float] = []
    with subprocess.Popen(["timeout", str(TIME_LIMIT), *command], stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            if line.startswith(begin):
                began = time.perf_counter()
            elif line.startswith("step "):
                times.append(time.perf_counter() - began)
                if len(times) + 1 == interrupt_at:
                    time.sleep(2)  # Into the next step, which is then finished and saved.
                    process.send_signal(signal.SIGTERM)
    if process.returncode:
        raise SystemExit(f"{command} ended with status {process.returncode}.")
    return times


def ours(job: Job) -> tuple[Curve, Path]:
    config = ["--config", str(job.config_path)]
    lorapipe("data", *config)
    lorapipe("plan", *config)
    train = [sys.executable, "-u", "-m", "lorapipe", "train", *config]
    first = timed_steps(train, "Training to step", INTERRUPTED_AT)
    on_one_stage = ["--resume_from_checkpoint", "--set", "pipeline_stages=1"]
    times = first + [first[-1] + seconds for seconds in timed_steps(train + on_one_stage, "Training to step")]
    run = Run(job.folder / "runs", [], [])
    return list(zip(times, run.series("train/loss"), strict=True)), run.folder / "final"


def peers(job: Job) -> tuple[Curve, Path]:
    """At its fastest on two cores, with lorapipe's defaults for Adam."""
    adam = {"adam_beta2": 0.99, "adam_epsilon": 1e-6, "weight_decay": 0.01}
    trl(1, ranks=2, logging_steps=1, save_strategy="epoch", **adam).run(job)
    curve = json.loads((job.folder / "peer" / "curve.json").read_text())
    return curve, next((job.folder / "peer").glob("checkpoint-*"))


def draw(curves: dict[str, Curve], path: Path) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.plot(*zip(*curve, strict=True), marker="o", label=name)
    axes.annotate(
        "interrupted, and resumed on one stage",
        next(iter(curves.values()))[INTERRUPTED_AT - 1],
        xytext=(10, 45),
        textcoords="offset points",
        arrowprops={"arrowstyle": "->"},
    )
    axes.set(xlabel="Seconds of training on two CPU cores, without loading", ylabel="Training loss", xlim=(0, None))
    axes.set_title(f"QLoRA on SmolLM2-135M-Instruct, {ROWS} rows of GSM8K")
    axes.legend()
    figure.savefig(path, dpi=110)


def generate(model: Any, tokenizer: Any, question: str) -> str:
    turns = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    return tokenizer.decode(model.generate(**prompt, max_new_tokens=120, do_sample=False)[0])


def main(folder: Path, data: Path, picture: Path) -> None:
    keys = {"pipeline_stages": 2, "micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": ROWS_A_STEP // 2}
    job = Job(folder, MODEL, math_rows(data, ROWS), keys, ROWS // ROWS_A_STEP, warm_up_steps=0, nf4=True, rate=1e-3)
    results = {"lorapipe": ours(job), "TRL": peers(job)}
    draw({name: curve for name, (curve, _) in results.items()}, picture)

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    lorapipe("merge", results["lorapipe"][1], folder / "merged", "--dtype", "float32")
    print(generate(load_model(folder / "merged"), tokenizer, "A crate holds 12 pears. How many do 4 crates hold?"))
    for name, (curve, adapter) in results.items():
        loss = stock_loss(load_model(MODEL, adapter), tokenizer, data, TEST_ROWS)
        print(f"{name}: {curve[-1][0]:.0f} s of training, and a loss of {loss:.4f} on {TEST_ROWS} test rows")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that docs/benchmarks.md describes")
    parser.add_argument("--picture", type=Path, default=Path("curves.png"))
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="an empty folder to leave the runs in")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(args.keep or Path(scratch), args.data, args.picture)
