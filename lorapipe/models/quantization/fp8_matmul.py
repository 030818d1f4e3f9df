"""Multiplying by a frozen matrix in FP8, with one scale for each token and one for each of the matrix's rows.

The kernel is given scales of one, which is the form that every device takes. The real ones are applied to its result.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from lorapipe.models.checks import output_and_gradients, passes_check, random_tensors
from lorapipe.models.opaque import opaque
from lorapipe.models.quantization.frozen import FrozenWeight, Move, PlainWeight, weight_of

FP8 = torch.float8_e4m3fn
ALIGNMENT = 16
"""The kernel takes matrices whose sides are multiples of this."""
ROUNDING = 0.1
"""The relative error that three bits of mantissa may cause in one matmul."""


@dataclass(frozen=True)
class Fp8Operand(FrozenWeight):
    """A matrix that stays in the form it is stored in, and is rounded to FP8 for each matmul."""

    stored: FrozenWeight
    row_scales: Tensor
    """[outputs]"""
    rounds_in_evals: bool

    @classmethod
    def of(cls, stored: FrozenWeight, matrix: Tensor, *, rounds_in_evals: bool = False) -> Self:
        return cls(stored, _scales(matrix)[:, 0], rounds_in_evals)

    @property
    def shape(self) -> torch.Size:
        return self.stored.shape

    def dequantize(self) -> Tensor:
        return self.stored.dequantize()

    def moved(self, move: Move) -> Self:
        return replace(self, stored=self.stored.moved(move), row_scales=move(self.row_scales))

    def rounded(self) -> Tensor:
        """The matrix in FP8, with each row divided by its scale."""
        return torch.div(
            self.dequantize(), self.row_scales[:, None], out=self.row_scales.new_empty(self.shape, dtype=FP8)
        )


def in_evals(weight: FrozenWeight) -> FrozenWeight:
    """An eval should measure the model that will be exported, and that is not rounded."""
    return weight.stored if isinstance(weight, Fp8Operand) and not weight.rounds_in_evals else weight


def fp8_matmul(inputs: Tensor, weight: Fp8Operand) -> Tensor:
    """[tokens, outputs], from [tokens, inputs]."""
    return _Fp8Matmul.apply(inputs, weight.handle, weight.row_scales, weight.shape[1])


def fp8_passes_check(device: torch.device, dtype: torch.dtype) -> bool:
    def run_both() -> Iterator[tuple[Tensor, Tensor]]:
        inputs, matrix = random_tensors([(37, 4 * ALIGNMENT), (3 * ALIGNMENT, 4 * ALIGNMENT)], device, dtype)
        weight = Fp8Operand.of(PlainWeight(matrix), matrix)
        found = output_and_gradients(lambda inputs: fp8_matmul(inputs, weight), [inputs])
        yield from zip(found, output_and_gradients(lambda inputs: inputs @ matrix.mT, [inputs]), strict=True)

    return passes_check("fp8_matmul", run_both, ROUNDING)


class _Fp8Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, handle: Tensor, row_scales: Tensor, width: int) -> Tensor:
        ctx.save_for_backward(handle, row_scales)
        ctx.width = width
        outputs = _scaled_matmul(inputs, handle, row_scales.shape[0], back=False) * row_scales
        # Compiled by torch 2.11, a cast that does nothing would lose the gradient.
        return outputs if outputs.dtype == inputs.dtype else outputs.to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        handle, row_scales = ctx.saved_tensors
        # On the way back the sum runs over the matrix's rows, so their scales go into the gradient.
        found = _scaled_matmul(gradients[0] * row_scales, handle, ctx.width, back=True)
        return found.to(gradients[0].dtype), None, None, None


def _scaled_matmul(inputs: Tensor, handle: Tensor, width: int, *, back: bool) -> Tensor:
    scales = _scales(inputs)
    return _fp8_matmul((inputs / scales).to(FP8), handle, width, back) * scales


def _scales(rows: Tensor) -> Tensor:
    largest = rows.abs().amax(dim=1, keepdim=True).float()
    return (largest / torch.finfo(FP8).max).clamp(min=torch.finfo(torch.float32).tiny)


@opaque(lambda inputs, handle, width, back: inputs.new_empty(inputs.shape[0], width, dtype=torch.bfloat16))
def _fp8_matmul(inputs: Tensor, handle: Tensor, width: int, back: bool) -> Tensor:
    weight: Any = weight_of(handle)
    # The kernel takes its second matrix column by column.
    matrix = weight.rounded().view(torch.uint8).mT.contiguous().view(FP8) if back else weight.rounded()
    one = torch.ones((), device=inputs.device)
    return torch._scaled_mm(inputs.contiguous(), matrix.mT, one, one, out_dtype=torch.bfloat16)
