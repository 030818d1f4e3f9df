"""Checkpoints of a real model's shape, with random weights, written a layer at a time."""

import json
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.tiny import byte_tokenizer

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
}


def save_random_model(folder: Path, shape: dict[str, Any], device: str = "cpu") -> Path:
    """In bfloat16, with a tokenizer of one token a byte. `device` only draws the numbers."""
    config = AutoConfig.for_model(**shape, dtype="bfloat16", bos_token_id=256, eos_token_id=258)
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(config).named_parameters()
    config.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    files = {}
    for index, (_, group) in enumerate(groupby(parameters, key=lambda item: item[0].split(".")[:3])):
        tensors = {name: torch.ones_like(like, device=device, dtype=torch.bfloat16) for name, like in group}
        shard = {
            name: (tensor.uniform_(-0.03, 0.03) if tensor.ndim > 1 else tensor).cpu()
            for name, tensor in tensors.items()
        }
        files |= dict.fromkeys(shard, f"model-{index:05}.safetensors")
        save_file(shard, folder / f"model-{index:05}.safetensors", {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder
