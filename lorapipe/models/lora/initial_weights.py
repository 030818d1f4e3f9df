"""The values that the adapters start from."""

import math
from collections.abc import Collection
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from lorapipe.core.seeds import derive_seed
from lorapipe.errors import UserError
from lorapipe.models.lora.peft_config import ADAPTER_FILE, PEFT_PREFIX


class AdapterWeights:
    """The adapters' first values: those of `init_adapter`, or PEFT's distributions seeded by name."""

    def __init__(self, folder: str | None, seed: int) -> None:
        self._seed = seed
        self._path = Path(folder) / ADAPTER_FILE if folder else None
        self._shapes: dict[str, list[int]] = {}
        if self._path:
            try:
                with safe_open(self._path, framework="pt") as file:
                    keys = file.keys()
                    self._shapes = {key.removeprefix(PEFT_PREFIX): file.get_slice(key).get_shape() for key in keys}
            except (OSError, SafetensorError) as error:
                raise UserError(f"init_adapter: cannot read {self._path}: {error}") from error

    def check(self, trainable: dict[str, Tensor], buffers: Collection[str] = ()) -> None:
        """Every adapter tensor must have its place in the model, and every adapter its tensors."""
        if not self._path:
            return
        known = {*trainable, *buffers}
        # PEFT saves the frozen embedding beside an adapter on it.
        unused = [name for name in self._shapes if name not in known and ".base_layer.weight" not in name]
        faults = [f"the model has no place for {name}" for name in unused]
        for name, parameter in trainable.items():
            if name not in self._shapes and ".lora_" in name:
                faults.append(f"{name} is missing")
            elif self._shapes.get(name, list(parameter.shape)) != list(parameter.shape):
                faults.append(f"{name} is {self._shapes[name]}, where the model needs {list(parameter.shape)}")
        if faults:
            raise UserError(
                f"init_adapter: {self._path} does not fit this model: {'; '.join(faults[:3])}. "
                "Was it trained on another model, or with other add_tokens?"
            )

    def has(self, name: str) -> bool:
        return name in self._shapes

    def read(self, name: str, shape: torch.Size) -> Tensor:
        if self._path and self.has(name):
            with safe_open(self._path, framework="pt") as file:
                return file.get_tensor(PEFT_PREFIX + name)
        generator = torch.Generator().manual_seed(derive_seed(self._seed, name))
        if name.endswith("lora_A.weight"):
            return nn.init.kaiming_uniform_(torch.empty(shape), a=math.sqrt(5), generator=generator)
        if name.endswith("lora_embedding_B"):
            return torch.randn(shape, generator=generator)
        return torch.zeros(shape)
