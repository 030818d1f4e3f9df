"""A layer's frozen experts, each stored by itself, so that each can be quantized, offloaded and adapted."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lorapipe.models.lora.experts import ExpertAdapters
from lorapipe.models.lora.linear import LowRank, project
from lorapipe.models.quantization.frozen import FrozenWeight, PlainWeight


class ExpertProjection(nn.Module):
    def __init__(
        self, weights: list[FrozenWeight] | Tensor, bias: nn.Parameter | None, adapters: ExpertAdapters | None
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

    def __init__(self, stock: Any, up: ExpertProjection, down: ExpertProjection) -> None:
        """`stock` gives the number of experts, and the function between their two projections."""
        super().__init__()
        self.count, self.up, self.down = len(stock.down_proj), up, down
        if not getattr(stock, "has_gate", True):
            self._activation = stock.act_fn.forward
        else:
            self._activation = getattr(stock, "_apply_gate", None) or partial(_gated, stock.act_fn)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """`hidden_states` is [tokens, width]; the others are [tokens, experts a token]."""
        outputs = self.each_choice(hidden_states, top_k_index)
        return (outputs * top_k_weights[..., None]).sum(dim=1).to(hidden_states.dtype)

    def each_choice(self, hidden: Tensor, chosen: Tensor, input_scales: Tensor | None = None) -> Tensor:
        """[tokens, experts a token, width]"""
        order = chosen.flatten().argsort(stable=True)
        gathered = hidden.index_select(0, order // chosen.shape[1])
        if input_scales is not None:
            gathered = gathered * input_scales.flatten().index_select(0, order)[:, None]
        up, down = self.up.per_expert(), self.down.per_expert()
        outputs = [
            down(expert, self._activation(up(expert, inputs)))
            for expert, inputs in enumerate(gathered.split(self._loads(chosen)))
            if len(inputs)
        ]
        # Putting the outputs back in order and summing, unlike a scatter-add, gives the same bits on every run.
        return torch.cat(outputs).index_select(0, order.argsort()).unflatten(0, chosen.shape)

    def _loads(self, chosen: Tensor) -> list[int]:
        """Tokens for each expert. This is the layer's one read from the device; a dry run assumes an even load."""
        if chosen.is_meta:
            return [len(part) for part in chosen.flatten().tensor_split(self.count)]
        return torch.bincount(chosen.flatten(), minlength=self.count).tolist()


class Llama4Moe(nn.Module):
    """Llama 4 scales an expert's input, not its output. Its stock block sends every token to every expert."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.router, self.experts, self.shared_expert = stock.router, stock.experts, stock.shared_expert
        self._top_k = stock.top_k

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        hidden = hidden.flatten(0, -2)
        scores, logits = self.router(hidden)  # The scores are zero for the experts that were not chosen.
        scales, chosen = scores.topk(self._top_k, dim=1)
        return self.shared_expert(hidden) + self.experts.each_choice(hidden, chosen, scales).sum(dim=1), logits


def _gated(activation: Callable[[Tensor], Tensor], gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return up * activation(gate)
