"""The size of what each adapter adds to its weight, and the cap on it."""

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from lorapipe.models.lora.linear import ADAPTER, LowRank, low_rank_of
from lorapipe.models.ops.experts import ExpertAdapters


@torch.no_grad()
def cap_adapter_norms(stage: nn.Module, cap: float | None) -> list[float]:
    """Shrink each scaled ‖B·A‖ that is over the cap, and return the norms from before, expert by expert."""
    norms = []
    for down, up, scale, _ in _adapters(stage):
        # ‖BA‖² is the sum of (BᵀB)∘(AAᵀ), and both of those are rank by rank.
        squared = ((up.mT.float() @ up.float()) * (down.float() @ down.mT.float())).sum(dim=(-2, -1), keepdim=True)
        norm = scale * squared.clamp(min=0).sqrt()
        if cap is not None:
            shrink = (cap / norm).clamp(max=1).sqrt()
            down.mul_(shrink)
            up.mul_(shrink)
        norms.append(norm.flatten())
    return torch.cat(norms).tolist() if norms else []


def _adapters(stage: nn.Module) -> list[LowRank]:
    adapters = []
    for module in stage.modules():
        if isinstance(module, ExpertAdapters):
            adapters.append(module.stacked())
        elif isinstance(module, LoraLayer) and ADAPTER in module.lora_A:
            adapters.append(low_rank_of(module))
        elif isinstance(module, LoraLayer):
            down: Tensor = module.lora_embedding_A[ADAPTER]
            adapters.append(LowRank(down, module.lora_embedding_B[ADAPTER], module.scaling[ADAPTER]))
    return adapters
