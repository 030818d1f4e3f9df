"""A frozen matrix's matmul inside a compiled layer. If the compiler saw the expanded matrix, it would keep it."""

from typing import Any

import torch
from torch import Tensor

from lorapipe.models.opaque import opaque
from lorapipe.models.quantization.frozen import FrozenWeight, PlainWeight, weight_of


def frozen_matmul(inputs: Tensor, weight: FrozenWeight) -> Tensor:
    """[tokens, outputs], from [tokens, inputs]."""
    if isinstance(weight, PlainWeight) and weight.matrix.dtype == inputs.dtype:
        return inputs @ weight.matrix.mT
    return _FrozenMatmul.apply(inputs, weight.handle, *weight.shape)


class _FrozenMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, handle: Tensor, outputs: int, width: int) -> Tensor:
        ctx.save_for_backward(handle)
        ctx.width = width
        return _frozen_matmul(inputs, handle, outputs, False)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        (handle,) = ctx.saved_tensors
        return _frozen_matmul(gradients[0], handle, ctx.width, True), None, None, None


@opaque(lambda inputs, handle, width, back: inputs.new_empty(inputs.shape[0], width))
def _frozen_matmul(inputs: Tensor, handle: Tensor, width: int, back: bool) -> Tensor:
    if back:
        return weight_of(handle).multiply_back(inputs)
    weight_of(handle).multiply(inputs, out := inputs.new_empty(len(inputs), width))
    return out
