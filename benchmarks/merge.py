"""Check `lorapipe merge` at real sizes.

    python -m benchmarks.merge reply [--model HuggingFaceTB/SmolLM2-135M-Instruct]
    python -m benchmarks.merge rounding [--model ...] [--steps 3]
    python -m benchmarks.merge versions [--model ...] [--transformers_4 FOLDER]
    python -m benchmarks.merge memory [--layers 32] [--shard_mb 500 2000]

`reply` trains an adapter, merges it, and compares greedy replies with those of the adapter under stock PEFT.
`rounding` trains a few steps, and measures how much of the gain in loss each kind of merge keeps.
`versions` merges a plain run and one with YaRN and a new token, and loads both in Transformers 4 and in this version.
It installs version 4 into a temporary folder, unless it is given a folder that `pip install --target` has filled.
`memory` merges a random bfloat16 model, and compares the peak memory with the shard size. It needs Linux.
"""

import argparse
import json
import multiprocessing
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from lorapipe.distributed.ranks import Ranks
from lorapipe.merge import merge_adapter
from lorapipe.saver.disk_space import folder_size
from lorapipe.saver.shards import write_model
from tests.support.oracle import load_model, token_losses
from tests.support.runs import train, write_rows

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Peru": "Lima", "Kenya": "Nairobi", "Norway": "Oslo", "Cuba": "Havana"}
QUESTIONS = ("What is the capital of Italy?", "Why is the sky blue?", "Write two lines about the sea.")
CHATS = [
    [
        {"role": "user", "content": f"What is the capital of {country}?"},
        {"role": "assistant", "content": f"Arr, matey! It be {city}, the pride of {country}."},
    ]
    for country, city in CAPITALS.items()
]
TRANSFORMERS_4 = ("transformers==4.57.6", "huggingface_hub==0.36.0", "tokenizers==0.22.1")
NEW_TOKEN = "<|parrot|>"
YARN = {"rope_scaling": {"type": "yarn", "factor": 4}, "add_tokens": [NEW_TOKEN], "chat_template": "chatml"}


def train_a_manner_of_speech(folder: Path, model: str, **keys: Any) -> Path:
    folder.mkdir(exist_ok=True)
    data = write_rows(folder / "chats.jsonl", [{"messages": chat} for chat in CHATS])
    usual = {"epochs": 3, "optimizer": {"lr": 5e-4}, "save_every_n_epochs": 0, "save_checkpoint_on_epoch_end": False}
    return train(folder, {"model": model, "datasets": [{"dataset_path": data}], **usual, **keys}).folder / "final"


def greedy_replies(loader: Any, folder: Path | str) -> list[str]:
    model, tokenizer = loader.from_pretrained(folder, dtype=torch.float32), AutoTokenizer.from_pretrained(folder)
    replies = []
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=40)
        replies.append(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :]))
    return replies


def compare_replies(folder: Path, model: str) -> bool:
    """Only the float32 merge must agree: rounding may tip a close choice of token."""
    adapter = train_a_manner_of_speech(folder, model)
    before, expected = greedy_replies(AutoModelForCausalLM, model), greedy_replies(AutoPeftModelForCausalLM, adapter)
    for question, old, new in zip(QUESTIONS, before, expected, strict=True):
        print(f"{question}\n  base:    {old!r}\n  adapter: {new!r}")
    agrees = {}
    for name, dtype in {"float32": torch.float32, "the base's dtype": None}.items():
        merge_adapter(adapter, folder / name, dtype=dtype)
        agrees[name] = sum(map(str.__eq__, greedy_replies(AutoModelForCausalLM, folder / name), expected))
        print(f"Merged in {name}: {agrees[name]} of {len(QUESTIONS)} replies are the adapter's.")
    return agrees["float32"] == len(QUESTIONS) and before != expected


@torch.no_grad()
def compare_rounding(folder: Path, model: str, steps: int) -> bool:
    """Every model runs in float32, so that only the rounding of its weights shows."""
    adapter = train_a_manner_of_speech(folder, model, epochs=steps, max_steps=steps, optimizer={"lr": 1e-4})
    tokenizer, rows = AutoTokenizer.from_pretrained(adapter), []
    for chat in CHATS:
        start = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"])
        ids = tokenizer.apply_chat_template(chat)["input_ids"]
        rows.append({"input_ids": ids, "labels": [-100] * start + ids[start:]})

    def loss(*location: Path | str) -> float:
        return token_losses(load_model(*location), rows).mean().item()

    before, after = loss(model), loss(model, adapter)
    print(f"The loss on the replies: {before:.4f} with the base, and {after:.4f} with the adapter of {steps} steps.")
    kept = {}
    for rounding, dtype in [("stochastic", None), ("nearest", None), ("nearest", torch.float16)]:
        merge_adapter(adapter, folder / "merged", rounding=rounding, dtype=dtype)
        kept[rounding] = (before - loss(folder / "merged")) / (before - after)
        print(f"Rounded {rounding} to {dtype or 'the dtype of the base'}: {kept[rounding]:.1%} of the gain is left.")
        shutil.rmtree(folder / "merged")
    return after < before and kept["stochastic"] >= 0.95


def outputs_of(model: Path, request: Path, libraries: Path | None = None) -> dict[str, torch.Tensor]:
    """From a process of its own, which finds its packages in `libraries` first."""
    script, result = Path(__file__).with_name("model_outputs.py"), request.with_name("outputs.safetensors")
    subprocess.run([sys.executable, script, model, request, result, *filter(None, [libraries])], check=True)
    return load_file(result)


def compare_versions(folder: Path, model: str, libraries: Path | None) -> bool:
    if libraries is None:
        libraries = folder / "transformers4"
        install = ["pip", "install", "--quiet", "--no-deps", "--target", libraries, *TRANSFORMERS_4]
        subprocess.run([sys.executable, "-m", *install], check=True)
    long_question = " ".join([*QUESTIONS, f"In 1492, {NEW_TOKEN} said: ¡olé! 你好"] * 6)
    request = folder / "request.json"
    request.write_text(json.dumps([CHATS[0], [{"role": "user", "content": long_question}]]))
    agree = []
    for name, keys in {"plain": {}, "YaRN": YARN}.items():
        merged = folder / name / "merged"
        merge_adapter(train_a_manner_of_speech(folder / name, model, max_steps=2, **keys), merged)
        old, new = outputs_of(merged, request, libraries), outputs_of(merged, request)
        has_same_tokens = all(torch.equal(old[key], new[key]) for key in ("tokens", "reply"))
        distance = (old["logits"] - new["logits"]).abs().max().item() if has_same_tokens else torch.inf
        print(
            f"{name}: the {len(new['tokens'])} tokens and the greedy reply are {'' if has_same_tokens else 'not '}the "
            f"same, and the logits differ by at most {distance:.1e}."
        )
        agree.append(distance <= 1e-4)
    return all(agree)


def save_random_model_and_adapter(folder: Path, layers: int) -> None:
    config = LlamaConfig(hidden_size=2048, intermediate_size=8192, num_hidden_layers=layers, dtype=torch.bfloat16)
    config.save_pretrained(folder / "base")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    noise = (0.02 * torch.randn(config.vocab_size * config.hidden_size)).bfloat16()
    weights = ((name, noise[: like.numel()].view(like.shape)) for name, like in model.state_dict().items())
    write_model(folder / "base", weights, Ranks(), max_shard_bytes=10**9)

    lora = LoraConfig(r=16, lora_alpha=16, target_modules="all-linear")
    shapes = get_peft_model_state_dict(get_peft_model(model, lora, low_cpu_mem_usage=True))
    lora.save_pretrained(folder / "adapter")
    tensors = {name: 0.02 * torch.randn(like.shape) for name, like in shapes.items()}
    save_file(tensors, folder / "adapter" / "adapter_model.safetensors")


def resident_bytes_around_merge(folder: Path, shard_bytes: int) -> tuple[int, int]:
    """Of the whole process, mapped files included: with the libraries imported, and at its peak."""

    def status(field: str) -> int:
        return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])

    before = status("VmRSS")
    merge_adapter(folder / "adapter", folder / "out", base_location=str(folder / "base"), max_shard_bytes=shard_bytes)
    return before, status("VmHWM")


def compare_memory(folder: Path, layers: int, shard_sizes_mb: list[int]) -> bool:
    save_random_model_and_adapter(folder, layers)
    print(
        f"Model: {folder_size(folder / 'base') / 1e6:.0f} MB. Adapter: {folder_size(folder / 'adapter') / 1e6:.0f} MB."
    )
    shares = []
    for shard_mb in shard_sizes_mb:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            before, peak = fresh.submit(resident_bytes_around_merge, folder, shard_mb * 10**6).result()
        shutil.rmtree(folder / "out")
        shares.append((peak - before) / 1e6 / shard_mb)
        print(
            f"Shards of {shard_mb} MB: a peak of {peak / 1e6:.0f} MB, which is {before / 1e6:.0f} MB of libraries "
            f"and {shares[-1]:.2f} shards."
        )
    return max(shares) <= 2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    checks = parser.add_subparsers(dest="check", required=True)
    trained = {name: checks.add_parser(name) for name in ("reply", "rounding", "versions")}
    for check in trained.values():
        check.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    trained["rounding"].add_argument("--steps", type=int, default=3)
    trained["versions"].add_argument("--transformers_4", type=Path, metavar="FOLDER")
    memory = checks.add_parser("memory")
    memory.add_argument("--layers", type=int, default=32, help="of 134 MB each")
    memory.add_argument("--shard_mb", type=int, nargs="+", default=[500, 2000])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if args.check == "reply":
            return int(not compare_replies(Path(name), args.model))
        if args.check == "rounding":
            return int(not compare_rounding(Path(name), args.model, args.steps))
        if args.check == "versions":
            return int(not compare_versions(Path(name), args.model, args.transformers_4))
        return int(not compare_memory(Path(name), args.layers, args.shard_mb))


if __name__ == "__main__":
    sys.exit(main())
