"""A frozen matrix's matmul inside a compiled layer. If the compiler saw the expanded matrix, it would keep it."""

from typing import Any

import torch
from torch import Tensor

from lorapipe.models.opaque import opaque
from lorapipe.models.quantization.frozen import FrozenWeight, PlainWeight, weight_of


def frozen_matmul(
    inputs: Tensor,
    weight: FrozenWeight,
    bottleneck: Tensor | None = None,
    up: Tensor | None = None,
    down: Tensor | None = None,
) -> Tensor:
    """`inputs @ weight.T + bottleneck @ up.T`, where the large matmul adds to the small one at no cost.

    It does so on the way back too, if it is given the `down` that made the bottleneck of the detached inputs.
    """
    held = weight.matrix if isinstance(weight, PlainWeight) else weight.handle
    return _FrozenMatmul.apply(inputs, held, bottleneck, up, down, *weight.shape)


class _FrozenMatmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, held: Tensor, bottleneck: Any, up: Any, down: Any, outputs: int, width: int
    ) -> Tensor:
        ctx.save_for_backward(held, bottleneck, up, down)
        ctx.width = width
        return _frozen_matmul(inputs, held, bottleneck, None if up is None else up.mT, outputs, False)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradient = gradients[0]
        held, bottleneck, up, down = ctx.saved_tensors
        narrow, up_gradient = (None, None) if up is None else (gradient @ up, gradient.mT @ bottleneck)
        back = _frozen_matmul(gradient, held, narrow, down, ctx.width, True)
        return back, None, narrow, up_gradient, None, None, None


@opaque(lambda inputs, held, left, right, width, back: inputs.new_empty(inputs.shape[0], width))
def _frozen_matmul(
    inputs: Tensor, held: Tensor, left: Tensor | None, right: Tensor | None, width: int, back: bool
) -> Tensor:
    """`held` is the plain matrix, or the handle of a stored one."""
    weight = PlainWeight(held) if held.ndim else weight_of(held).on_device()
    if left is not None and right is not None:
        return weight.add_product(left @ right, inputs, back=back)
    if back:
        return weight.multiply_back(inputs)
    weight.multiply(inputs, out := inputs.new_empty(len(inputs), width))
    return out
