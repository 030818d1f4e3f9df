"""A simulation of both schedules on 2, 4 and 8 stages from measured layer times, checked by real runs on two.

python -m benchmarks.schedules
"""

import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, replace
from itertools import pairwise, product
from pathlib import Path
from statistics import fmean, median

import torch

from benchmarks.speed.cases import MODEL
from benchmarks.speed.contenders import Lorapipe
from benchmarks.speed.job import RANK, Job
from lorapipe.config import load_config
from lorapipe.core.layout import Layout, Schedule
from lorapipe.dataloader import load_tokenizer, prepare_data
from lorapipe.distributed.ranks import Ranks
from lorapipe.planner import Device, Hardware, Planner
from lorapipe.planner.simulation import Simulation, simulate
from tests.support.in_process import WholeModel

MICRO_BATCHES, TOKENS, REPETITIONS = 16, 128, 3
SCHEDULES: tuple[Schedule, ...] = ("1f1b", "dualpipev")

LayerSeconds = tuple[list[float], list[float]]
"""Forward and backward, for each pipeline layer."""


def layer_seconds(whole: WholeModel, job: Job) -> LayerSeconds:
    """The median over some micro-batches, with the statistics that a logged step takes."""
    forward, backward = [], []
    for micro_batch in job.timed_steps[0].micro_batches[:7]:
        batch, activations, passes = whole.batch(replace(micro_batch, wants_statistics=True)), (), []
        for index, layer in enumerate(whole.layers):
            inputs = tuple(tensor.detach().requires_grad_(index > 1) for tensor in activations)
            started = time.perf_counter()
            activations = whole.runner(layer, index, inputs, batch)
            passes.append((getattr(activations, "log_probs", None), activations, time.perf_counter() - started))
        forward.append([seconds for *_, seconds in passes])
        backward.append([])
        for log_probs, outputs, _ in passes:
            output = outputs[0] if log_probs is None else log_probs
            started = time.perf_counter()
            if output.requires_grad:
                output.backward(torch.ones_like(output))
            backward[-1].append(time.perf_counter() - started)
    return list(map(median, zip(*forward, strict=True))), list(map(median, zip(*backward, strict=True)))


def planned_layout(job: Job, stages: int, schedule: Schedule) -> Layout:
    overrides = [f"pipeline_stages={stages}", f"pipeline_schedule='{schedule}'"]
    config, _ = load_config(job.config_path, overrides=overrides)
    hardware = Hardware((Device.of(torch.device("cpu"), 1),) * stages)
    return Planner(prepare_data(config, load_tokenizer(config), Ranks()), hardware).plan(config).layout


def simulated(layout: Layout, times: LayerSeconds) -> Simulation:
    forward, backward = ([sum(seconds[start:stop]) for start, stop in pairwise(layout.bounds)] for seconds in times)
    return simulate(layout.schedule, forward, backward, MICRO_BATCHES)


def summary(steps: Sequence[tuple[float, Sequence[float]]]) -> str:
    """Two cells from each repetition's seconds and idle shares."""
    seconds, idle = [step[0] for step in steps], [fmean(step[1]) for step in steps]
    return f"{median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f}) | {median(idle):.1%}"


def main(folder: Path) -> None:
    torch.set_num_threads(1)
    draw = random.Random(0)
    rows = [{"input_ids": draw.choices(range(1000), k=TOKENS)} for _ in range(2 * MICRO_BATCHES)]
    job = Job(folder, MODEL, rows, {"gradient_accumulation_steps": MICRO_BATCHES}, steps=2)
    whole = WholeModel(MODEL, lora_rank=RANK)
    timings, measured = [], defaultdict(list)
    for _ in range(REPETITIONS):
        timings.append(layer_seconds(whole, job))
        for schedule in SCHEDULES:
            result = Lorapipe(schedule, {"pipeline_stages": 2, "pipeline_schedule": schedule}, ranks=2).run(job)
            measured[2, schedule].append((result.seconds, result.idle_shares))

    print(f"One stage would take {MICRO_BATCHES * median(sum(map(sum, times)) for times in timings):.1f} s a step.\n")
    print("| Stages | Schedule | Layers | Simulated step, s | Idle | Measured step, s | Idle |\n" + "|---" * 7 + "|")
    for stages, schedule in product((2, 4, 8), SCHEDULES):
        layout = planned_layout(job, stages, schedule)
        played = summary([astuple(simulated(layout, times)) for times in timings])
        real = summary(measured[stages, schedule]) if stages == 2 else "|"
        print(f"| {stages} | {schedule} | {' '.join(map(str, layout.stage_layers))} | {played} | {real} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
