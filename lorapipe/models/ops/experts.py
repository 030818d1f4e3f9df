"""A layer's frozen experts, each stored by itself, so that each can be quantized, offloaded and adapted."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lorapipe.models.lora.experts import ExpertAdapters
from lorapipe.models.lora.linear import LowRank, project
from lorapipe.models.quantization.frozen import FrozenWeight, PlainWeight


class ExpertProjection(nn.Module):
    def __init__(
        self, weights: list[FrozenWeight] | nn.Parameter, bias: nn.Parameter | None, adapters: ExpertAdapters | None
    ) -> None:
        """Plain weights on the device come as one [experts, outputs, inputs] parameter, which ZeRO-3 can shard."""
        super().__init__()
        self.weights, self.bias, self.adapters = weights, bias, adapters

    def per_expert(self) -> Callable[[int, Tensor], Tensor]:
        adapters: list[LowRank] = []
        if self.adapters is not None and (stacked := self.adapters.active()):
            downs, ups, scale, dropout = stacked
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
