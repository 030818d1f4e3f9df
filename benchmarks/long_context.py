"""SmolLM2-135M past its context, with and without YaRN, and its memory by length.

python -m benchmarks.long_context --data FOLDER
"""

import argparse
import math
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.speed.cases import one_row
from benchmarks.speed.contenders import Lorapipe
from tests.support.in_process import WholeModel

MODEL, CONTEXT, LENGTH = "HuggingFaceTB/SmolLM2-135M", 8192, 12_288
YARN = {"type": "yarn", "factor": 2}


@torch.no_grad()
def perplexity(ids: list[int]) -> None:
    print(f"| Rope | Perplexity up to {CONTEXT:,} | From there to {LENGTH:,} |\n|---|---|---|")
    for name, scaling in {"Unscaled": None, "YaRN, factor 2": YARN}.items():
        losses = WholeModel(MODEL, rope_scaling=scaling).losses([{"input_ids": ids[:LENGTH], "labels": ids[:LENGTH]}])
        within, past = (math.exp(part.mean()) for part in losses.tensor_split([CONTEXT - 1]))
        print(f"| {name} | {within:,.1f} | {past:,.1f} |", flush=True)


def memory(ids: list[int], folder: Path) -> None:
    AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=4).save_pretrained(folder / "model")
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / "model")
    print("\n| Tokens | Peak above the loaded model, four layers recomputed |\n|---|---|")
    for length in (2048, 8192, 16_384):
        (folder / str(length)).mkdir()
        job = one_row(folder / str(length), str(folder / "model"), ids[:length], rope_scaling=YARN)
        result = Lorapipe("lorapipe").run(job)
        print(f"| {length:,} | {result.peak_gib - result.begin.resident_gib:.2f} GiB |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that docs/benchmarks.md describes")
    text = (parser.parse_args().data / "shakespeare.txt").read_text()
    tokens = AutoTokenizer.from_pretrained(MODEL).encode(text)
    perplexity(tokens)
    with tempfile.TemporaryDirectory() as scratch:
        memory(tokens, Path(scratch))
