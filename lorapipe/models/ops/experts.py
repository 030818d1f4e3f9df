"""A layer's frozen experts, each stored by itself, so that each can be quantized, offloaded and adapted."""

from collections.abc import Callable

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from lorapipe.models.lora.linear import ADAPTER, LowRank, project
from lorapipe.models.quantization.frozen import FrozenWeight, PlainWeight

PROJECTIONS = ("gate_up_proj", "down_proj")
_NAMES_ON_DISK = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}


def aliases(module_name: str) -> list[str]:
    """The names that a config may give a module: experts also answer to those that their matrices have on disk."""
    parent, _, leaf = module_name.rpartition(".")
    on_disk = _NAMES_ON_DISK.get(leaf, ()) if parent.endswith(".experts") else ()
    return [module_name, *(f"{parent}.{name}" for name in on_disk)]


def is_experts(module: nn.Module) -> bool:
    """Transformers keeps a layer's experts as two 3-D parameters."""
    own = dict(module.named_parameters(recurse=False))
    return all(name in own and own[name].ndim == 3 for name in PROJECTIONS)


class ExpertAdapters(nn.Module):
    """PEFT's two matrices for one projection of all experts."""

    def __init__(self, wrapper: LoraLayer) -> None:
        super().__init__()
        self.down, self.up = wrapper.lora_A[ADAPTER].weight, wrapper.lora_B[ADAPTER].weight
        self.scale, self.expert_count = wrapper.scaling[ADAPTER], wrapper.num_experts
        self.dropout = getattr(wrapper.lora_dropout[ADAPTER], "p", 0.0)

    def stacked(self) -> LowRank:
        """Views with the expert first. PEFT lays A out expert by expert, and interleaves the columns of B."""
        down = self.down.view(self.expert_count, -1, self.down.shape[1])
        up = self.up.view(self.up.shape[0], -1, self.expert_count).permute(2, 0, 1)
        return LowRank(down, up, self.scale, self.dropout if self.training else 0.0)


class ExpertProjection(nn.Module):
    def __init__(
        self, weights: list[FrozenWeight] | nn.Parameter, bias: nn.Parameter | None, adapters: ExpertAdapters | None
    ) -> None:
        """Plain weights on the device come as one [experts, outputs, inputs] parameter, which ZeRO-3 can shard."""
        super().__init__()
        self.weights, self.bias, self.adapters = weights, bias, adapters

    def per_expert(self) -> Callable[[int, Tensor], Tensor]:
        adapters: list[LowRank] = []
        if self.adapters is not None:
            downs, ups, scale, dropout = self.adapters.stacked()
            adapters = [LowRank(down, up, scale, dropout) for down, up in zip(downs, ups.contiguous(), strict=True)]

        def run(expert: int, inputs: Tensor) -> Tensor:
            weight = self.weights[expert] if isinstance(self.weights, list) else _Slice(self.weights, expert)
            outputs = project(inputs, weight, adapters[expert] if adapters else None)
            return outputs if self.bias is None else outputs + self.bias[expert]

        return run


class _Slice(PlainWeight):
    """Sliced anew for each matmul: a view that outlived the forward pass would pin what ZeRO-3 has gathered."""

    def __init__(self, stack: Tensor, expert: int) -> None:
        super().__init__(stack)
        self._expert = expert

    @property
    def shape(self) -> torch.Size:
        return self.matrix.shape[1:]

    def dequantize(self) -> Tensor:
        return self.matrix[self._expert]


class Experts(nn.Module):
    """Called as Transformers' experts are. Only the experts that were chosen are expanded."""

    def __init__(
        self, count: int, gate_up: ExpertProjection, gate: Callable[[Tensor], Tensor], down: ExpertProjection
    ) -> None:
        super().__init__()
        self.count, self.gate_up, self.gate, self.down = count, gate_up, gate, down

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`hidden` is [tokens, width]; `chosen` and `weights` are [tokens, experts a token]."""
        order = chosen.flatten().argsort(stable=True)
        gathered = hidden.index_select(0, order // chosen.shape[1])
        gate_up, down = self.gate_up.per_expert(), self.down.per_expert()
        outputs = [
            down(expert, self.gate(gate_up(expert, inputs)))
            for expert, inputs in enumerate(gathered.split(self._loads(chosen)))
            if len(inputs)
        ]
        # Putting the outputs back in order and summing, unlike a scatter-add, gives the same bits on every run.
        by_token = torch.cat(outputs).index_select(0, order.argsort()).unflatten(0, chosen.shape)
        return (by_token * weights[..., None]).sum(dim=1).to(hidden.dtype)

    def _loads(self, chosen: Tensor) -> list[int]:
        """Tokens for each expert. This is the layer's one read from the device; a dry run assumes an even load."""
        if chosen.is_meta:
            return [len(part) for part in chosen.flatten().tensor_split(self.count)]
        return torch.bincount(chosen.flatten(), minlength=self.count).tolist()
