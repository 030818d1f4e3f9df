"""Transformers' model on the meta device: all of its names and shapes, and none of its weights."""

import re
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig

PROJECTIONS = ("gate_up_proj", "down_proj")
_NAMES_ON_DISK = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}


def aliases(module_name: str) -> list[str]:
    """The names that a config may give a module: experts also answer to those that their matrices have on disk."""
    parent, _, leaf = module_name.rpartition(".")
    on_disk = _NAMES_ON_DISK.get(leaf, ()) if parent.endswith(".experts") else ()
    return [module_name, *(f"{parent}.{name}" for name in on_disk)]


def is_experts(module: nn.Module) -> bool:
    """Transformers keeps a layer's experts as two 3-D parameters."""
    own = dict(module.named_parameters(recurse=False))
    return all(name in own and own[name].ndim == 3 for name in PROJECTIONS)


class Skeleton:
    def __init__(self, model_config: PreTrainedConfig, dtype: torch.dtype) -> None:
        self.is_multimodal = model_config.get_text_config() is not model_config
        auto_class = AutoModelForImageTextToText if self.is_multimodal else AutoModelForCausalLM
        with torch.device("meta"):
            self.model = auto_class.from_config(model_config, dtype=dtype, attn_implementation="eager")
        self.decoder = self.model.get_decoder()
        self.decoder_name = next(name for name, module in self.model.named_modules() if module is self.decoder)
        self._layer_name = re.compile(rf"{re.escape(self.decoder_name)}\.layers\.(\d+)\.")

        experts: dict[str, Any] = {name: module for name, module in self.text_modules().items() if is_experts(module)}
        self.expert_count = next((len(module.down_proj) for module in experts.values()), 0)
        blocks = [name.rpartition(".")[0] for name in experts]
        self.router_names = [
            f"{block}.{child}"
            for block in blocks
            for child in ("gate", "router")
            if hasattr(self.model.get_submodule(block), child)
        ]

    @property
    def layer_count(self) -> int:
        return len(self.decoder.layers)

    @property
    def embedding_name(self) -> str:
        return f"{self.decoder_name}.embed_tokens"

    @property
    def norm_name(self) -> str:
        return f"{self.decoder_name}.norm"

    @property
    def head_name(self) -> str:
        return "lm_head"

    def layer_name(self, index: int) -> str:
        return f"{self.decoder_name}.layers.{index}"

    def layer_of(self, name: str) -> int | None:
        """The decoder layer that a module or parameter is inside."""
        match = self._layer_name.match(name)
        return int(match[1]) if match else None

    def is_in(self, name: str, layers: Collection[int] | None) -> bool:
        """Whether `layers_to_transform` lets it train. It has no say outside the decoder layers."""
        return layers is None or self.layer_of(name) in (None, *layers)

    def is_text(self, name: str) -> bool:
        return name.startswith((f"{self.decoder_name}.", self.head_name))

    def is_router(self, name: str) -> bool:
        return name in self.router_names

    def routers_in(self, index: int) -> list[str]:
        """Their paths within that decoder layer."""
        prefix = f"{self.layer_name(index)}."
        return [name.removeprefix(prefix) for name in self.router_names if name.startswith(prefix)]

    def text_modules(self) -> dict[str, nn.Module]:
        return {name: module for name, module in self.model.named_modules() if self.is_text(name)}
