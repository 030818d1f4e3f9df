"""GPT-OSS's experts: blocks of 32 FP4 values, each with a power of two as its scale."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from lorapipe.models.quantization.formats.base import StoredFormat, UnreadableFormat, describe, on_meta
from lorapipe.models.quantization.frozen import FrozenWeight, Move, transposed

BLOCK = 32


@dataclass(frozen=True)
class Mxfp4Weight(FrozenWeight):
    blocks: Tensor
    """[outputs, blocks, 16 bytes]."""
    scales: Tensor
    dtype: torch.dtype

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.blocks), self.blocks.shape[1] * BLOCK))

    @property
    def layout(self) -> Hashable:
        return self._layout()

    def dequantize(self) -> Tensor:
        # Laid out as a plain matrix is, so that its matmuls give the same bits.
        return self.moved(lambda part: part[None]).dequantize_stacked()[0].contiguous()

    def dequantize_stacked(self) -> Tensor:
        # bfloat16 holds every value exactly. Transformers answers on the CPU if the GPU is full.
        matrices = convert_moe_packed_tensors(self.blocks, self.scales, dtype=torch.bfloat16)
        return matrices.mT.to(self.blocks.device, self.dtype)

    def moved(self, move: Move) -> Self:
        return replace(self, blocks=move(self.blocks), scales=move(self.scales))


class Mxfp4(StoredFormat):
    name = "MXFP4"
    endings: ClassVar = {"_blocks": ("", "values"), "_scales": ("", "scales")}

    def emulate(
        self, modules: Sequence[str], shape: Sequence[int], dtype: torch.dtype, *, is_expert: bool
    ) -> FrozenWeight | None:
        if not is_expert or shape[1] % BLOCK:
            return None
        grid = shape[0], shape[1] // BLOCK
        return Mxfp4Weight(on_meta((*grid, BLOCK // 2), torch.uint8), on_meta(grid, torch.uint8), dtype)

    def _matrix(self, modules: Sequence[str], parts: dict[str, Tensor], dtype: torch.dtype) -> FrozenWeight:
        blocks, scales = parts["values"], parts["scales"]
        if blocks.shape != (*scales.shape, BLOCK // 2) or {blocks.dtype, scales.dtype} != {torch.uint8}:
            raise UnreadableFormat(describe(parts))
        # The tensor that they stand for is [inputs, outputs].
        return transposed(Mxfp4Weight(blocks, scales, dtype))

    def _is_stack(self, values: Tensor) -> bool:
        if values.ndim != 4:
            raise UnreadableFormat("MXFP4 blocks outside the experts")
        return True
