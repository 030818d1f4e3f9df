"""Plan QLoRA on Llama 3 70B at 4,096 tokens for several sets of GPUs, and time the command. No weights are needed.

    python -m benchmarks.plan_70b

The settings are those of qlora-pipe's example config, whose comments give the published peaks.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tests.planner.models import LLAMA_3_70B, dataset_of, save_shape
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


def main() -> None:
    columns = ["GPUs", "Keys", "Layers", "Peak by stage", *PARTS, "Host", "Fits", "Seconds to plan"]
    print("Predictions in GiB. The parts are those of the stage with the highest peak.\n")
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = SETTINGS | {
            "model": save_shape(folder / "model", **LLAMA_3_70B),
            "datasets": [dataset_of(folder / "rows.jsonl", [4096] * 64)],
            "output_dir": folder / "runs",
            "cache_dir": folder / "cache",
        }
        for gpus, keys in CASES:
            path = write_config(folder / "config.toml", config | keys | {"pipeline_stages": gpus.count(",") + 1})
            command = [sys.executable, "-m", "lorapipe", "plan", "--config", str(path), "--gpus", gpus, "--json"]
            started = time.perf_counter()
            result = subprocess.run(command, capture_output=True, text=True, timeout=600)
            seconds = time.perf_counter() - started
            if not result.stdout:
                sys.exit(result.stderr)
            plan = json.loads(result.stdout)
            highest = max(plan["stages"], key=lambda stage: stage["peak_gib"])
            cells = [
                gpus,
                ", ".join(f"{key} = {json.dumps(value)}" for key, value in keys.items()),
                ", ".join(str(stage["layers"]) for stage in plan["stages"]),
                ", ".join(f"{stage['peak_gib']:.1f}" for stage in plan["stages"]),
                *(f"{highest[f'{part}_gib']:.2f}" for part in PARTS),
                f"{plan['host_gib']:.1f}",
                "yes" if plan["fits"] else "no",
                f"{seconds:.1f}",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
