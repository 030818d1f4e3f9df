"""A simulation of both schedules on 2, 4 and 8 stages from measured layer times, checked by real runs on two.

python -m benchmarks.schedules
"""

import random
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch

from benchmarks.speed.cases import MODEL
from benchmarks.speed.contenders import Lorapipe
from benchmarks.speed.job import RANK, Job
from lorapipe.collation import collate
from lorapipe.config import load_config
from lorapipe.dataloader import load_tokenizer, prepare_data
from lorapipe.layout import Layout, Schedule
from lorapipe.planner import Card, Hardware, Planner
from lorapipe.planner.simulation import simulate
from lorapipe.ranks import Ranks
from tests.support.in_process import WholeModel

MICRO_BATCHES, TOKENS = 16, 128
SCHEDULES: tuple[Schedule, ...] = ("1f1b", "dualpipev")


def layer_seconds(job: Job) -> tuple[list[float], list[float]]:
    """Forward and backward, for each pipeline layer: the median over a step's micro-batches."""
    whole, forward, backward = WholeModel(MODEL, lora_rank=RANK), [], []
    for micro_batch in job.timed_steps[0].micro_batches[:7]:
        batch, activations, passes = collate(micro_batch, torch.device("cpu")), (), []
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
    hardware = Hardware((Card.of(torch.device("cpu"), 1),) * stages)
    return Planner(prepare_data(config, load_tokenizer(config), Ranks()), hardware).plan(config).layout


def main(folder: Path) -> None:
    torch.set_num_threads(1)
    draw = random.Random(0)
    rows = [{"input_ids": draw.choices(range(1000), k=TOKENS)} for _ in range(2 * MICRO_BATCHES)]
    job = Job(folder, MODEL, rows, {"gradient_accumulation_steps": MICRO_BATCHES}, steps=2)
    times = layer_seconds(job)
    print(f"One stage would take {MICRO_BATCHES * sum(map(sum, times)):.2f} s a step.\n")
    print("| Stages | Schedule | Simulated step, s | Simulated idle share | Measured step, s |\n|---|---|---|---|---|")
    for stages in (2, 4, 8):
        for schedule in SCHEDULES:
            chunks = list(pairwise(planned_layout(job, stages, schedule).bounds))
            forward, backward = ([sum(seconds[start:stop]) for start, stop in chunks] for seconds in times)
            simulated, measured = simulate(schedule, forward, backward, MICRO_BATCHES), ""
            if stages == 2:
                real = Lorapipe(schedule, {"pipeline_stages": 2, "pipeline_schedule": schedule}, ranks=2)
                measured = f"{real.run(job).seconds:.2f}"
            idle = sum(simulated.idle_shares) / stages
            print(f"| {stages} | {schedule} | {simulated.step_seconds:.2f} | {idle:.1%} | {measured} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
