"""Where a model's weights come from, one tensor at a time, by their names in memory."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Conv1D, PreTrainedModel

from lorapipe.config import Config
from lorapipe.core.seeds import derive_seed
from lorapipe.errors import first_few
from lorapipe.models.io.conversions import Conversions, Origin
from lorapipe.models.io.stored_tensors import StoredTensors
from lorapipe.models.io.tensor_files import TensorFiles
from lorapipe.models.quantization.formats.base import PackedTensor
from lorapipe.models.quantization.frozen import FrozenWeight, PlainWeight, transposed
from lorapipe.models.quantization.saved import stays_packed, stored_format

_STALE_BUFFERS = (".inv_freq", ".masked_bias")
"""Old checkpoints hold these constants, which models now compute."""


class WeightSource:
    """Uninitialized tensors of the right shapes on the meta device, for a dry run; and the base of the real sources."""

    def __init__(
        self,
        model: PreTrainedModel,
        location: str = "",
        saved_quantization: dict[str, Any] | None = None,
        *,
        keeps_packed: bool = True,
    ) -> None:
        """`model` is the skeleton before any adapter or new token has changed it."""
        self.saved_quantization = saved_quantization
        self._format, self._keeps_packed = stored_format(location, saved_quantization), keeps_packed
        self._dtype: torch.dtype = model.dtype
        self._blanks = {name: torch.empty_like(tensor, device="meta") for name, tensor in model.state_dict().items()}
        self._conversions = Conversions(model)
        tied: dict[Tensor, list[str]] = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            tied[parameter].append(name)
        self._tied_names = {name: names for names in tied.values() for name in names}

    def read(self, name: str) -> Tensor:
        """A tensor that is stored quantized comes expanded."""
        return torch.empty_like(self._blanks[name])

    def read_packed(self, name: str, *, is_transposed: bool) -> list[FrozenWeight] | None:
        """A matrix, or each of a stack, as [outputs, inputs] in the checkpoint's format; None if it is to be plain."""
        return self._emulate(name, is_transposed)

    def packed_bytes(self, name: str) -> int | None:
        """What the `quantization_config` says that a weight takes, with no file read; None if it is to be plain."""
        matrices = self._emulate(name, is_transposed=False)
        return len(matrices) * matrices[0].nbytes if matrices else None

    def read_quantized(self, name: str) -> dict[str, Tensor] | None:
        """The parts of a matrix that was saved quantized by bitsandbytes, by suffix."""
        return None

    @property
    def is_quantized(self) -> bool:
        """By bitsandbytes."""
        return False

    def check(self, names: Iterable[str]) -> None:
        """Refuse a source that cannot give all of these."""

    def fetch(self, names: Iterable[str], extras: slice = slice(0)) -> None:
        """Download the files that hold these tensors and these of the extra ones, so that reading needs no network."""

    @property
    def split_names(self) -> list[str]:
        return list(filter(self._conversions.is_split, self._blanks))

    def extra_tensors(
        self, start: int = 0, step: int = 1, dtype: torch.dtype | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """Those on disk that the model has no place for, expanded, under their own keys. Ranks can take turns."""
        return iter(())

    def under_own_keys(self, saved: dict[str, Tensor], *, may_gain_head: bool = False) -> dict[str, Tensor]:
        """Tensors as Transformers would save them, under the keys that they have in the source.

        Version 5 would rename some, such as those of Gemma 3's vision tower, which version 4 then leaves random.
        """
        return saved

    def _emulate(self, name: str, is_transposed: bool) -> list[FrozenWeight] | None:
        shape, is_stack = self._blanks[name].shape, not name.endswith(".weight")
        if not (self._format and self._keeps_packed) or len(shape) != 2 + is_stack:
            return None
        sides = shape[:-3:-1] if is_transposed else shape[-2:]
        matrix = self._format.emulate(self._conversions.module_names(name), sides, self._dtype, is_expert=is_stack)
        return [matrix] * (shape[0] if is_stack else 1) if matrix else None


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
    """Safetensors files."""

    def __init__(
        self,
        model: PreTrainedModel,
        location: str,
        revision: str | None,
        saved_quantization: dict[str, Any] | None = None,
        *,
        keeps_packed: bool = True,
    ) -> None:
        super().__init__(model, location, saved_quantization, keeps_packed=keeps_packed)
        self._files = TensorFiles(location, revision)
        self._stored = StoredTensors(self._files, self._format, self._blanks)
        self._origins, unplaced = self._conversions.find_origins(self._stored.keys)
        self._stored.refuse_unknown_parts(self._stored.keys - set(unplaced), unplaced)
        self._extra_keys = [key for key in unplaced if not key.endswith(_STALE_BUFFERS)]
        self._decoder_prefix = model.base_model_prefix
        self._conv1d_weights = {f"{name}.weight" for name, each in model.named_modules() if isinstance(each, Conv1D)}

    def read(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """`dtype` is what a packed tensor is expanded to, by default its dtype in the model. Others keep theirs."""
        name, dtype = self._stored_name(name), dtype or self._blanks[name].dtype
        if packed := self._find_packed(name, dtype):
            return packed.expand(dtype)
        with self._assembling(name) as origin:
            tensor = self._conversions.convert(name, origin, partial(self._read_part, name, dtype))
        self._check_shape(name, tensor.shape)
        return tensor

    def read_packed(self, name: str, *, is_transposed: bool) -> list[FrozenWeight] | None:
        packed = self._find_packed(self._stored_name(name), self._dtype) if self._keeps_packed else None
        if packed is None:
            return None
        return [transposed(matrix) for matrix in packed.matrices] if is_transposed else packed.matrices

    def is_packed(self, name: str) -> bool:
        return any(map(self._stored.is_packed, self.origin(name).keys))

    def origin(self, name: str) -> Origin:
        return self._origins[self._stored_name(name)]

    def read_quantized(self, name: str) -> dict[str, Tensor] | None:
        origin = self.origin(name)
        return None if origin.converter else self._stored.read_bnb(origin.keys[0])

    @property
    def is_quantized(self) -> bool:
        return self._stored.has_bnb_weights

    def check(self, names: Iterable[str]) -> None:
        missing = [name for name in names if self._stored_name(name) not in self._origins]
        if missing:
            raise self._files.error(f"its weights lack {first_few(missing, 3)}")
        self._files.check()

    def fetch(self, names: Iterable[str], extras: slice = slice(0)) -> None:
        names = list(names)
        if names:
            self.check(names)
        keys = [*(key for name in names for key in self.origin(name).keys), *self._extra_keys[extras]]
        self._files.fetch(part for key in keys for part in self._stored.parts_of(key))

    def extra_tensors(
        self, start: int = 0, step: int = 1, dtype: torch.dtype | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        for key in self._extra_keys[start::step]:
            tensor = self._stored.read(key, dtype or self._dtype)
            # bitsandbytes expands eight bits to float32, whatever the model's dtype.
            is_cast = self._stored.is_bnb(key) or (dtype and tensor.is_floating_point())
            yield key, tensor.to(dtype or self._dtype) if is_cast else tensor

    def under_own_keys(self, saved: dict[str, Tensor], *, may_gain_head: bool = False) -> dict[str, Tensor]:
        own_keys: dict[str, str] = {}
        for name, origin in self._conversions.find_origins(saved)[0].items():
            for pattern, keys in origin.keys_by_pattern.items():
                own = self._origins[name].keys_by_pattern.get(pattern, []) if name in self._origins else []
                # Experts that a quantizing tool laid out in its own way cannot be read back so once they are plain.
                if list(map(_leaf, own)) == list(map(_leaf, keys)):
                    own_keys.update(zip(keys, own, strict=True))
        # A checkpoint of the decoder alone, as GPT-2's is, lacks a prefix without which no head would be loaded.
        if may_gain_head:
            own_keys = {key: own for key, own in own_keys.items() if key != f"{self._decoder_prefix}.{own}"}
        return {own_keys.get(key, key): tensor for key, tensor in saved.items()}

    def _stored_name(self, name: str) -> str:
        """A tied weight is on disk under one of its names."""
        return next((alias for alias in self._tied_names.get(name, []) if alias in self._origins), name)

    def _find_packed(self, name: str, dtype: torch.dtype) -> PackedTensor | None:
        if not self.is_packed(name):
            return None
        with self._assembling(name) as origin:
            packed = self._conversions.convert_packed(name, origin, partial(self._read_packed_part, name, dtype))
        if packed:
            self._check_shape(name, packed.shape)
        return packed

    def _read_part(self, name: str, dtype: torch.dtype, key: str) -> Tensor:
        tensor = self._stored.read(key, dtype, [name.removesuffix(".weight")])
        if self._blanks[name].is_floating_point():
            self._stored.require_scaled(key, tensor)
        # bitsandbytes makes a linear layer of a Conv1D.
        return tensor.mT.contiguous() if name in self._conv1d_weights and self._stored.is_bnb(key) else tensor

    def _read_packed_part(self, name: str, dtype: torch.dtype, key: str) -> PackedTensor:
        if self._stored.is_packed(key):
            return self._stored.read_packed(key, dtype, [name.removesuffix(".weight")])
        # The maker left this expert, or this projection, unquantized.
        tensor = self._read_part(name, dtype, key).to(dtype)
        return PackedTensor(list(map(PlainWeight, tensor.view(-1, *tensor.shape[-2:]))), tensor.ndim == 3)

    @contextmanager
    def _assembling(self, name: str) -> Iterator[Origin]:
        origin = self._origins[name]
        try:
            yield origin
        except (RuntimeError, KeyError, ValueError) as error:
            if origin.converter is None:
                raise
            raise self._files.error(
                f"the {len(origin.keys)} tensors that make up {name} do not fit together"
            ) from error

    def _check_shape(self, name: str, shape: torch.Size) -> None:
        if shape != (expected := self._blanks[name].shape):
            raise self._files.error(
                f"{name} has the shape {list(shape)} on disk, where config.json says {list(expected)}"
            )


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]


def open_weights(
    config: Config, model: PreTrainedModel, device: torch.device, saved_quantization: dict[str, Any] | None
) -> WeightSource:
    if device.type == "meta":
        return WeightSource(model, config.model, saved_quantization, keeps_packed=stays_packed(config))
    if config.from_scratch:
        return RandomWeights(model, config.seed)
    return PretrainedWeights(
        model, config.model, config.revision, saved_quantization, keeps_packed=stays_packed(config)
    )
