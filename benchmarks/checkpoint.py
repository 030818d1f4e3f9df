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
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "router_aux_loss_coef": 0.0,  # TRL would otherwise add that loss, which lorapipe leaves out by default.
}


def save_random_model(folder: Path, shape: dict[str, Any], device: str = "cpu") -> Path:
    """In bfloat16, with a tokenizer of one token a byte. `device` only draws the numbers."""
    config = AutoConfig.for_model(**shape, dtype="bfloat16", bos_token_id=256, eos_token_id=258)
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(config).named_parameters()
    config.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    files: dict[str, str] = {}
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
