"""FP8 with a scale for each block, channel or tensor, as DeepSeek, Qwen, Mistral and Meta publish it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from lorapipe.models.quantization.formats.base import (
    StoredFormat,
    UnreadableFormat,
    describe,
    grid_of,
    on_meta,
    widened,
)
from lorapipe.models.quantization.frozen import FrozenWeight, Move

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
MICROSCALING_BLOCK = (1, 32)


@dataclass(frozen=True)
class Fp8Weight(FrozenWeight):
    values: Tensor
    """FP8; or int8 with two FP4 values a byte, as DeepSeek-V4 has its experts."""
    scales: Tensor
    """[row blocks, column blocks]. Bytes are UE8M0 exponents."""
    block: tuple[int, int]
    dtype: torch.dtype

    @property
    def shape(self) -> torch.Size:
        rows, columns = self.values.shape[-2:]
        return torch.Size((rows, 2 * columns if self.values.dtype == torch.int8 else columns))

    @property
    def layout(self) -> Hashable:
        return self._layout(self.block)

    def dequantize(self) -> Tensor:
        rows, columns = self.shape
        values, extra_rows, extra_columns = self.values, -rows % self.block[0], -columns % self.block[1]
        if extra_rows or extra_columns:  # Transformers takes whole blocks only.
            values = F.pad(values.view(torch.uint8), (0, extra_columns, 0, extra_rows)).view(values.dtype)
        parts = {"weight": values.flatten(0, -2), "weight_scale_inv": widened(self.scales, self.dtype).flatten(0, -2)}
        expanded = Fp8Dequantize(None).convert(parts)["weight"].unflatten(0, values.shape[:-1])
        return expanded[..., :rows, :columns].to(self.dtype)

    def dequantize_stacked(self) -> Tensor:
        return self.dequantize()

    def moved(self, move: Move) -> Self:
        return replace(self, values=move(self.values), scales=move(self.scales))


class Fp8(StoredFormat):
    name = "FP8"
    endings: ClassVar = {
        "_scale_inv": ("", "scales"),
        ".weight_scale": (".weight", "scales"),
        ".qscale_weight": (".weight", "scales"),
        ".scale": (".weight", "scales"),
    }

    def __init__(self, settings: dict[str, Any]) -> None:
        method = settings["quant_method"]
        self._has_byte_scales = method == "mxfp8" or settings.get("scale_fmt") == "ue8m0"
        self._has_fp4_experts = settings.get("expert_dtype") == "fp4"
        self._is_per_channel = method == "fbgemm_fp8"
        default = {"fp8": (128, 128), "mxfp8": MICROSCALING_BLOCK}.get(method)
        block = settings.get("weight_block_size", default)
        if block is not None and (len(block) != 2 or min(block) < 1):
            raise UnreadableFormat(f"weight_block_size = {block}")
        self._block = (block[0], block[1]) if block else None
        self._skipped = settings.get("modules_to_not_convert") or settings.get("ignored_layers") or []

    def emulate(
        self, modules: Sequence[str], shape: Sequence[int], dtype: torch.dtype, *, is_expert: bool
    ) -> FrozenWeight | None:
        if any(_is_within(module, pattern) for module in modules for pattern in self._skipped):
            return None
        rows, columns = shape
        if is_expert and self._has_fp4_experts:
            values, block = on_meta((rows, columns // 2), torch.int8), MICROSCALING_BLOCK
        else:
            values = on_meta(shape, torch.float8_e4m3fn)
            block = self._block or (1 if self._is_per_channel else rows, columns)
        scales = on_meta(grid_of(shape, block), torch.uint8 if self._has_byte_scales else torch.float32)
        return Fp8Weight(values, scales, block, dtype)

    def _matrix(self, modules: Sequence[str], parts: dict[str, Tensor], dtype: torch.dtype) -> FrozenWeight:
        values, scales = parts["values"], parts["scales"]
        if scales.dtype == torch.float8_e8m0fnu:
            scales = scales.view(torch.uint8)
        if scales.ndim < 2 or scales.numel() == 1:
            scales = scales.reshape(-1, 1)
        if values.ndim == 2 and (scales.is_floating_point() or scales.dtype == torch.uint8):
            for block in self._possible_blocks(values):
                weight = Fp8Weight(values, scales, block, dtype)
                if scales.shape == grid_of(weight.shape, block):
                    return weight
        raise UnreadableFormat(f"{describe(parts)}, with weight_block_size = {self._block and list(self._block)}")

    def _possible_blocks(self, values: Tensor) -> list[tuple[int, int]]:
        """Configs often leave out whether scales are by tensor or by channel, but the scales' shape tells."""
        rows, columns = values.shape
        if values.dtype == torch.int8:
            return [MICROSCALING_BLOCK] if 2 * columns % MICROSCALING_BLOCK[1] == 0 else []
        if values.dtype not in FP8_DTYPES:
            return []
        return [(rows, columns), (1, columns), *([self._block] if self._block else [])]


def _is_within(module: str, pattern: str) -> bool:
    return fnmatchcase(f".{module}.", f"*.{pattern}.*") if "*" in pattern else f".{pattern}." in f".{module}."
