"""Where a model's weights come from, one tensor at a time, by their names in memory."""

import copy
import json
from collections import defaultdict
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

import bitsandbytes as bnb
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from lorapipe.config import Config
from lorapipe.core.pretrained import find_commit, find_model_file
from lorapipe.core.seeds import derive_seed
from lorapipe.errors import UserError

_SINGLE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class WeightSource:
    """Uninitialized tensors of the right shapes on the meta device, for a dry run; and the base of the real sources."""

    def __init__(self, model: PreTrainedModel) -> None:
        """`model` is the skeleton before any adapter or new token has changed it."""
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        tied: dict[Tensor, list[str]] = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            tied[parameter].append(name)
        self._tied_names = {name: names for names in tied.values() for name in names}

    def read(self, name: str) -> Tensor:
        return torch.empty(self._shapes[name], device="meta")

    def read_quantized(self, name: str) -> dict[str, Tensor] | None:
        """The parts of a matrix that was saved quantized by bitsandbytes, by suffix."""
        return None

    @property
    def is_quantized(self) -> bool:
        return False

    def check(self, names: Iterable[str]) -> None:
        """Refuse a source that cannot give all of these."""


class RandomWeights(WeightSource):
    """Transformers' own initialization, seeded by module name, so that it does not depend on the layout."""

    def __init__(self, model: PreTrainedModel, seed: int) -> None:
        super().__init__(model)
        self._model, self._seed = copy.deepcopy(model), seed

    def read(self, name: str) -> Tensor:
        module_name, _, leaf = self._tied_names.get(name, [name])[0].rpartition(".")
        module = copy.deepcopy(self._model.get_submodule(module_name)).to_empty(device="cpu", recurse=False)
        parts = module_name.split(".")
        ancestors = (self._model.get_submodule(".".join(parts[:depth])) for depth in reversed(range(len(parts))))
        owner = next(ancestor for ancestor in ancestors if isinstance(ancestor, PreTrainedModel))
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(derive_seed(self._seed, module_name))
            owner._init_weights(module)
        return getattr(module, leaf).detach()


class PretrainedWeights(WeightSource):
    """Safetensors files. A Hub model's shards are downloaded only by the ranks that read them."""

    def __init__(self, model: PreTrainedModel, location: str, revision: str | None) -> None:
        super().__init__(model)
        self._model, self._location = model, location
        # All shards come from one commit, and the Hub is asked for each only once.
        self._find = cache(partial(find_model_file, location, revision=find_commit(location, revision)))
        self._files = self._read_index()
        self._quant_state_keys = _quantization_state_keys(self._files)
        self._converters: dict[str, WeightConverter] = {}
        self._keys: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
        self._map_names(model)

    def read(self, name: str) -> Tensor:
        name = self._stored_name(name)
        (key, pattern), *_ = keys = self._keys[name]
        if pattern is None:
            tensor = self._read_dequantized(key)
        else:
            converter = copy.deepcopy(self._converters[pattern])
            for key, pattern in keys:
                converter.add_tensor(name, key, pattern, self._read_dequantized(key))
            try:
                tensor = converter.convert(name, model=self._model, config=self._model.config)[name]
            except (RuntimeError, KeyError, ValueError) as error:
                raise self._error(f"the {len(keys)} tensors that make up {name} do not fit together") from error
        if tensor.shape != self._shapes[name]:
            shapes = f"{list(tensor.shape)} on disk, where config.json says {list(self._shapes[name])}"
            raise self._error(f"{name} has the shape {shapes}")
        return tensor

    def read_quantized(self, name: str) -> dict[str, Tensor] | None:
        key, pattern = self._keys[self._stored_name(name)][0]
        return self._read_parts(key) if pattern is None and key in self._quant_state_keys else None

    @property
    def is_quantized(self) -> bool:
        return bool(self._quant_state_keys)

    def check(self, names: Iterable[str]) -> None:
        missing = [name for name in names if self._stored_name(name) not in self._keys]
        if missing:
            more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
            raise self._error(f"its weights lack {', '.join(missing[:3])}{more}")
        if Path(self._location).is_dir():
            for file in sorted(set(self._files.values())):
                self._open(file)

    def _read_index(self) -> dict[str, str]:
        if self._find(_SINGLE_FILE):
            return dict.fromkeys(self._open(_SINGLE_FILE).keys(), _SINGLE_FILE)
        index = self._find(_INDEX)
        if index is None:
            raise UserError(
                f"model = '{self._location}' has neither {_SINGLE_FILE} nor {_INDEX}. Only safetensors weights are "
                "read: load others with Transformers and call save_pretrained."
            )
        try:
            return json.loads(index.read_bytes())["weight_map"]
        except (ValueError, KeyError) as error:
            raise self._error(f"{_INDEX} is not a valid index") from error

    def _map_names(self, model: PreTrainedModel) -> None:
        """Transformers renames some tensors as it loads them, and joins the experts' matrices."""
        transforms = get_model_conversion_mapping(model)
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        self._converters = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        helpers = {key for parts in self._quant_state_keys.values() for key in parts.values()}
        keys = {key.removesuffix("_blocks") for key in self._files.keys() - helpers}
        for key in sorted(keys, key=dot_natural_key):
            if key in self._shapes:
                self._keys[key].append((key, None))
            else:
                name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, self._shapes)
                self._keys[name].append((key, pattern))

    def _stored_name(self, name: str) -> str:
        """A tied weight is on disk under one of its names."""
        return next((alias for alias in self._tied_names.get(name, []) if alias in self._keys), name)

    def _read_dequantized(self, key: str) -> Tensor:
        if f"{key}_blocks" in self._files:
            return convert_moe_packed_tensors(self._read_key(f"{key}_blocks"), self._read_key(f"{key}_scales"))
        if key not in self._quant_state_keys:
            return self._read_key(key)
        parts = self._read_parts(key)
        stored = parts.pop("weight")
        if "SCB" in parts:
            return bnb.functional.int8_vectorwise_dequant(stored, parts["SCB"])
        state = bnb.functional.QuantState.from_dict(parts, device=stored.device)
        return bnb.functional.dequantize_4bit(stored, state)

    def _read_parts(self, key: str) -> dict[str, Tensor]:
        return {suffix: self._read_key(part) for suffix, part in {"weight": key, **self._quant_state_keys[key]}.items()}

    def _read_key(self, key: str) -> Tensor:
        try:
            return self._open(self._files[key]).get_tensor(key)
        except SafetensorError as error:
            raise self._error(f"{self._files[key]} lacks {key}, which the index puts there") from error

    def _open(self, file: str) -> Any:
        path = self._find(file)
        if path is None:
            raise self._error(f"the shard {file} is missing")
        try:
            return safe_open(path, framework="pt")
        except (SafetensorError, OSError) as error:
            raise self._error(f"{file} is cut off or damaged ({error})") from error

    def _error(self, fault: str) -> UserError:
        return UserError(f"model = '{self._location}': {fault}. Download or copy the model again.")


def open_weights(
    config: Config, model: PreTrainedModel, device: torch.device, saved_quantization: dict[str, Any] | None
) -> WeightSource:
    if device.type == "meta":
        return WeightSource(model)
    if config.from_scratch:
        return RandomWeights(model, config.seed)
    return PretrainedWeights(model, config.model, config.revision)


def _quantization_state_keys(keys: Iterable[str]) -> dict[str, dict[str, str]]:
    """For each matrix that bitsandbytes saved quantized, the keys of its scales and settings, by suffix."""
    state_keys: dict[str, dict[str, str]] = defaultdict(dict)
    for key in keys:
        module, separator, suffix = key.partition(".weight.")
        if not separator and key.endswith(".SCB"):
            module, separator, suffix = key.rpartition(".")
        if separator:
            state_keys[f"{module}.weight"][suffix] = key
    return dict(state_keys)
