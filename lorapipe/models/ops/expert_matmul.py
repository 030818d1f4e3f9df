"""Multiplying each of a dispatch's rows by its own expert's matrix: on `grouped_mm`, or a group at a time."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lorapipe.models.opaque import opaque
from lorapipe.models.ops.expert_groups import Dispatch, Tile, tiles
from lorapipe.models.quantization.frozen import FrozenWeight, weight_of

ALIGNMENT = 8
"""`grouped_mm` takes matrices whose sides are multiples of this."""


def frozen_expert_matmul(inputs: Tensor, stack: FrozenWeight | Tensor, dispatch: Dispatch) -> Tensor:
    """[rows, outputs], by a stack of [experts, outputs, inputs]."""
    held = stack if isinstance(stack, Tensor) else stack.handle
    return _Frozen.apply(inputs, held, dispatch.experts, dispatch.groups, stack.shape[1], stack.shape[2])


def low_rank_expert_matmul(inputs: Tensor, down: Tensor, up: Tensor, scale: float, dispatch: Dispatch) -> Tensor:
    """[rows, outputs], by [experts, rank, inputs] and then by [experts, outputs, rank]."""
    down, up = down.to(inputs.dtype), up.to(inputs.dtype).mT
    if dispatch.groups is not None:
        down, up = down.index_select(0, dispatch.experts), up.index_select(0, dispatch.experts)
    elif missing := -down.shape[1] % ALIGNMENT:
        down, up = F.pad(down, (0, 0, 0, missing)), F.pad(up, (0, 0, 0, missing))
    bottleneck = _Trained.apply(inputs, down.contiguous().mT, dispatch.experts, dispatch.groups)
    return _Trained.apply(bottleneck * scale, up.contiguous(), dispatch.experts, dispatch.groups)


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, stack: Tensor, experts: Tensor, groups: Tensor | None, outputs: int, width: int
    ) -> Tensor:
        ctx.save_for_backward(stack, experts, groups)
        ctx.width = width
        return _frozen_experts(inputs, stack, experts, groups, outputs, False)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        stack, experts, groups = ctx.saved_tensors
        return _frozen_experts(gradients[0], stack, experts, groups, ctx.width, True), None, None, None, None, None


class _Trained(torch.autograd.Function):
    """By [experts, inputs, outputs], in the dispatch's order."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, matrices: Tensor, experts: Tensor, groups: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, matrices, experts, groups)
        return _expert_matmul(inputs, matrices, experts, groups)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, matrices, *layout = ctx.saved_tensors
        back = _expert_matmul(gradients[0], matrices.mT, *layout) if ctx.needs_input_grad[0] else None
        return back, _expert_outer_sums(inputs, gradients[0], *layout), None, None


@opaque(lambda inputs, stack, experts, groups, width, back: inputs.new_empty(inputs.shape[0], width))
def _frozen_experts(
    inputs: Tensor, stack: Tensor, experts: Tensor, groups: Tensor | None, width: int, back: bool
) -> Tensor:
    """`stack` is the plain matrices, or the handle of stored ones."""
    stored: Any = stack if stack.ndim else weight_of(stack).on_device()

    def oriented(chosen: Any) -> Tensor:
        matrices = chosen if isinstance(chosen, Tensor) else chosen.dequantize()
        return matrices if back else matrices.mT

    def multiply(tile: Tile, rows: Tensor, out: Tensor) -> None:
        chosen = stored[experts[tile.experts] if len(rows) > 1 else tile.first_expert]
        if len(rows) == 1 and not back and isinstance(chosen, FrozenWeight):
            chosen.multiply(rows[0], out[0])  # LLM.int8 has a matmul of its own.
        elif (matrices := oriented(chosen)).dtype == rows.dtype:
            torch.bmm(rows, matrices.expand(len(rows), -1, -1), out=out)
        else:
            out.copy_(rows.to(matrices.dtype) @ matrices)

    if groups is not None:
        return _by_group(inputs, groups, width, multiply)
    matrices = oriented(stored)
    return F.grouped_mm(inputs.to(matrices.dtype).contiguous(), matrices, offs=experts).to(inputs.dtype)


@opaque(lambda inputs, matrices, *_: inputs.new_empty(inputs.shape[0], matrices.shape[2]))
def _expert_matmul(inputs: Tensor, matrices: Tensor, experts: Tensor, groups: Tensor | None) -> Tensor:
    if groups is None:
        return F.grouped_mm(inputs.contiguous(), matrices, offs=experts)
    return _by_group(
        inputs, groups, matrices.shape[2], lambda tile, rows, out: torch.bmm(rows, matrices[tile.experts], out=out)
    )


@opaque(lambda left, right, experts, groups: left.new_empty(experts.shape[0], left.shape[1], right.shape[1]))
def _expert_outer_sums(left: Tensor, right: Tensor, experts: Tensor, groups: Tensor | None) -> Tensor:
    """[experts, left's width, right's width]: each expert's `left.T @ right`, over its own rows."""
    if groups is None:
        # On Blackwell the kernel leaves stale values for an expert without rows.
        is_idle = experts.diff(prepend=experts.new_zeros(1)) == 0
        return F.grouped_mm(left.contiguous().mT, right.contiguous(), offs=experts).masked_fill_(
            is_idle[:, None, None], 0
        )
    sums = left.new_zeros(len(experts), left.shape[1], right.shape[1])
    for tile in tiles(groups):
        torch.bmm(tile.of(left).mT, tile.of(right), out=sums[tile.experts])
    return sums


def _by_group(inputs: Tensor, groups: Tensor, width: int, multiply: Callable[[Tile, Tensor, Tensor], Any]) -> Tensor:
    outputs, end = inputs.new_empty(len(inputs), width), 0
    for tile in tiles(groups):
        multiply(tile, tile.of(inputs), tile.of(outputs))
        end = tile.rows.stop
    if end < len(outputs):
        outputs[end:] = 0
    return outputs
