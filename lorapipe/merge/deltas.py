"""What an adapter adds to one weight."""

from dataclasses import dataclass

import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import Tensor

from lorapipe.merge.rounding import Rounder, RoundingTotals
from lorapipe.models.lora.experts import ExpertAdapters
from lorapipe.models.lora.linear import LowRank, low_rank_of

ELEMENTS_AT_ONCE = 2**22
"""PEFT's own merge would hold several float32 copies of a whole embedding, or of all of a layer's experts."""


@dataclass(frozen=True)
class Delta:
    adapter: LowRank
    """With a leading axis of experts, which has length one for a plain matrix."""
    is_transposed: bool
    """The weight is stored as [inputs, outputs]."""
    magnitude: Tensor | None
    """DoRA's norm for each output."""

    @classmethod
    def of(cls, layer: LoraLayer, adapter: str) -> "Delta":
        if isinstance(layer, ParamWrapper):
            is_transposed = layer.get_param().ndim == 3 and getattr(layer.get_base_layer(), "is_transposed", False)
            return cls(ExpertAdapters(layer).stacked(adapter), is_transposed, None)
        is_embedding = adapter in layer.lora_embedding_A
        if is_embedding:
            down, up = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
        else:
            down, up, *_ = low_rank_of(layer, adapter)
        return cls(
            # Flattened, a convolution is a matrix too.
            LowRank(down.flatten(1)[None], up.flatten(1)[None], layer.scaling[adapter]),
            is_embedding or getattr(layer, "fan_in_fan_out", False),
            layer.lora_magnitude_vector[adapter].weight.flatten() if layer.use_dora[adapter] else None,
        )

    def added_to(self, weight: Tensor, rounder: Rounder, totals: RoundingTotals) -> Tensor:
        """Summed in float32, and rounded once."""
        merged = torch.empty(weight.shape, dtype=rounder.dtype)
        downs, ups, scale, *_ = self.adapter
        for source, target, down, up in zip(self._matrices(weight), self._matrices(merged), downs, ups, strict=True):
            rows_at_once = max(1, ELEMENTS_AT_ONCE // source.shape[1])
            for start in range(0, len(source), rows_at_once):
                rows = slice(start, start + rows_at_once)
                before = source[rows].float()
                block = torch.addmm(before, up[rows].float(), down.float(), alpha=scale)
                if self.magnitude is not None:
                    block *= (self.magnitude[rows].float() / block.norm(dim=1))[:, None]
                target[rows] = rounder(block)
                totals.add(before, block, target[rows])
        return merged

    def _matrices(self, weight: Tensor) -> Tensor:
        """The weight as [experts, outputs, inputs]; a view, if it is contiguous."""
        experts, outputs = self.adapter.up.shape[:2]
        return weight.reshape(experts, -1, outputs).mT if self.is_transposed else weight.reshape(experts, outputs, -1)
