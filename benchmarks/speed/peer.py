"""TRL on a job's rows: python peer.py JOB_FILE SETTINGS_JSON. It prints BEGIN and END around the timed work."""

import json
import os
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainerCallback
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

ON_GPU = torch.cuda.is_available()


def announce(line: str) -> None:
    if ON_GPU:
        torch.cuda.synchronize()
    if os.environ.get("RANK", "0") == "0":
        print(f"\n{line}", flush=True)


class Stopwatch(TrainerCallback):
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        announce("BEGIN")
        self._began = time.perf_counter()
        self._curve: list[tuple[float, float]] = []

    def on_log(self, arguments: Any, state: Any, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs and state.is_world_process_zero:
            self._curve.append((time.perf_counter() - self._began, logs["loss"]))
            Path(arguments.output_dir, "curve.json").write_text(json.dumps(self._curve))

    def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        if state.global_step == state.max_steps:
            announce("END")


def lora_settings(job: dict[str, Any], model: Any) -> dict[str, Any]:
    """The same adapters as lorapipe's, where an expert's gate and up matrices share one of twice the rank."""
    rank, attention = job["rank"], ["q_proj", "k_proj", "v_proj", "o_proj"]
    if model.config.model_type != "qwen3_moe":
        return {"r": rank, "lora_alpha": rank, "target_modules": [*attention, "gate_proj", "up_proj", "down_proj"]}
    doubled = {r".*\.experts\.gate_up_proj": 2 * rank}
    return {
        "r": rank,
        "lora_alpha": rank,
        "target_modules": attention,
        "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
        "rank_pattern": doubled,
        "alpha_pattern": dict(doubled),
    }


def load(job: dict[str, Any], settings: dict[str, Any]) -> Any:
    """Takes the settings that are the model's out of the trainer's."""
    dtype = getattr(torch, job["dtype"])
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    model = AutoModelForCausalLM.from_pretrained(
        job["model"],
        dtype=dtype,
        attn_implementation=settings.pop("attention", "sdpa"),
        experts_implementation=settings.pop("experts", None),
        device_map="cuda:0" if ON_GPU else "cpu",
        **({"quantization_config": nf4} if job["nf4"] else {}),
    )
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # That path repacks the weights, and cannot train.
            module.support_avx512bf16_for_cpu = False
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **lora_settings(job, model)))


def main(load_model: Callable[[dict[str, Any], dict[str, Any]], Any]) -> None:
    job_path, settings = Path(sys.argv[1]), json.loads(sys.argv[2])
    job = json.loads(job_path.read_text())
    model, tokenizer = load_model(job, settings), AutoTokenizer.from_pretrained(job["model"])
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    is_dpo = "chosen" in job["timed"][0]
    config_class, trainer_class = (DPOConfig, DPOTrainer) if is_dpo else (SFTConfig, SFTTrainer)
    at_once = settings.get("per_device_train_batch_size", 8) * int(os.environ.get("WORLD_SIZE", 1))

    def train(rows: list[Any], steps: int, callbacks: list[TrainerCallback]) -> float:
        fixed = {
            "output_dir": str(job_path.parent / "peer"),
            "num_train_epochs": 1,
            "gradient_accumulation_steps": -(-len(rows) // (steps * at_once)),
            "train_sampling_strategy": "sequential",
            "learning_rate": job["rate"],
            "lr_scheduler_type": "constant",
            "max_length": None,
            "bf16": job["dtype"] == "bfloat16",
            "use_cpu": not ON_GPU,
            "logging_steps": 1,  # As lorapipe does. Its loss would otherwise be the first process's alone.
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        if settings.get("precompute_ref_log_probs"):  # It does that while it is being built.
            announce("BEGIN")
        arguments, dataset = config_class(**fixed | settings), Dataset.from_list(rows)
        trainer = trainer_class(model, args=arguments, train_dataset=dataset, processing_class=tokenizer)
        for callback in callbacks:
            trainer.add_callback(callback)
        return trainer.train().training_loss

    if ON_GPU or settings.get("torch_compile"):
        # A new shape may compile or tune a kernel again. So it rehearses the timed work itself, and then starts over.
        initial = [parameter.detach().to("cpu", copy=True) for parameter in adapters]
        train(job["timed"], job["steps"], [])
        for parameter, weight in zip(adapters, initial, strict=True):
            parameter.data.copy_(weight)
    elif job["warm_up"]:
        longest_first = sorted(job["warm_up"], key=lambda row: -len(row["input_ids"]))
        train(longest_first[: max(2, at_once)], 1, [])
    loss = train(job["timed"], job["steps"], [Stopwatch()])
    peak = torch.cuda.max_memory_allocated() if ON_GPU else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    result = {"loss": loss, "peak_gib": peak / 2**30, "trained_parameters": sum(each.numel() for each in adapters)}
    announce(f"RESULT {json.dumps(result)}")


if __name__ == "__main__":
    main(load)
