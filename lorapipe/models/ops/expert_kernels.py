"""Which way a layer's experts are multiplied on a device, and the check of `grouped_mm`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from lorapipe.core.capabilities import Capabilities
from lorapipe.models.checks import output_and_gradients, passes_check, random_tensors, rounding_of
from lorapipe.models.ops.expert_groups import Dispatch
from lorapipe.models.ops.expert_matmul import ALIGNMENT, frozen_expert_matmul, low_rank_expert_matmul
from lorapipe.models.quantization.frozen import FrozenWeight
from lorapipe.models.quantization.stack import WeightList

FEW_EXPERTS = 8
"""Up to this many are not worth padding."""


@dataclass(frozen=True)
class ExpertKernels:
    """The most bytes of experts that each kernel dequantizes at once. On a CPU they should fit in its cache."""

    group_bytes: int = 2**22
    grouped_mm_bytes: int = 0
    """`grouped_mm` takes a whole stack. Zero where it is not used."""

    @classmethod
    def of(cls, capabilities: Capabilities, dtype: torch.dtype) -> "ExpertKernels":
        if not capabilities.is_gpu:
            return cls(grouped_mm_bytes=2**22)
        return cls(2**29, 2**31 if capabilities.has_grouped_mm and dtype == torch.bfloat16 else 0)

    def largest_group(self, stacks: tuple[FrozenWeight | Tensor, ...], dtype: torch.dtype) -> int | None:
        """The most experts in one batched matmul, or None for `grouped_mm`."""
        if any(isinstance(stack, WeightList) for stack in stacks):
            return 1
        count, size = stacks[0].shape[0], max(stack.shape.numel() for stack in stacks) * dtype.itemsize
        expanded = 1 if all(isinstance(stack, Tensor) for stack in stacks) else size
        is_aligned = not any(side % ALIGNMENT for stack in stacks for side in stack.shape[1:])
        if is_aligned and expanded <= self.grouped_mm_bytes:
            return None
        return max(1, self.group_bytes * count // size) if count > FEW_EXPERTS else 1

    def checked(self, device: torch.device, dtype: torch.dtype) -> "ExpertKernels":
        """Without `grouped_mm`, unless it gives on this device what the experts give one by one."""
        chosen = torch.arange(3 * 43, device=device).view(-1, 3).square() % 11  # Some experts get no token.
        stack, *inputs = random_tensors([(11, 48, 32), (43, 32), (11, 4, 32), (11, 48, 4)], device, dtype)

        def run(largest_group: int | None, hidden: Tensor, down: Tensor, up: Tensor) -> Tensor:
            dispatch = Dispatch.of(chosen, len(stack), largest_group)
            rows = dispatch.send(hidden)
            adapted = low_rank_expert_matmul(rows, down, up, 0.5, dispatch)
            return dispatch.receive(frozen_expert_matmul(rows, stack, dispatch) + adapted)

        def run_both() -> Iterator[tuple[Tensor, Tensor]]:
            yield from zip(*(output_and_gradients(partial(run, size), inputs) for size in (None, 1)), strict=True)

        if not self.grouped_mm_bytes or passes_check("grouped_mm", run_both, rounding_of(dtype)):
            return self
        return replace(self, grouped_mm_bytes=0)
