"""How much longer a step takes with 128 experts than with 8, when each token uses four of them either way.

The model is so small that the time goes into calling kernels, as it does with real experts on a GPU.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch

from lorapipe.engine.optim.optimizers import make_optimizer
from tests.support.in_process import WholeModel, make_config
from tests.support.tiny import VOCAB_SIZE, save_tiny_model

FEW, MANY = 8, 128
TARGET = 2.2
SHAPE = {"hidden_size": 32, "head_dim": 8, "moe_intermediate_size": 32, "num_experts_per_tok": 4}
RANK, ROWS, ROW_TOKENS = 8, 4, 128
WARM_UP_STEPS = 3


def make_step(folder: Path, expert_count: int) -> Callable[[], None]:
    whole = WholeModel(save_tiny_model(folder, "qwen3_moe", num_experts=expert_count, **SHAPE), lora_rank=RANK)
    optimizer = make_optimizer(whole.parameters, make_config(folder))
    ids = torch.randint(VOCAB_SIZE, (ROWS, ROW_TOKENS), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "labels": row} for row in ids.tolist()]
    parameters = list(whole.parameters.values())

    def step() -> None:
        whole.losses(rows).mean().backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.expert_count", description=__doc__)
    parser.add_argument("--steps", type=int, default=50, help="that are timed for each model")
    args = parser.parse_args()
    torch.set_num_threads(1)
    seconds: dict[int, list[float]] = {FEW: [], MANY: []}
    with tempfile.TemporaryDirectory() as scratch:
        steps = {count: make_step(Path(scratch) / str(count), count) for count in seconds}
        for _ in range(WARM_UP_STEPS + args.steps):
            for count, step in steps.items():
                started = time.perf_counter()
                step()
                seconds[count].append(time.perf_counter() - started)
    timed = {count: each[WARM_UP_STEPS:] for count, each in seconds.items()}
    for count, each in timed.items():
        print(
            f"{count} experts: {1000 * median(each):.1f} ms a step ({1000 * min(each):.1f} to {1000 * max(each):.1f})"
        )
    ratio = median(timed[MANY]) / median(timed[FEW])
    print(f"The ratio is {ratio:.2f}, which {'meets' if ratio <= TARGET else 'misses'} the target of at most {TARGET}.")


if __name__ == "__main__":
    main()
