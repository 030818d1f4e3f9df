"""The share of a step that goes into logging every metric, timed directly.

python -m benchmarks.metrics_cost [--data FOLDER]
"""

import argparse
import cProfile
import inspect
import tempfile
from pathlib import Path

import torch

from benchmarks.speed.cases import chat
from lorapipe.cli import main
from lorapipe.models.lora.norms import cap_adapter_norms
from lorapipe.models.ops import head
from lorapipe.reporting import Reporter
from lorapipe.trainer.metrics import MetricsReducer
from lorapipe.trainer.step import TrainStep, take_steps

LOGGING = (head._statistics, MetricsReducer.reduce, cap_adapter_norms, TrainStep._add_rank_reports, Reporter.train_step)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder that docs/benchmarks.md describes")
    data = parser.parse_args().data
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, cProfile.Profile() as profile:
        main(["train", "--config", str(chat(Path(scratch), data).job.config_path), "--ranks", "1"])
    by_code = {entry.code: entry.totaltime for entry in profile.getstats()}
    seconds = {function: by_code[inspect.unwrap(function).__code__] for function in (*LOGGING, take_steps)}
    step = seconds[take_steps] + seconds[Reporter.train_step]
    for function in LOGGING:
        print(f"{function.__qualname__}: {seconds[function] / step:.2%}")
    print(f"All logging: {sum(seconds[function] for function in LOGGING) / step:.2%} of the step")
