"""Each example is valid, fits the GPUs that it names, and the main jobs run at toy size."""

import json
import struct
import tomllib
from pathlib import Path

import numpy as np
import pytest

from lorapipe.cli import main
from lorapipe.config import load_config
from tests.planner.models import LLAMA_3_70B, MIXTURES, dataset_of, save_shape
from tests.support.oracle import load_model
from tests.support.runs import train, write_config, write_rows

FOLDER = Path(__file__).parent.parent / "examples"
EXAMPLES = {path.stem: tomllib.loads(path.read_text()) for path in sorted(FOLDER.glob("*.toml"))}

_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
_LLAMA_8B = LLAMA_3_70B | _8B
SHAPES = {
    "meta-llama/Llama-3.1-8B": _LLAMA_8B,
    "meta-llama/Llama-3.1-8B-Instruct": _LLAMA_8B,
    "meta-llama/Meta-Llama-3-8B": _LLAMA_8B,
    "meta-llama/Llama-3.3-70B-Instruct": LLAMA_3_70B,
    "mistralai/Mixtral-8x7B-Instruct-v0.1": {"model_type": "mixtral"},  # Transformers' defaults are this model's.
    **MIXTURES,
    "Qwen/Qwen3-32B": LLAMA_3_70B
    | {"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 5120, "intermediate_size": 25600}
    | {"num_hidden_layers": 64, "head_dim": 128},
}


ON_GPUS = [name for name in EXAMPLES if name != "sweep"]
SLOW_TO_PLAN = ("qwen4_moe", "hqq", "unequal_gpus", "simpo", "kto", "online_dpo", "grpo")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_TO_PLAN)) for name in ON_GPUS]
)
def test_an_example_fits_its_gpus_with_every_row_at_full_length(name, tmp_path, capsys):
    example = EXAMPLES[name]
    length = example["datasets"][0]["sequence_len"]
    dataset = dataset_of(tmp_path / "rows.jsonl", [length] * example.get("global_batch_size", 32))
    method = example.get("rl", {}).get("method")
    if method == "grpo":
        example = example | {"rl": example["rl"] | {"rewards": [FOLDER / name for name in example["rl"]["rewards"]]}}
    elif method == "kto":
        write_rows(tmp_path / "rows.jsonl", [{"input_ids": [n] * length, "label": n % 2} for n in range(32)])
    elif method and not example.get("rejected_sampling"):
        rows = [{"input_ids": [n] * length, "rejected_input_ids": [n + 1] * length} for n in range(32)]
        write_rows(tmp_path / "rows.jsonl", rows)
    local = {"model": save_shape(tmp_path / "model", **SHAPES[example["model"]]), "datasets": [dataset]}
    path = write_config(tmp_path / "config.toml", example | local | {"output_dir": tmp_path, "cache_dir": tmp_path})
    devices = ",".join(map(str, example["gpu_memory_gib"]))
    assert main(["plan", "--config", str(path), "--gpus", devices, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["fits"]


def test_the_demo_is_valid():
    config, _ = load_config(FOLDER / "demo" / "config.toml", world_size=2)
    assert Path(config.datasets[0].dataset_path).is_file()


def at_toy_size(name, folder, model, dataset, ranks=2, **keys):
    example = EXAMPLES[name]
    toy = {"model": model, "output_dir": folder / "runs", "gpu_memory_gib": None, "max_steps": 2}
    datasets = [example["datasets"][0] | {"eval_size": 2, **dataset}]
    run = train(folder, example | toy | {"datasets": datasets} | keys, ranks=ranks)
    assert len(run.series("train/loss")) == 2
    return run


@pytest.fixture
def chats(tmp_path):
    turns = [[("user", f"Double {n}."), ("assistant", f"It is {2 * n}.")] for n in range(24)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    return {"dataset_path": write_rows(tmp_path / "chats.jsonl", rows), "sequence_len": 128}


def test_the_qlora_job(llama, chats, tmp_path):
    run = at_toy_size("qlora_70b", tmp_path, llama, chats, batch_size_tokens=64, gradient_accumulation_steps=4)
    assert any(tensor.any() for name, tensor in run.tensors().items() if "lora_B" in name)


def test_the_sweep(llama, chats, tmp_path):
    run = at_toy_size("sweep", tmp_path, llama, chats, eval_datasets=None)
    assert len(run.variants) == 4
    assert "The winner is" in run.output


def test_the_supervised_job(llama, chats, tmp_path):
    run = at_toy_size("full_fine_tune", tmp_path, llama, chats, global_batch_size=4)
    assert not load_model(run.folder / "final").lm_head.weight.equal(load_model(llama).lm_head.weight)
    assert "<|assistant|>" in (run.folder / "final" / "chat_template.jinja").read_text()


def test_the_context_extension_job(llama, tmp_path):
    np.random.default_rng(0).integers(256, size=6000, dtype=np.uint16).tofile(tmp_path / "books.bin")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 1, 2)
    (tmp_path / "books.idx").write_bytes(header + struct.pack("<iqqq", 6000, 0, 0, 1))
    dataset = {"dataset_path": tmp_path / "books.bin", "sequence_len": 600}
    run = at_toy_size("long_context", tmp_path, llama, dataset, gradient_accumulation_steps=2)
    exported = json.loads((run.folder / "final" / "config.json").read_text())
    assert (exported["rope_parameters"]["rope_type"], exported["max_position_embeddings"]) == ("yarn", 8 * 512)
