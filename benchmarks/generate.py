"""How fast replies are written, against stock `generate` with PEFT. Run nothing else meanwhile.

    python -m benchmarks.generate [--data FOLDER] [--runs 3] [--only batch single]

The exit status is 0 only if every figure meets its target.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.data import MODEL

PROMPTS, NEW_TOKENS, BATCH_SIZES = 64, 64, (16, 32)
TIME_LIMIT = 600
Replies = list[list[int]]


def questions(data: Path | None) -> list[str]:
    if data:
        lines = (data / "gsm8k_test.jsonl").read_text().splitlines()
        return [json.loads(line)["question"] for line in lines[:PROMPTS]]
    draw, words = random.Random(0), ("Sam", "buys", "12", "apples", "and", "sells", "half", "of", "them", "each", "day")
    return [" ".join(draw.choices(words, k=draw.randint(25, 90))) + ". How many are left?" for _ in range(PROMPTS)]


def save_adapter(folder: Path) -> None:
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=2e-3)
    model.save_pretrained(folder)


class Stock:
    """Its prompts are sorted by length, which spares it most of its padding."""

    def __init__(self, adapter: Path, asked: list[str]) -> None:
        self.model = PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), adapter
        )
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
        chats = [[{"role": "user", "content": question}] for question in asked]
        self.prompts = self.tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]

    def time(self, batch_size: int) -> tuple[float, Replies]:
        order = sorted(range(len(self.prompts)), key=lambda row: len(self.prompts[row]))
        replies, began, stop = {}, time.perf_counter(), self.tokenizer.eos_token_id
        for start in range(0, len(order), batch_size):
            rows = order[start : start + batch_size]
            batch = self.tokenizer.pad({"input_ids": [self.prompts[row] for row in rows]}, return_tensors="pt")
            output = self.model.generate(**batch, max_new_tokens=NEW_TOKENS, do_sample=False)
            for row, ids in zip(rows, output[:, batch["input_ids"].shape[1] :].tolist(), strict=True):
                replies[row] = ids[: ids.index(stop) + 1] if stop in ids else ids
        return time.perf_counter() - began, [replies[row] for row in sorted(replies)]


def time_lorapipe(folder: Path, cores: list[int]) -> tuple[float, Replies]:
    """One stage a core. The time is the one that the command reports, from the loaded model to the last reply."""
    keys = {"pipeline_stages": len(cores), "sampling.temperature": 0, "sampling.max_new_tokens": NEW_TOKENS}
    files = {"adapter": folder / "adapter", "prompts": folder / "prompts.jsonl", "output": folder / "replies.jsonl"}
    flags = [*(f"--{name}={path}" for name, path in files.items()), *(f"--set={k}={v}" for k, v in keys.items())]
    command = ["taskset", "-c", ",".join(map(str, cores)), sys.executable, "-m", "lorapipe", "generate", *flags]
    on_cpu = os.environ | {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
    output = subprocess.check_output(command, env=on_cpu, text=True, timeout=TIME_LIMIT)
    (seconds,) = re.findall(r"tokens took ([\d.]+) s", output)
    return float(seconds), [json.loads(line)["completion_ids"] for line in files["output"].read_text().splitlines()]


def compare_batches(folder: Path, asked: list[str], runs: int, cores: list[int]) -> bool:
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": question}) + "\n" for question in asked))
    stock, results = Stock(folder / "adapter", asked), dict[str, list[tuple[float, Replies]]]()
    for _ in range(runs):
        for size in BATCH_SIZES:
            results.setdefault(f"stock, batches of {size}", []).append(stock.time(size))
        results.setdefault("lorapipe, one stage", []).append(time_lorapipe(folder, cores[:1]))
        results.setdefault("lorapipe, two stages", []).append(time_lorapipe(folder, cores[:2]))

    expected, medians = next(iter(results.values()))[0][1], []
    print("| Who | Seconds | Tokens/s | Replies equal to the first row's |\n|---|---|---|---|")
    for name, timed in results.items():
        times, replies = [seconds for seconds, _ in timed], timed[0][1]
        medians.append(median(times))
        same = sum(one == other for one, other in zip(replies, expected, strict=True))
        speed = sum(map(len, replies)) / medians[-1]
        print(f"| {name} | {medians[-1]:.1f} ({min(times):.1f} to {max(times):.1f}) | {speed:.1f} | {same} |")
    *stocks, one, two = medians
    print(f"One stage is {min(stocks) / one:.2f}x stock at its best; two stages are {one / two:.2f}x one.")
    return min(stocks) / one >= 1.2 and one / two >= 1.5


def compare_tokens(adapter: Path, question: str) -> bool:
    """One reply that no token stops. Each figure is the median of the nine tokens around it."""
    from dataclasses import replace

    from lorapipe.config.inference import load_inference_config
    from lorapipe.dataloader import read_prompts
    from lorapipe.distributed.context import join_run
    from lorapipe.generation import Reply
    from lorapipe.inference.build import load_decoders, prepare_configs

    config = load_inference_config(None, [adapter], ["sampling.max_new_tokens=505"], scores=False)
    with join_run(TIME_LIMIT) as context:
        configs, tokenizer = prepare_configs(config, [adapter], context)
        prompt = replace(read_prompts(configs[0], tokenizer, [question])[0], stop_ids=frozenset())
        (decoder,) = load_decoders(configs, tokenizer, [prompt], context)
        times = [time.perf_counter() for _ in decoder.stream([Reply(prompt, tokenizer, seed=0, row=0)], bool)]
    gaps = [after - before for before, after in pairwise(times)]
    early, late = (median(gaps[token - 6 : token + 3]) for token in (10, 500))
    print(f"Token 10 takes {1000 * early:.0f} ms and token 500 {1000 * late:.0f} ms: {late / early:.2f}x.")
    return late <= 1.5 * early


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="the folder with gsm8k_test.jsonl; default: generated questions")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=("batch", "single"), default=["batch", "single"])
    args = parser.parse_args()
    cores, asked, passed = sorted(os.sched_getaffinity(0)), questions(args.data), True
    os.environ["DS_ACCELERATOR"] = "cpu"
    os.sched_setaffinity(0, cores[:1])
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        save_adapter(folder / "adapter")
        if "batch" in args.only:
            passed &= compare_batches(folder, asked, args.runs, cores)
        if "single" in args.only:
            passed &= compare_tokens(folder / "adapter", asked[0])
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
