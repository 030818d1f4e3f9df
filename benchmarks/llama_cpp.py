"""Check that an adapter and its merge give lorapipe's greedy replies in llama.cpp.

    python -m benchmarks.llama_cpp ADAPTER --converters LLAMA_CPP_CHECKOUT [--bin FOLDER]

ADAPTER is an export, such as the `final` folder of `make demo`. llama.cpp's own scripts convert it, its base and its
merge to float32; they need `sentencepiece`. Each prompt is made from the chat template in the GGUF file.
The status is 0 if every reply agrees, and the base model alone gives another reply to at least one question.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

import lorapipe
from lorapipe.merge import merge_adapter

QUESTIONS = [
    "What is the capital of Italy?",
    "Why do leaves fall in autumn?",
    "Write two lines about the sea.",
    "What is 12 times 12?",
    "How do I order a café crème in Paris?",
]
NEW_TOKENS = 40
ONE_TURN = ("--jinja", "--conversation", "--single-turn", "--no-display-prompt", "--ctx-size", "512")
GREEDY = ("--samplers", "temperature", "--temp", "0", "--n-predict", str(NEW_TOKENS))
# By default, attention works in float16, which may tip a close choice of token.
FLOAT32 = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")


def output_of(*command: Path | str) -> str:
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace")
    if result.returncode:
        sys.exit(f"{result.stderr[-2000:]}\nThis failed: {' '.join(map(str, command))}")
    return result.stdout


def base_folder(adapter: Path) -> Path:
    config = json.loads((adapter / "adapter_config.json").read_text())
    name, files = config["base_model_name_or_path"], ["*.json", "*.safetensors", "*.jinja", "*.model", "merges.txt"]
    if Path(name).is_dir():
        return Path(name)
    return Path(snapshot_download(name, revision=config.get("revision"), allow_patterns=files))


def converted_models(adapter: Path, converters: Path, folder: Path) -> dict[str, list[Path | str]]:
    """The flags that load each model in llama.cpp."""

    def convert(kind: str, name: str, *source: Path | str) -> Path:
        script, result = converters / f"convert_{kind}_to_gguf.py", folder / f"{name}.gguf"
        output_of(sys.executable, script, *source, "--outtype", "f32", "--outfile", result)
        return result

    original = base_folder(adapter)
    base = convert("hf", "base", original)
    lora = convert("lora", "adapter", adapter, "--base", original)
    merge_adapter(adapter, folder / "merged", dtype=torch.float32)
    merged = convert("hf", "merged", folder / "merged")
    return {"base": ["--model", base], "--lora": ["--model", base, "--lora", lora], "merged": ["--model", merged]}


def reply(program: str, model: list[Path | str], question: str) -> str:
    text = output_of(program, *model, *ONE_TURN, *GREEDY, *FLOAT32, "--prompt", question)
    return text.strip().removesuffix("[end of text]").strip()


def compare_replies(adapter: Path, program: str, models: dict[str, list[Path | str]]) -> bool:
    settings = {"sampling.temperature": 0, "sampling.max_new_tokens": NEW_TOKENS}
    expected = [text.strip() for text in lorapipe.generate(adapter, QUESTIONS, settings)]
    agree = dict.fromkeys(models, 0)
    print(*(f"{name:7}" for name in models), "lorapipe's reply")
    for question, wanted in zip(QUESTIONS, expected, strict=True):
        replies = {name: reply(program, model, question) for name, model in models.items()}
        print(*(f"{'same' if text == wanted else 'other':7}" for text in replies.values()), repr(wanted))
        for name, text in replies.items():
            agree[name] += text == wanted
            if text != wanted and name != "base":
                print(f"  {name} replied {text!r}")
    print(*(f"{f'{count} of {len(QUESTIONS)}':7}" for count in agree.values()))
    return agree["base"] < agree["--lora"] == agree["merged"] == len(QUESTIONS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("adapter", type=Path, metavar="ADAPTER")
    parser.add_argument("--converters", type=Path, required=True, metavar="LLAMA_CPP_CHECKOUT")
    parser.add_argument("--bin", metavar="FOLDER", help="where llama-completion is, if not on the PATH")
    args = parser.parse_args()
    program = shutil.which("llama-completion", path=args.bin)
    if program is None:
        parser.error("llama-completion was not found. Name its folder with --bin.")
    for needed in (args.adapter / "adapter_config.json", args.converters / "convert_lora_to_gguf.py"):
        if not needed.is_file():
            parser.error(f"{needed} does not exist.")
    with tempfile.TemporaryDirectory() as name:
        models = converted_models(args.adapter, args.converters, Path(name))
        return int(not compare_replies(args.adapter, program, models))


if __name__ == "__main__":
    sys.exit(main())
