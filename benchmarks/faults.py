"""Kill a two-stage run with SIGKILL at seeded moments, resume it each time, and compare it with an uninterrupted run.

    python -m benchmarks.faults [--kind sft|dpo|grpo|sweep] [--kills 50] [--seed 0] [--optimizer adamw]

The exit status is 0 only if every export, the last checkpoint and the logged metrics are the same, bit for bit.
"""

import argparse
import itertools
import os
import random
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Literal

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lorapipe.distributed.logging_setup import muted
from tests.support import rewards
from tests.support.replies import read_rows
from tests.support.runs import TIME_LIMIT, Run, start_training, train, write_rows
from tests.support.tiny import save_tiny_model

RESUME = "--resume_from_checkpoint"
STEPS_PER_EPOCH = 4
METRICS = ("train/loss", "train/grad_norm", "train/lr", "train/total_tokens", "eval/rows/loss")
FILE_CHANGES = ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod")

Phase = Literal["start", "step", "save", "finish"]


@dataclass(frozen=True)
class Moment:
    phase: Phase
    step: int = 0
    """A "save" is this step's, and a "step" is the one after it."""
    delay: int = 0
    """From the phase's beginning: milliseconds in a "step", and else changes to the run's files."""
    rank: int = 0
    takes_all: bool = True
    """Whether the other ranks are killed too, or left to find out."""


def make_config(folder: Path, epochs: int, optimizer: str = "adamw") -> dict[str, Any]:
    """A tiny run in which all that resuming restores matters: dropout, a schedule, short steps and a best loss."""
    draw = random.Random(0)
    rows = [{"input_ids": draw.choices(range(32, 64), k=draw.randint(4, 24))} for _ in range(33)]
    return {
        "model": save_tiny_model(folder / "model"),
        "datasets": [{"name": "rows", "dataset_path": write_rows(folder / "rows.jsonl", rows), "eval_size": 4}],
        "cache_dir": folder / "cache",
        "pipeline_stages": 2,
        "micro_batch_size_per_gpu": 2,
        "global_batch_size": 8,
        "epochs": epochs,
        "target_modules": ["q_proj", "up_proj"],
        # bitsandbytes keeps 8-bit state only for tensors of 4,096 values, and Kahan sums are for half precision.
        "lora_rank": 32,
        "lora_weight_dtype": "bfloat16" if optimizer == "adamw_kahan" else "float32",
        "lora_dropout": 0.1,
        "optimizer": {"type": optimizer, "lr": 2e-3},
        "lr_scheduler": "cosine",
        "warmup_steps": 2,
        "eval_before_first_step": True,
        "eval_steps": 2,
        "save_steps": 3,
        "checkpoint_steps": 1,
        "keep_states": 1,
    }


def keys_of(kind: str, config: dict[str, Any]) -> dict[str, Any]:
    """What makes `make_config`'s run one of this kind. It writes the rows again, in the shape that the kind takes."""
    path = config["datasets"][0]["dataset_path"]
    rows = [row["input_ids"] for row in read_rows(path)]
    if kind == "dpo":
        write_rows(path, [{"input_ids": ids, "rejected_input_ids": ids[:2] + ids[:1:-1] + [7]} for ids in rows])
        return {"rl": {"method": "dpo"}, "lora_dropout": None}
    if kind == "grpo":
        rl = {"method": "grpo", "rewards": [f"{rewards.__file__}:evens"], "num_generations": 3, "grpo_beta": 0.1}
        return {"rl": rl, "sampling": {"max_new_tokens": 4}, "lora_dropout": None}
    # Two of these four diverge.
    return {"sweep": {"lora_rank": [8, 32], "optimizer": {"lr": [2e-3, 1e30]}}} if kind == "sweep" else {}


def draw_moments(count: int, seed: int, steps: int, stretch: int = 1) -> list[Moment]:
    """In the run's order, from before its first checkpoint to the middle of its final export.

    The run's steps and saves take `stretch` times as long as those of plain supervised training.
    """
    draw = random.Random(seed)
    moments = [Moment("save", 1, delay=draw.randrange(5))]
    kinds: list[tuple[Phase, int, int]]
    kinds = [("save", 0, 30), ("save", 1, 3), ("step", 0, 40), ("step", 1, 40), ("start", 0, 10)]
    # The margin leaves room for a kill that comes some steps after its cue.
    for step in sorted(draw.sample(range(2, steps - STEPS_PER_EPOCH), count - 2)):
        phase, rank, limit = draw.choices(kinds, weights=[10, 3, 2, 2, 3])[0]
        moments.append(Moment(phase, step, draw.randrange(limit * stretch), rank, takes_all=draw.random() < 0.7))
    return [*moments, Moment("finish", steps, delay=draw.randrange(2, 8))]


def kill_at(moment: Moment, folder: Path, config: dict[str, Any], **options: Any) -> None:
    """Start or resume the run, and return once it has been killed."""
    ranks = start_training(folder, config, RESUME, prepare=partial(_arm, moment), **options)
    wait([ranks.processes[moment.rank].sentinel], TIME_LIMIT)
    if moment.takes_all:
        for process in ranks.processes:
            process.kill()
    statuses, outputs = ranks.wait()
    if statuses[moment.rank] != -signal.SIGKILL:
        raise RuntimeError(f"The run ended with {statuses} before {moment}:\n{''.join(outputs)}")


def _arm(moment: Moment) -> None:
    from lorapipe.saver import Saver

    changes = itertools.count()
    is_armed = False

    def die() -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    def count_change(event: str, arguments: tuple[Any, ...]) -> None:
        is_change = event in FILE_CHANGES or (event == "open" and arguments[2] & os.O_CREAT)
        if is_change and next(changes) == moment.delay:
            die()

    def cued(saver: Saver, *arguments: Any, **options: Any) -> Any:
        nonlocal is_armed
        is_cue = not is_armed and (not arguments or arguments[0].number >= moment.step)
        is_armed |= is_cue
        if is_cue and moment.phase != "step":
            sys.addaudithook(count_change)
        result = method(saver, *arguments, **options)
        if is_cue and moment.phase == "step":
            threading.Timer(moment.delay / 1000, die).start()
        return result

    name = {"start": "__enter__", "finish": "_write_final"}.get(moment.phase, "after_step")
    method = getattr(Saver, name)
    if int(os.environ["RANK"]) == moment.rank:
        setattr(Saver, name, cued)


def differences(run: Run, expected: Run) -> Iterator[str]:
    """All that is not the same to the last bit. `stepN` exports may be more, as an earlier start's are not pruned."""
    folders, expected_folders = (
        {path.name for path in side.folder.iterdir() if path.is_dir()} - {"earlier_starts"} for side in (run, expected)
    )
    yield from (f"{name} is left over" for name in folders - expected_folders if not name.startswith("step"))
    yield from (f"{name} is missing" for name in expected_folders - folders)
    for name in sorted(folders & expected_folders):
        tensors, expected_tensors = run.tensors(name), expected.tensors(name)
        if tensors.keys() != expected_tensors.keys() or not tensors:
            yield f"{name} holds other tensors"
        else:
            yield from (f"{name}: {key}" for key in tensors if not torch.equal(tensors[key], expected_tensors[key]))
    if _logged(run) != _logged(expected):
        yield "metrics.jsonl"
    if _events(run) != _events(expected):
        yield "TensorBoard's events"


def _logged(run: Run) -> list[list[Any]]:
    return [[line.get(tag) for tag in ("step", *METRICS)] for line in run.metrics]


def _events(run: Run) -> list[tuple[int, str, str]]:
    """The values are in hexadecimal, in which a NaN equals itself."""
    events = EventAccumulator(str(run.folder), size_guidance={"scalars": 0})
    with muted("tensorboard"):  # It warns of each restart.
        events.Reload()
    tags = [tag for tag in METRICS if tag in events.Tags()["scalars"]]
    return [(event.step, tag, event.value.hex()) for tag in tags for event in events.Scalars(tag)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kind", choices=["sft", "dpo", "grpo", "sweep"], default="sft")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--optimizer", choices=["adamw", "adamw_kahan", "adamw8bit"], default="adamw")
    args = parser.parse_args()
    if args.kills < 2:
        parser.error("--kills must be at least 2")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        epochs = args.kills // 3 + 3
        steps = epochs * STEPS_PER_EPOCH
        config = make_config(folder, epochs, args.optimizer)
        config |= keys_of(args.kind, config)
        expected = train(folder / "uninterrupted", config)
        inside_a_save = 0
        moments = draw_moments(args.kills, args.seed, steps, stretch=2 if args.kind == "sweep" else 1)
        for number, moment in enumerate(moments, 1):
            kill_at(moment, folder / "killed", config)
            unfinished = [path.name for path in folder.glob("killed/runs/*/.*") if path.is_dir()]
            inside_a_save += bool(unfinished) and moment.phase != "start"
            print(f"{number:3}  {moment}  left: {' '.join(unfinished) or '-'}", flush=True)
        resumed = train(folder / "killed", config, RESUME)
        pairs = [(resumed, expected)]
        if args.kind == "sweep":
            pairs = list(zip(resumed.variants.values(), expected.variants.values(), strict=True))
        found = [f"{own.folder.name}: {each}" for own, whole in pairs for each in differences(own, whole)]
        found += ["a second run folder"] * (len(list(resumed.output_dir.iterdir())) != len(pairs))

    print(f"{args.kills} kills in {steps} steps; {inside_a_save} left a folder half written or half pruned.")
    print("DIFFERENT from the uninterrupted run:" if found else "Bit-identical to the uninterrupted run.")
    for difference in found:
        print(f"  {difference}")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
