"""compressed-tensors' INT4, INT8 and FP8, as llm-compressor writes them. Only such checkpoints import this module."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, dequantize
from compressed_tensors.utils.match import is_match, match_targets
from torch import Tensor, nn

from lorapipe.models.quantization.formats.base import (
    PackedTensor,
    StoredFormat,
    UnreadableFormat,
    describe,
    grid_of,
    on_meta,
    widened,
)
from lorapipe.models.quantization.frozen import FrozenWeight, Move

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_NUMBERS = (("int", 4), ("int", 8), ("float", 8))
_STRATEGIES = ("tensor", "channel", "group", "block")
_ELEMENTWISE = QuantizationArgs(strategy="tensor")
_LINEAR = nn.Linear(1, 1, device="meta")
"""Targets may name a class, and to the tool that quantized them, experts were linear layers too."""


@dataclass(frozen=True)
class CompressedWeight(FrozenWeight):
    values: Tensor
    """int8 or FP8; or int32, with eight 4-bit values each."""
    scales: Tensor
    zero_points: Tensor | None
    groups: Tensor | None
    """Each column's group, where they were grouped in the order of their activations."""
    columns: int
    settings: QuantizationArgs
    dtype: torch.dtype

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.values), self.columns))

    def dequantize(self) -> Tensor:
        values, zero_points, settings = self.values, self.zero_points, self.settings
        scales = widened(self.scales, self.dtype)
        if values.dtype == torch.int32:
            values = unpack_from_int32(values, settings.num_bits, self.shape)
        if self.groups is not None:  # The library no longer reads these, so each value is given its own scale.
            scales, settings = scales.index_select(1, self.groups), _ELEMENTWISE
            zero_points = None if zero_points is None else zero_points.index_select(1, self.groups)
        return dequantize(values, scales, zero_points, settings).to(self.dtype)

    @property
    def layout(self) -> Hashable | None:
        settings = self.settings
        splits_a_block = settings.strategy == "block" and self.shape[0] % settings.block_structure[0]
        return None if splits_a_block or self.groups is not None else self._layout(self.columns, repr(settings))

    def dequantize_stacked(self) -> Tensor:
        count, rows = self.values.shape[:2]
        # An expert's one scale becomes one for each of its rows.
        each = rows if self.settings.strategy == "tensor" else -1
        end_to_end = self.moved(lambda part: part.expand(count, each, -1).flatten(0, 1))
        return end_to_end.dequantize().unflatten(0, (count, rows))

    def moved(self, move: Move) -> Self:
        zero_points, groups = (None if part is None else move(part) for part in (self.zero_points, self.groups))
        return replace(self, values=move(self.values), scales=move(self.scales), zero_points=zero_points, groups=groups)


class Scheme:
    """How one of the config's groups stores its weights."""

    def __init__(self, group: dict[str, Any], default_format: str | None) -> None:
        weights, self._format = group["weights"], group.get("format") or default_format
        if self._format not in _FORMATS:
            raise UnreadableFormat(f"the format '{self._format}'")
        keys = ("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure")
        self._settings = settings = QuantizationArgs(**{key: weights[key] for key in keys if key in weights})
        self._has_group_index = weights.get("actorder") in (True, "group", "dynamic")
        if (settings.type, settings.num_bits) not in _NUMBERS:
            raise UnreadableFormat(f"{settings.num_bits}-bit {weights.get('type', 'int')} weights")
        if settings.strategy not in _STRATEGIES or weights.get("dynamic"):
            raise UnreadableFormat(f"weight scales that are dynamic or by {weights.get('strategy')}")

    def emulate(self, shape: Sequence[int], dtype: torch.dtype) -> CompressedWeight | None:
        settings, (rows, columns) = self._settings, shape
        if not (grid := self._grid(shape)):
            return None
        is_packed = self._format == "pack-quantized" and settings.num_bits == 4
        return CompressedWeight(
            on_meta((rows, -(-columns // 8)), torch.int32) if is_packed else on_meta(shape, settings.pytorch_dtype()),
            on_meta(grid, torch.bfloat16),
            None if settings.symmetric else on_meta(grid, settings.pytorch_dtype()),
            on_meta((columns,), torch.int32) if self._has_group_index else None,
            columns,
            settings,
            dtype,
        )

    def adopt(self, parts: dict[str, Tensor], dtype: torch.dtype) -> CompressedWeight | None:
        """None if these are not the tensors that this scheme writes."""
        settings, values, scales = self._settings, parts["values"], parts["scales"]
        is_packed = self._format == "pack-quantized"
        if values.ndim != 2 or values.dtype != (torch.int32 if is_packed else settings.pytorch_dtype()):
            return None
        shape = torch.Size(parts["shape"].tolist()) if "shape" in parts else values.shape
        if len(shape) != 2 or (is_packed and values.shape != (shape[0], self._words(shape[1]))):
            return None
        grid = self._grid(shape)
        if not grid or not _fills(scales, grid) or not scales.is_floating_point() or scales.element_size() == 1:
            return None

        zero_points = parts.get("zero_points")
        if zero_points is None:
            if not settings.symmetric:
                return None
        elif zero_points.dtype == torch.int32:
            if zero_points.shape != (self._words(grid[0]), grid[1]):
                return None
            zero_points = unpack_from_int32(zero_points, settings.num_bits, torch.Size(grid), packed_dim=0)
        elif not _fills(zero_points, grid):
            return None

        groups = parts.get("groups")
        if groups is None:
            if self._has_group_index:
                return None
        elif (groups == -1).all():  # Never set.
            groups = None
        elif settings.strategy != "group" or groups.shape != shape[1:] or groups.min() < 0 or groups.max() >= grid[1]:
            return None

        if is_packed and settings.num_bits == 8:  # As many bytes, and nothing left to do at each matmul.
            values = unpack_from_int32(values, settings.num_bits, shape)
        zero_points = None if zero_points is None else zero_points.reshape(grid)
        return CompressedWeight(values, scales.reshape(grid), zero_points, groups, shape[1], settings, dtype)

    def _grid(self, shape: Sequence[int]) -> tuple[int, ...] | None:
        """The scales' shape. None if the groups do not divide the rows' length."""
        settings, (rows, columns) = self._settings, shape
        if settings.strategy == "group":
            return None if columns % settings.group_size else (rows, columns // settings.group_size)
        if settings.strategy == "block":
            return grid_of(shape, settings.block_structure)
        return (rows if settings.strategy == "channel" else 1, 1)

    def _words(self, count: int) -> int:
        return -(-count * self._settings.num_bits // 32)


class CompressedTensors(StoredFormat):
    name = "compressed-tensors"
    endings: ClassVar = {
        "_packed": ("", "values"),
        "_scale": ("", "scales"),
        "_zero_point": ("", "zero_points"),
        "_g_idx": ("", "groups"),
        "_shape": ("", "shape"),
    }

    def __init__(self, settings: dict[str, Any]) -> None:
        if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise UnreadableFormat("a sparsity_config")
        for key in ("transform_config", "moe_sparsity_config"):
            if settings.get(key):
                raise UnreadableFormat(f"a {key}")
        self._ignored = settings.get("ignore") or []
        self._schemes: dict[str, Scheme] = {}
        for group in (settings.get("config_groups") or {}).values():
            if group.get("weights"):
                self._schemes |= dict.fromkeys(group["targets"], Scheme(group, settings.get("format")))

    def open(self, modules: Sequence[str], parts: dict[str, Tensor], dtype: torch.dtype) -> PackedTensor:
        if self._is_stack(parts["values"]) and "shape" in parts:  # Of the whole stack, or of each expert.
            parts = parts | {"shape": parts["shape"][..., -2:].expand(len(parts["values"]), 2)}
        return super().open(modules, parts, dtype)

    def emulate(
        self, modules: Sequence[str], shape: Sequence[int], dtype: torch.dtype, *, is_expert: bool
    ) -> FrozenWeight | None:
        if any(is_match(module, _LINEAR, self._ignored) for module in modules):
            return None
        scheme = next(self._targeting(modules), None)
        return scheme.emulate(shape, dtype) if scheme else None

    def _matrix(self, modules: Sequence[str], parts: dict[str, Tensor], dtype: torch.dtype) -> FrozenWeight:
        # The targets may use the names of another Transformers version, or another class. The tensors then decide.
        for scheme in (*self._targeting(modules), *self._schemes.values()):
            if weight := scheme.adopt(parts, dtype):
                return weight
        raise UnreadableFormat(f"{describe(parts)}, which fit none of the config_groups")

    def _targeting(self, modules: Sequence[str]) -> Iterator[Scheme]:
        """Those that name the module come before those that name its class."""
        targets = [target for module in modules for target in match_targets(module, _LINEAR, self._schemes)]
        return (self._schemes[target] for target in sorted(targets, key="Linear".__eq__))


def _fills(part: Tensor, grid: tuple[int, ...]) -> bool:
    return part.shape == grid or (grid[1] == 1 and part.ndim < 2 and part.numel() == grid[0])
