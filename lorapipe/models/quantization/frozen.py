"""Matrices that do not train, in whatever form they are stored.

They are neither parameters nor buffers, so DeepSpeed does not move, cast or broadcast them. Each is expanded for one
matmul and dropped, in the backward pass too.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import bitsandbytes as bnb
import torch
from bitsandbytes.functional import QuantState
from torch import Tensor

Move = Callable[[Tensor], Tensor]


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
        """A copy with `move` applied to each large tensor that it stores."""

    def multiply(self, inputs: Tensor, out: Tensor) -> None:
        weight = self.dequantize()
        if weight.dtype == inputs.dtype:
            torch.mm(inputs, weight.mT, out=out)
        else:
            out.copy_(inputs.to(weight.dtype) @ weight.mT)

    def multiply_back(self, gradient: Tensor) -> Tensor:
        weight = self.dequantize()
        return (gradient.to(weight.dtype) @ weight).to(gradient.dtype)

    @property
    def nbytes(self) -> int:
        sizes = []

        def count(tensor: Tensor) -> Tensor:
            sizes.append(tensor.nbytes)
            return tensor

        self.moved(count)
        return sum(sizes)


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


@dataclass(frozen=True)
class FourBitWeight(FrozenWeight):
    packed: Tensor
    state: QuantState

    @property
    def shape(self) -> torch.Size:
        return self.state.shape

    def dequantize(self) -> Tensor:
        return bnb.functional.dequantize_4bit(self.packed, self.state)

    def moved(self, move: Move) -> Self:
        return replace(self, packed=move(self.packed), state=QuantState(**self._state_fields(move)))

    def _state_fields(self, move: Move) -> dict[str, Any]:
        names = ("shape", "code", "blocksize", "quant_type", "dtype", "offset", "state2")
        return {"absmax": move(self.state.absmax), **{name: getattr(self.state, name) for name in names}}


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
        out.copy_(bnb.matmul(inputs, self.integers, state=state))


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


def transposed(weight: FrozenWeight) -> FrozenWeight:
    return weight.original if isinstance(weight, TransposedWeight) else TransposedWeight(weight)
