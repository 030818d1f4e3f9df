"""Plan large models for several sets of GPUs, and time the command. No weights are needed.

    python -m benchmarks.plans llama|long|experts

`llama` is QLoRA on Llama 3 70B at 4,096 tokens, with the settings of qlora-pipe's example config, whose comments give
the published peaks. `long` is QLoRA on Llama 3.1 8B at 131,072 tokens. `experts` is the examples for gpt-oss-120b and
Qwen4, each on a first start and on a later one.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.checkpoint import LLAMA_8B
from tests.planner.models import LLAMA_3_70B, MIXTURES, dataset_of, save_shape
from tests.support.runs import write_config

SETTINGS = {
    "lora_rank": 64,
    "lora_dropout": 0.05,
    "lora_weight_dtype": "bfloat16",
    "load_in_4bit": True,
    "optimizer": {"type": "adamw_kahan"},
    "gradient_accumulation_steps": 16,
    "pipeline_schedule": "1f1b",
}
RECOMPUTED, OFFLOADED = {"activation_checkpointing": True}, {"activation_checkpointing": "cpu"}
CASES: list[tuple[str, dict[str, Any]]] = [
    ("24,24,24,24", RECOMPUTED),
    ("24,24,24,24", OFFLOADED),
    ("24,24", RECOMPUTED),
    ("24,24", OFFLOADED),
    ("24,24", OFFLOADED | {"offload_mlp_to_cpu": True}),
    ("24,24,24,16", RECOMPUTED),
    ("24,24,24,16", OFFLOADED),
]
PARTS = "weights", "adapters", "gradients", "optimizer", "activations", "workspace", "head"


Case = tuple[str, str, dict[str, Any]]
"""A name, the GPUs and the config."""


def llama(folder: Path) -> Iterator[Case]:
    config = SETTINGS | {
        "model": save_shape(folder / "model", **LLAMA_3_70B),
        "datasets": [dataset_of(folder / "rows.jsonl", [4096] * 64)],
    }
    for gpus, keys in CASES:
        name = ", ".join(f"{key} = {json.dumps(value)}" for key, value in keys.items())
        yield name, gpus, config | keys | {"pipeline_stages": gpus.count(",") + 1}


def long(folder: Path) -> Iterator[Case]:
    model, rows = save_shape(folder / "model", **LLAMA_8B), dataset_of(folder / "rows.jsonl", [131_072] * 2)
    config = {"model": model, "datasets": [rows | {"sequence_len": 131_072}], "load_in_4bit": True}
    yield "131,072 tokens", "24", config | OFFLOADED


def experts(folder: Path) -> Iterator[Case]:
    for name in ("gpt_oss", "qwen4_moe"):
        config = tomllib.loads((Path(__file__).parents[1] / "examples" / f"{name}.toml").read_text())
        config["model"] = save_shape(folder / name, **MIXTURES[config["model"]])
        config["datasets"] = [dataset_of(folder / "rows.jsonl", [2048] * 8 + [700, 1200, 300, 1900] * 16)]
        for start in ("first", "later"):
            yield f"{name}, {start} start", "24,24,24,24", config


def plan_row(folder: Path, name: str, gpus: str, config: dict[str, Any]) -> list[str]:
    path = write_config(folder / "config.toml", config | {"output_dir": folder / "runs", "cache_dir": folder / "cache"})
    command = [sys.executable, "-m", "lorapipe", "plan", "--config", str(path), "--gpus", gpus, "--json"]
    started = time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    seconds = time.perf_counter() - started
    if not result.stdout:
        sys.exit(result.stderr)
    plan = json.loads(result.stdout)
    highest = max(plan["stages"], key=lambda stage: stage["peak_gib"])
    return [
        gpus,
        name,
        ", ".join(str(stage["layers"]) for stage in plan["stages"]),
        ", ".join(f"{stage['peak_gib']:.1f}" for stage in plan["stages"]),
        *(f"{highest[f'{part}_gib']:.2f}" for part in PARTS),
        f"{plan['host_gib']:.1f}",
        "yes" if plan["fits"] else "no",
        f"{seconds:.1f}",
    ]


def main() -> None:
    sets = {"llama": llama, "long": long, "experts": experts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", choices=sets)
    cases = sets[parser.parse_args().models]
    columns = ["GPUs", "Case", "Layers", "Peak by stage", *PARTS, "Host", "Fits", "Seconds to plan"]
    print("Predictions in GiB. The parts are those of the stage with the highest peak.\n")
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    with tempfile.TemporaryDirectory() as folder:
        for case in cases(Path(folder)):
            print(f"| {' | '.join(plan_row(Path(folder), *case))} |", flush=True)


if __name__ == "__main__":
    main()
