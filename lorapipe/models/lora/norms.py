"""The size of what each adapter adds to its weight, and the cap on it."""

from collections.abc import Iterator

import torch
from peft.tuners.lora import LoraLayer
from torch import nn

from lorapipe.models.lora.experts import ExpertAdapters
from lorapipe.models.lora.linear import LowRank, low_rank_of


@torch.no_grad()
def cap_adapter_norms(stage: nn.Module, adapter: str, cap: float | None) -> list[float]:
    """Shrink each scaled ‖B·A‖ that is over the cap, and return the norms from before, expert by expert."""
    norms = []
    for down, up, scale, _ in _matrices(stage, adapter):
        # ‖BA‖² is the sum of (BᵀB)∘(AAᵀ), and both of those are rank by rank.
        squared = ((up.mT.float() @ up.float()) * (down.float() @ down.mT.float())).sum(dim=(-2, -1), keepdim=True)
        norm = scale * squared.clamp(min=0).sqrt()
        if cap is not None:
            shrink = (cap / norm).clamp(max=1).sqrt()
            down.mul_(shrink)
            up.mul_(shrink)
        norms.append(norm.flatten())
    return torch.cat(norms).tolist() if norms else []


def _matrices(stage: nn.Module, adapter: str) -> Iterator[LowRank]:
    for module in stage.modules():
        if isinstance(module, ExpertAdapters) and adapter in module.lora_A:
            yield module.stacked(adapter)
        elif isinstance(module, LoraLayer) and adapter in module.lora_A:
            yield low_rank_of(module, adapter)
        elif isinstance(module, LoraLayer) and adapter in module.lora_embedding_A:
            yield LowRank(module.lora_embedding_A[adapter], module.lora_embedding_B[adapter], module.scaling[adapter])
