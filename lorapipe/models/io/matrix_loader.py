"""The frozen matrices of the decoder layers, each in the form and the place that it is held in."""

from collections.abc import Iterator

import torch
from torch import nn

from lorapipe.models.io.weights import WeightSource
from lorapipe.models.quantization.frozen import FrozenWeight, PlainWeight
from lorapipe.models.quantization.quantizer import Quantizer


class MatrixLoader:
    """A matrix that `is_transposed` is [inputs, outputs] in the model. What is returned is always [outputs, inputs]."""

    def __init__(self, source: WeightSource, quantizer: Quantizer, device: torch.device, dtype: torch.dtype) -> None:
        self._source, self._quantizer, self._device, self._dtype = source, quantizer, device, dtype

    def matrix(self, name: str, *, is_transposed: bool, is_held: bool) -> FrozenWeight | None:
        """None for a plain matrix, which stays a parameter unless it `is_held` for offloading or for FP8."""
        module_name = name.removesuffix(".weight")
        if parts := self._source.read_quantized(name):
            return self._quantizer.adopt(parts)
        if packed := self._source.read_packed(name, is_transposed=is_transposed):
            return self._place(module_name, packed[0])
        is_quantized = self._quantizer.applies_to(module_name) and not self._source.is_quantized
        if not is_quantized and not is_held:
            return None
        matrix = self._source.read(name).mT if is_transposed else self._source.read(name)
        if is_quantized:
            return self._quantizer.quantize(module_name, matrix)
        return PlainWeight(matrix.to(self._device, self._dtype))

    def experts(self, name: str, *, is_transposed: bool, is_offloaded: bool) -> Iterator[FrozenWeight] | nn.Parameter:
        """One matrix for each expert, made when it is asked for; or one parameter, if they are plain and stay put."""
        if packed := self._source.read_packed(name, is_transposed=is_transposed):
            return (self._place(name, matrix) for matrix in packed)
        matrices = self._source.read(name).mT if is_transposed else self._source.read(name)
        if not is_offloaded and not self._quantizer.applies_to(name):
            placed = matrices.to(self._device, self._dtype, copy=True, memory_format=torch.contiguous_format)
            return nn.Parameter(placed, requires_grad=False)
        return (self._quantizer.quantize(name, matrix) for matrix in matrices)

    def _place(self, module_name: str, packed: FrozenWeight) -> FrozenWeight:
        """On the device as it is stored, unless the config asks for another quantization."""
        placed = packed.moved(lambda part: part.to(self._device, copy=True, memory_format=torch.contiguous_format))
        if self._quantizer.applies_to(module_name):
            return self._quantizer.quantize(module_name, placed.dequantize())
        return placed
