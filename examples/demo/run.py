"""Fine-tune a small model, and compare it with its base: on the eval set, and on one question."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import torch

CONFIG = Path(__file__).with_name("config.toml")
QUESTION = "What is the capital of Italy?"


def lorapipe(command: str, *arguments: object) -> None:
    # A GPU holds one stage. With no GPU, each stage is a process on the CPU.
    stages = 1 if torch.cuda.device_count() == 1 else 2
    words = [command, "--config", CONFIG, "--ranks", stages, "--set", f"pipeline_stages={stages}", *arguments]
    print("\n$ lorapipe", *words, flush=True)
    if status := subprocess.call([sys.executable, "-m", "lorapipe", *map(str, words)]):
        sys.exit(status)


def reply(folder: Path, name: str, *arguments: object) -> str:
    prompts, output = folder / "question.txt", folder / f"{name}.jsonl"
    prompts.write_text(QUESTION)
    lorapipe("generate", "--prompts", prompts, "--output", output, *arguments)
    return json.loads(output.read_text())["completion"]


def main() -> None:
    lorapipe("train")
    runs = Path(tomllib.loads(CONFIG.read_text())["output_dir"])
    adapter = max(runs.glob("*/final"), key=lambda path: path.stat().st_mtime)
    lorapipe("eval", "--adapter", adapter)
    before, after = reply(adapter.parent, "before"), reply(adapter.parent, "after", "--adapter", adapter)
    print(f"\n{QUESTION}\nBefore: {before}\nAfter:  {after}\n\nTo talk to it: lorapipe chat --adapter {adapter}")


if __name__ == "__main__":
    main()
