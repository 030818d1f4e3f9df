"""Whether real models learn: python -m benchmarks.quality CASE --data FOLDER"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from benchmarks.speed.cases import MODEL, short_pairs
from tests.support.oracle import load_model, token_losses
from tests.support.runs import Run, write_config, write_rows

TIME_LIMIT = 3600
COLUMNS = {"prompt": "question", "completion": "answer"}


def lorapipe(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "lorapipe", *map(str, arguments)], check=True, timeout=TIME_LIMIT)


def train(folder: Path, config: dict[str, Any]) -> Run:
    config = {"output_dir": folder / "runs", "cache_dir": folder / "cache", "save_every_n_epochs": 0, **config}
    lorapipe("train", "--config", write_config(folder / "config.toml", config))
    return Run(folder / "runs", [], [])


def gsm8k(data: Path, model: str, train_rows: int, test_rows: int) -> dict[str, Any]:
    test = {"name": "test", "dataset_path": data / "gsm8k_test.jsonl", "columns": COLUMNS, "max_rows": test_rows}
    return {
        "model": model,
        "datasets": [{"dataset_path": data / "gsm8k_train.jsonl", "columns": COLUMNS, "max_rows": train_rows}],
        "eval_datasets": [test],
        "micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "optimizer": {"lr": 1e-3},
    }


def stock_loss(model: Any, tokenizer: Any, data: Path, test_rows: int) -> float:
    """On each answer and its stop token, with nothing of lorapipe's."""
    rows = []
    for line in (data / "gsm8k_test.jsonl").read_text().splitlines()[:test_rows]:
        problem = json.loads(line)
        question = [{"role": "user", "content": problem["question"]}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=False)
        reply = tokenizer.encode(problem["answer"] + tokenizer.eos_token)
        rows.append({"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply})
    with torch.no_grad():
        return token_losses(model, rows).mean().item()


def held_out(folder: Path, data: Path) -> None:
    run = train(folder, gsm8k(data, MODEL, 40, 12) | {"pipeline_stages": 2, "eval_before_first_step": True})
    before, after = run.series("eval/test/loss")
    stock = stock_loss(load_model(MODEL, run.folder / "final"), AutoTokenizer.from_pretrained(MODEL), data, 12)
    print(f"Held-out loss {before:.6f} to {after:.6f}, {1 - after / before:.1%} less. Stock PEFT gives {stock:.6f}.")


def quantizers(folder: Path, data: Path) -> None:
    config = gsm8k(data, "HuggingFaceTB/SmolLM2-360M-Instruct", 40, 8) | {"eval_before_first_step": True}
    tables = {"plain": None, "nf4": {"bnb": {}}, "HQQ 4-bit": {"hqq": {}}}
    runs = {name: train(folder / name, config | {"quantization": table}) for name, table in tables.items()}
    for name, run in runs.items():
        print("{}: held-out loss {:.4f} to {:.4f}".format(name, *run.series("eval/test/loss")))


def fp8(folder: Path, data: Path) -> None:
    config = gsm8k(data, MODEL, 40, 12) | {"pipeline_stages": 2}
    runs = [train(folder / str(on), config | {"fp8_matmul": on}) for on in (False, True)]
    plain, rounded = (run.series("eval/test/loss")[-1] for run in runs)
    print(f"Held-out loss {plain:.6f}, and {rounded:.6f} after training in FP8: {rounded / plain - 1:+.2%}")
    stock = stock_loss(load_model(MODEL, runs[1].folder / "final"), AutoTokenizer.from_pretrained(MODEL), data, 12)
    print(f"Stock PEFT gives the latter's export {stock:.6f}.")


def other_families(folder: Path, data: Path) -> None:
    problems = [json.loads(line) for line in (data / "gsm8k_train.jsonl").read_text().splitlines()[:16]]
    for model in ("distilbert/distilgpt2", "allenai/OLMo-2-0425-1B-Instruct"):
        tokenizer = AutoTokenizer.from_pretrained(model)
        texts = [f"Question: {problem['question']}\nAnswer: {problem['answer']}" for problem in problems]
        rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts)["input_ids"]]
        config = {
            "model": model,
            "datasets": [{"dataset_path": write_rows(folder / "train.jsonl", rows[4:])}],
            "eval_datasets": [{"name": "test", "dataset_path": write_rows(folder / "test.jsonl", rows[:4])}],
            "pipeline_stages": 2,
            "gradient_accumulation_steps": 3,
            "eval_before_first_step": True,
            "optimizer": {"lr": 3e-4},
        }
        before, after = train(folder / model, config).series("eval/test/loss")
        with torch.no_grad():
            stock = token_losses(load_model(model), rows[:4]).mean().item()
        print(f"{model}: held-out loss {before:.6f} to {after:.6f}. Stock Transformers starts at {stock:.6f}.")


def dpo(folder: Path, data: Path) -> None:
    pairs = {"dataset_path": write_rows(folder / "pairs.jsonl", short_pairs(data))}
    config = {"model": MODEL, "datasets": [pairs], "rl": {"method": "dpo"}, "gradient_accumulation_steps": 12}
    run = train(folder, config | {"epochs": 2, "optimizer": {"lr": 1e-4}})
    for tag in ("loss", "reward_margin", "reward_accuracy"):
        print(f"{tag} by epoch:", ", ".join(f"{value:.4f}" for value in run.series(f"train/{tag}")))


CASES = {"held-out": held_out, "quantizers": quantizers, "fp8": fp8, "other-families": other_families, "dpo": dpo}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--data", type=Path, required=True, help="the folder that docs/benchmarks.md describes")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        CASES[args.case](Path(scratch), args.data.resolve())
