"""The adapters on one projection of all of a layer's experts."""

from peft.tuners.lora import LoraLayer
from torch import nn

from lorapipe.models.lora.linear import LowRank, low_rank_of
from lorapipe.models.skeleton import is_transposed


class ExpertAdapters(nn.Module):
    """Takes over the matrices of PEFT's wrapper, without the frozen experts that it wraps."""

    def __init__(self, wrapper: LoraLayer) -> None:
        super().__init__()
        self.lora_A, self.lora_B, self.lora_dropout = wrapper.lora_A, wrapper.lora_B, wrapper.lora_dropout
        self.scaling, self.expert_count = wrapper.scaling, wrapper.num_experts
        # PEFT takes experts that do not declare it for [outputs, inputs], and so swaps the parts of A and B.
        base = wrapper.get_base_layer()
        self._is_swapped = is_transposed(base) and not hasattr(base, "is_transposed")
        self._active_adapter: str = wrapper.active_adapters[0]

    def active(self) -> LowRank | None:
        if self._active_adapter not in self.lora_A:
            return None
        stacked = self.stacked(self._active_adapter)
        return stacked._replace(down=stacked.up.mT, up=stacked.down.mT) if self._is_swapped else stacked

    def stacked(self, adapter: str) -> LowRank:
        """Views with the expert first. PEFT lays A out expert by expert, and interleaves the columns of B."""
        flat = low_rank_of(self, adapter)
        down = flat.down.view(self.expert_count, -1, flat.down.shape[1])
        return flat._replace(down=down, up=flat.up.view(flat.up.shape[0], -1, self.expert_count).permute(2, 0, 1))
