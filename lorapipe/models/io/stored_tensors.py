"""A checkpoint's tensors under their keys on disk, with each quantized weight and its scales counted as one."""

import re
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lorapipe.errors import UserError
from lorapipe.models.io.tensor_files import TensorFiles
from lorapipe.models.quantization.formats import bnb
from lorapipe.models.quantization.formats.base import PackedTensor, StoredFormat, UnreadableFormat
from lorapipe.models.quantization.formats.mxfp4 import Mxfp4
from lorapipe.models.quantization.saved import unreadable

_FOR_SERVING = re.compile(
    r"(\.(input|output|q|k|v|kv|prob)_(scale|zero_point)|activation_scale|\.input_scale_ub|\.qscale_act|\.weight_format)$"
)
"""How a server is to quantize activations and its cache. Training does neither."""


class StoredTensors:
    def __init__(self, files: TensorFiles, stored_format: StoredFormat | None, model_names: Iterable[str]) -> None:
        self._files = files
        # MXFP4 needs no settings, so its keys are enough.
        self._format = stored_format or Mxfp4()
        # Some models have weights of their own that are named like scales.
        own_endings = {_ending(name) for name in model_names if not name.endswith(".weight")}
        candidates = {key for key in files.keys if _ending(key) not in own_endings or not _is_like_scale(key)}
        self._packed = self._format.find_parts(candidates)
        self._bnb = bnb.find_parts(files.keys)
        parts = {key for found in (self._packed, self._bnb) for own in found.values() for key in own.values()}
        if stored_format or self._bnb:
            parts.update(filter(_FOR_SERVING.search, candidates))
        self.keys = (files.keys - parts) | self._packed.keys() | self._bnb.keys()
        self._is_declared_packed = stored_format is not None

    @property
    def has_bnb_weights(self) -> bool:
        return bool(self._bnb)

    def is_packed(self, key: str) -> bool:
        return key in self._packed

    def is_bnb(self, key: str) -> bool:
        return key in self._bnb

    def parts_of(self, key: str) -> list[str]:
        """Its keys in the files."""
        return list((self._packed.get(key) or self._bnb.get(key) or {"": key}).values())

    def read(self, key: str, dtype: torch.dtype, modules: Sequence[str] = ()) -> Tensor:
        """A packed tensor is expanded to `dtype`, and any other keeps its own."""
        if self.is_packed(key):
            return self.read_packed(key, dtype, modules).expand(dtype)
        parts = self.read_bnb(key)
        return bnb.dequantize(parts) if parts else self._files.read(key)

    def read_packed(self, key: str, dtype: torch.dtype, modules: Sequence[str] = ()) -> PackedTensor:
        """`modules` are other names of its module, which the `quantization_config` may use."""
        parts = {role: self._files.read(part) for role, part in self._packed[key].items()}
        try:
            return self._format.open([key.removesuffix(".weight"), *modules], parts, dtype)
        except UnreadableFormat as error:
            raise self._unreadable(f"{self._format.name}, and {key} has {error}") from error

    def read_bnb(self, key: str) -> dict[str, Tensor] | None:
        return {suffix: self._files.read(part) for suffix, part in self._bnb[key].items()} if key in self._bnb else None

    def require_scaled(self, key: str, tensor: Tensor) -> None:
        """Of a tensor that the model has as floats. Without their scales, quantized values would train, wrongly."""
        if tensor.is_floating_point() and tensor.element_size() > 1:
            return
        has_scales = any(f"{key}{ending}" in self.keys for ending in ("_scale", "_scale_inv"))
        if self._is_declared_packed or has_scales or not tensor.is_floating_point():
            raise self._unreadable(f"{tensor.dtype} values in {key}, and no scales that its config.json accounts for")

    def refuse_unknown_parts(self, used: Iterable[str], unused: Iterable[str]) -> None:
        """A tensor beside a packed weight that nothing reads, such as a second scale, would change its values."""
        modules = {key.removesuffix(".weight") for key in used if self.is_packed(key)}
        for key in unused:
            module, _, leaf = key.rpartition(".")
            if module in modules and leaf != "bias":
                raise self._unreadable(f"a variant of {self._format.name} that has {key}")

    def _unreadable(self, variant: str) -> UserError:
        return unreadable(self._files.location, variant)


def _ending(name: str) -> str:
    return ".".join(part for part in name.split(".")[-2:] if not part.isdigit())


def _is_like_scale(key: str) -> bool:
    return key.endswith(("scale", "scales"))
