"""Ask a model a question, fine-tune it, and ask again with stock PEFT."""

import subprocess
import sys
import tomllib
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

CONFIG = Path(__file__).with_name("config.toml")
QUESTION = "What is the capital of Italy?"


def reply(model: Any, tokenizer: Any) -> str:
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt"
    )
    tokens = model.generate(**prompt, max_new_tokens=40, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def main() -> None:
    transformers.logging.disable_progress_bar()
    config = tomllib.loads(CONFIG.read_text())
    tokenizer = AutoTokenizer.from_pretrained(config["model"])
    model = AutoModelForCausalLM.from_pretrained(config["model"], dtype=torch.float32)
    before = reply(model, tokenizer)
    print(f"{QUESTION}\nBefore: {before}\n")

    # A GPU holds one stage. With no GPU, each stage is a process on the CPU.
    stages = 1 if torch.cuda.device_count() == 1 else 2
    arguments = ["train", "--config", str(CONFIG), "--ranks", str(stages), "--set", f"pipeline_stages={stages}"]
    print("$ lorapipe", *arguments, flush=True)
    if status := subprocess.call([sys.executable, "-m", "lorapipe", *arguments]):
        sys.exit(status)

    adapter = max(Path(config["output_dir"]).glob("*/final"), key=lambda path: path.stat().st_mtime)
    after = reply(PeftModel.from_pretrained(model, adapter), tokenizer)
    print(f"\n{QUESTION}\nBefore: {before}\nAfter:  {after}\n\nThe adapter is in {adapter}")


if __name__ == "__main__":
    main()
