"""The size of what each adapter adds to its weight, and the cap on it."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from lorapipe.models.lora.experts import ExpertAdapters
from lorapipe.models.lora.linear import LowRank, low_rank_of

STACKED_AT_ONCE = 2**24
"""Adapter weights that are copied into one stack, which bounds the memory that the norms take."""


@torch.no_grad()
def cap_adapter_norms(stage: nn.Module, adapter: str, cap: float | None) -> Tensor:
    """Shrink each scaled ‖B·A‖ that is over the cap, and return the norms from before, expert by expert.

    They stay on the device, and come in no particular order.
    """
    norms = [_cap_together(alike, cap) for alike in _batches(stage, adapter)]
    return torch.cat(norms) if norms else torch.empty(0)


def _cap_together(alike: list[LowRank], cap: float | None) -> Tensor:
    downs, ups = [each.down for each in alike], [each.up for each in alike]
    down, up = torch.stack(downs).float(), torch.stack(ups).float()
    # ‖BA‖² is the sum of (BᵀB)∘(AAᵀ), and both of those are rank by rank.
    squared = ((up.mT @ up) * (down @ down.mT)).sum(dim=(-2, -1), keepdim=True)
    norms = alike[0].scale * squared.clamp(min=0).sqrt()
    if cap is not None:
        shrink = (cap / norms).clamp(max=1).sqrt()
        torch._foreach_copy_(downs, down.mul_(shrink).unbind())
        torch._foreach_copy_(ups, up.mul_(shrink).unbind())
    return norms.flatten()


def _batches(stage: nn.Module, adapter: str) -> Iterator[list[LowRank]]:
    """Adapters of the same shapes and scale."""
    groups = defaultdict(list)
    for each in _matrices(stage, adapter):
        groups[each.down.shape, each.up.shape, each.scale].append(each)
    for (down, up, _), group in groups.items():
        size = max(1, STACKED_AT_ONCE // (down.numel() + up.numel()))
        yield from (group[start : start + size] for start in range(0, len(group), size))


def _matrices(stage: nn.Module, adapter: str) -> Iterator[LowRank]:
    for module in stage.modules():
        if isinstance(module, ExpertAdapters) and adapter in module.lora_A:
            yield module.stacked(adapter)
        elif isinstance(module, LoraLayer) and adapter in module.lora_A:
            yield low_rank_of(module, adapter)
        elif isinstance(module, LoraLayer) and adapter in module.lora_embedding_A:
            yield LowRank(module.lora_embedding_A[adapter], module.lora_embedding_B[adapter], module.scaling[adapter])
