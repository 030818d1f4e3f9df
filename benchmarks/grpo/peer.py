"""One GRPO step of TRL: python -m benchmarks.grpo.peer FOLDER SETTINGS_JSON. It prints BEGIN and END around it."""

import json
import resource
import sys
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.grpo.rewards import token_sum


class Stopwatch(TrainerCallback):
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        print("\nBEGIN", flush=True)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        print("\nEND", flush=True)


def main() -> None:
    folder, settings = Path(sys.argv[1]), json.loads(sys.argv[2])
    job = json.loads((folder / "job.json").read_text())
    attention = settings.pop("attention", "sdpa")
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32, attn_implementation=attention)
    fixed = {
        "num_generations": job["group_size"],
        "gradient_accumulation_steps": job["group_size"] * len(job["rows"]) // settings["per_device_train_batch_size"],
        "max_completion_length": job["new_tokens"],
        "generation_kwargs": {"min_new_tokens": job["new_tokens"]},
        "gradient_checkpointing": False,
        "max_steps": 1,
        "logging_steps": 1,
        "bf16": False,
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    trainer = GRPOTrainer(
        model,
        reward_funcs=token_sum,
        args=GRPOConfig(str(folder / "peer"), **fixed | settings),
        train_dataset=Dataset.from_list(job["rows"]),
        peft_config=LoraConfig(r=16, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Stopwatch()],
    )
    trainer.train()
    length, peak = trainer.state.log_history[0]["completions/mean_length"], resource.getrusage(resource.RUSAGE_SELF)
    print("RESULT", json.dumps([length, peak.ru_maxrss / 2**20]))


if __name__ == "__main__":
    main()
