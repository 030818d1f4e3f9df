"""What a stored format must tell: which tensors on disk make up a weight, and how to hold that weight packed."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from lorapipe.models.quantization.frozen import FrozenWeight


class UnreadableFormat(Exception):
    """A variant whose values cannot be read exactly. The message names it."""


@dataclass(frozen=True)
class PackedTensor:
    """A matrix, or a stack of one for each expert."""

    matrices: list[FrozenWeight]
    is_stack: bool

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self.matrices)] * self.is_stack) + self.matrices[0].shape

    def expand(self, dtype: torch.dtype) -> Tensor:
        whole = torch.empty(len(self.matrices), *self.matrices[0].shape, dtype=dtype)
        for place, matrix in zip(whole, self.matrices, strict=True):
            place.copy_(matrix.dequantize())
        return whole.view(self.shape)


class StoredFormat(ABC):
    name: ClassVar[str]
    endings: ClassVar[dict[str, tuple[str, str]]]
    """For each ending that a part's key can have: the ending of the weight's own key, and the role of the part."""

    def find_parts(self, keys: Collection[str]) -> dict[str, dict[str, str]]:
        """For each packed weight, the keys of its parts by role. All have `values` and `scales`."""
        found: dict[str, dict[str, str]] = {}
        for key in keys:
            for ending, (own_ending, role) in self.endings.items():
                if key.endswith(ending):
                    found.setdefault(key.removesuffix(ending) + own_ending, {})[role] = key
        found = {key: {"values": key} | parts if key in keys else parts for key, parts in found.items()}
        return {key: parts for key, parts in found.items() if {"values", "scales"} <= parts.keys()}

    def open(self, modules: Sequence[str], parts: dict[str, Tensor], dtype: torch.dtype) -> PackedTensor:
        """`modules` are the names that the weight's module goes by, and `dtype` is what it will expand to."""
        if not self._is_stack(parts["values"]):
            return PackedTensor([self._matrix(modules, parts, dtype)], is_stack=False)
        count = len(parts["values"])
        if any(part.numel() > 1 and len(part) != count for part in parts.values()):
            raise UnreadableFormat(f"scales or zero points that are not one for each of the {count} experts")
        each = ({role: part[i] if part.numel() > 1 else part for role, part in parts.items()} for i in range(count))
        return PackedTensor([self._matrix(modules, own, dtype) for own in each], is_stack=True)

    @abstractmethod
    def emulate(
        self, modules: Sequence[str], shape: Sequence[int], dtype: torch.dtype, *, is_expert: bool
    ) -> FrozenWeight | None:
        """An [outputs, inputs] matrix on the meta device, as the config says it is stored; None if that is plain."""

    @abstractmethod
    def _matrix(self, modules: Sequence[str], parts: dict[str, Tensor], dtype: torch.dtype) -> FrozenWeight: ...

    def _is_stack(self, values: Tensor) -> bool:
        return values.ndim == 3


def grid_of(shape: Sequence[int], block: Sequence[int]) -> tuple[int, ...]:
    """How many blocks cover a matrix each way. The last ones may be cut short."""
    return tuple(-(-size // step) for size, step in zip(shape, block, strict=True))


def widened(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The libraries round a weight to its scales' dtype, which loses bits unless that is the dtype asked for."""
    return scales if scales.dtype == dtype or not scales.is_floating_point() else scales.float()


def describe(parts: dict[str, Tensor]) -> str:
    return ", ".join(f"{role} of {part.dtype} {list(part.shape)}" for role, part in parts.items())


def on_meta(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta")
