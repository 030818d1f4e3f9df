"""Matrices that do not train, in whatever form they are stored.

They are neither parameters nor buffers, so DeepSpeed does not move, cast or broadcast them. Each is expanded for one
matmul and dropped, in the backward pass too.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self
from weakref import WeakValueDictionary

import bitsandbytes as bnb
import torch
import torch.nn.functional as F
from bitsandbytes.functional import QuantState
from torch import Tensor

Move = Callable[[Tensor], Tensor]

_BY_HANDLE: WeakValueDictionary[int, "FrozenWeight"] = WeakValueDictionary()


class FrozenWeight(ABC):
    """An [outputs, inputs] matrix."""

    @property
    @abstractmethod
    def shape(self) -> torch.Size: ...

    @abstractmethod
    def dequantize(self) -> Tensor:
        """The matrix, in the dtype of its matmuls."""

    @abstractmethod
    def moved(self, move: Move) -> "FrozenWeight":
        """A copy with `move` applied to each tensor that is this matrix's own."""

    @property
    def layout(self) -> Hashable | None:
        """Equal for matrices that differ only in their tensors' values. None if `dequantize_stacked` cannot work."""
        return None

    def dequantize_stacked(self) -> Tensor:
        """[experts, outputs, inputs], once each of its tensors has been given the experts as a first axis."""
        raise NotImplementedError

    @cached_property
    def handle(self) -> Tensor:
        """Stands for the matrix in a compiled graph, which takes only tensors. `weight_of` finds it again."""
        _BY_HANDLE[id(self)] = self
        return torch.tensor(id(self), device="cpu")

    def on_device(self) -> "FrozenWeight":
        return self

    def multiply(self, inputs: Tensor, out: Tensor) -> None:
        weight = self.dequantize()
        if weight.dtype == inputs.dtype:
            torch.mm(inputs, weight.mT, out=out)
        else:
            out.copy_(inputs.to(weight.dtype) @ weight.mT)

    def multiply_back(self, gradient: Tensor) -> Tensor:
        weight = self.dequantize()
        return (gradient.to(weight.dtype) @ weight).to(gradient.dtype)

    def add_product(self, total: Tensor, inputs: Tensor, *, back: bool) -> Tensor:
        """Adds what `multiply` or `multiply_back` gives to `total`, and returns that."""
        weight = self.dequantize() if back else self.dequantize().mT
        if weight.dtype == inputs.dtype:
            return total.addmm_(inputs, weight)
        return total.add_(inputs.to(weight.dtype) @ weight)

    @property
    def tensors(self) -> list[Tensor]:
        found = []

        def note(tensor: Tensor) -> Tensor:
            found.append(tensor)
            return tensor

        self.moved(note)
        return found

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def _layout(self, *settings: Hashable) -> Hashable:
        return type(self), settings, *((tensor.shape, tensor.dtype) for tensor in self.tensors)


def weight_of(handle: Tensor) -> FrozenWeight:
    return _BY_HANDLE[int(handle)]


@dataclass(frozen=True)
class PlainWeight(FrozenWeight):
    matrix: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.matrix.shape

    def dequantize(self) -> Tensor:
        return self.matrix

    def moved(self, move: Move) -> Self:
        return replace(self, matrix=move(self.matrix))

    @property
    def layout(self) -> Hashable:
        return self._layout()

    def dequantize_stacked(self) -> Tensor:
        return self.matrix


@dataclass(frozen=True)
class FourBitWeight(FrozenWeight):
    packed: Tensor
    state: QuantState

    @property
    def shape(self) -> torch.Size:
        return self.state.shape

    def dequantize(self) -> Tensor:
        return dequantize_4bit(self.packed, self.state)

    def moved(self, move: Move) -> Self:
        packed, state = move(self.packed), _with(self.state, absmax=move(self.state.absmax))
        if state.nested:
            state.offset, state.state2 = move(state.offset), _with(state.state2, absmax=move(state.state2.absmax))
        return replace(self, packed=packed, state=state)

    @property
    def layout(self) -> Hashable | None:
        state = self.state
        return None if self.shape.numel() % state.blocksize else self._layout(state.shape, state.quant_type)

    def dequantize_stacked(self) -> Tensor:
        state, scales = self.state, self.state.absmax
        if inner := state.state2:  # The scales are quantized too, in blocks that must not span two experts.
            padded = F.pad(scales, (0, -scales.shape[1] % inner.blocksize))
            expanded = bnb.functional.dequantize_blockwise(padded, _with(inner, absmax=inner.absmax.flatten()))
            scales = expanded[:, : scales.shape[1]] + state.offset.view(-1, 1)
        shape = torch.Size((len(scales) * self.shape[0], self.shape[1]))
        state = _with(state, absmax=scales.flatten(), shape=shape, offset=None, state2=None)
        return dequantize_4bit(self.packed.flatten(0, 1), state).view(len(scales), *self.shape)


def dequantize_4bit(packed: Tensor, state: QuantState) -> Tensor:
    """bitsandbytes' kernel for AVX-512 takes the wrong scales unless each row starts a block."""
    count = math.prod(state.shape)
    if state.shape[-1] % state.blocksize == 0:
        return bnb.functional.dequantize_4bit(packed, state)
    width = count if count % state.blocksize else state.blocksize
    by_block = _with(state, shape=torch.Size((count // width, width)))
    return bnb.functional.dequantize_4bit(packed.view(-1, 1), by_block).view(state.shape)


def _with(state: QuantState, **changes: Any) -> QuantState:
    names = ("absmax", "shape", "code", "blocksize", "quant_type", "dtype", "offset", "state2")
    return QuantState(**{name: getattr(state, name) for name in names} | changes)


@dataclass(frozen=True)
class Int8Weight(FrozenWeight):
    """LLM.int8: the forward matmul quantizes its inputs too, all but the outliers."""

    integers: Tensor
    row_maxima: Tensor
    threshold: float
    dtype: torch.dtype

    @property
    def shape(self) -> torch.Size:
        return self.integers.shape

    def dequantize(self) -> Tensor:
        return bnb.functional.int8_vectorwise_dequant(self.integers, self.row_maxima).to(self.dtype)

    def moved(self, move: Move) -> Self:
        return replace(self, integers=move(self.integers), row_maxima=move(self.row_maxima))

    def multiply(self, inputs: Tensor, out: Tensor) -> None:
        state = bnb.MatmulLtState()
        state.CB, state.SCB = self.integers, self.row_maxima
        # Looking for outliers reads values, which a meta tensor lacks.
        state.threshold, state.has_fp16_weights = 0.0 if inputs.is_meta else self.threshold, False
        state.is_training = False  # Or a CPU would expand the matrix, and give other numbers than a GPU.
        out.copy_(bnb.matmul(inputs, self.integers, state=state))

    def add_product(self, total: Tensor, inputs: Tensor, *, back: bool) -> Tensor:
        if back:
            return super().add_product(total, inputs, back=True)
        self.multiply(inputs, product := torch.empty_like(total))
        return total.add_(product)


@dataclass(frozen=True)
class HqqWeight(FrozenWeight):
    packed: Tensor
    meta: dict[str, Any]

    @property
    def shape(self) -> torch.Size:
        return self.meta["shape"]

    def dequantize(self) -> Tensor:
        from hqq.core.quantize import Quantizer  # Slow to import, and most runs never need it.

        return Quantizer.dequantize(self.packed, self.meta)

    def moved(self, move: Move) -> Self:
        meta = self.meta | {name: move(self.meta[name]) for name in ("scale", "zero")}
        return replace(self, packed=move(self.packed), meta=meta)

    @property
    def layout(self) -> Hashable:
        return self._layout(*(self.meta[name] for name in ("shape", "nbits", "axis", "group_size")))

    def dequantize_stacked(self) -> Tensor:
        """HQQ packs along the first axis and scales along the last two, so the experts can lie between."""
        from hqq.core.quantize import Quantizer

        count, rows, columns = self.packed.shape
        side_by_side = self.packed.transpose(0, 1).reshape(rows, count * columns)
        if self.meta["view_as_float"]:
            side_by_side = side_by_side.view(self.meta["unpack_view_dtype"])
        levels = Quantizer.unpack[self.meta["packing"]](side_by_side, dtype=self.meta["compute_dtype"])
        levels = levels.unflatten(1, (count, -1)).transpose(0, 1)
        levels = levels[:, : self.shape.numel() // levels.shape[2]]  # Three bits are packed with padding.
        return ((levels - self.meta["zero"]) * self.meta["scale"]).reshape(count, *self.shape)


@dataclass(frozen=True)
class JoinedWeight(FrozenWeight):
    """Matrices with their outputs end to end, each with its own scales, like an expert's gate and up projections."""

    parts: tuple[FrozenWeight, ...]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]))

    def dequantize(self) -> Tensor:
        return torch.cat([part.dequantize() for part in self.parts])

    def moved(self, move: Move) -> Self:
        return replace(self, parts=tuple(part.moved(move) for part in self.parts))

    @property
    def layout(self) -> Hashable | None:
        layouts = tuple(part.layout for part in self.parts)
        return None if None in layouts else layouts

    def dequantize_stacked(self) -> Tensor:
        return torch.cat([part.dequantize_stacked() for part in self.parts], dim=1)


@dataclass(frozen=True)
class TransposedWeight(FrozenWeight):
    original: FrozenWeight

    @property
    def shape(self) -> torch.Size:
        return self.original.shape[::-1]

    def dequantize(self) -> Tensor:
        return self.original.dequantize().mT

    def moved(self, move: Move) -> Self:
        return replace(self, original=self.original.moved(move))

    @property
    def layout(self) -> Hashable | None:
        return self.original.layout and self._layout(self.original.layout)

    def dequantize_stacked(self) -> Tensor:
        return self.original.dequantize_stacked().mT


def transposed(weight: FrozenWeight) -> FrozenWeight:
    return weight.original if isinstance(weight, TransposedWeight) else TransposedWeight(weight)
