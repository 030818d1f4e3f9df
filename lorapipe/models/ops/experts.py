"""A layer's frozen experts, which can be quantized, offloaded and adapted, and run a group at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lorapipe.models.lora.experts import ExpertAdapters
from lorapipe.models.lora.linear import LowRank, project
from lorapipe.models.ops.expert_groups import CPU_GROUP_BYTES, FEW_EXPERTS, Dispatch
from lorapipe.models.quantization.frozen import FrozenWeight, Move

ExpertWeights = FrozenWeight | Tensor | list[FrozenWeight]
"""A `WeightStack`, perhaps on the host; a plain parameter, which ZeRO-3 can shard; or matrices that do not stack."""


class ExpertProjection(nn.Module):
    def __init__(self, weights: ExpertWeights, bias: nn.Parameter | None, adapters: ExpertAdapters | None) -> None:
        super().__init__()
        self.weights, self.bias, self.adapters = weights, bias, adapters
        self.matrix_shape = (weights[0] if isinstance(weights, list) else weights).shape[-2:]

    def by_group(self, dispatch: Dispatch) -> Iterator[Callable[[Tensor], Tensor]]:
        """For each group, the function of its [rows, inputs]."""
        adapters: list[LowRank | None] = [None] * len(dispatch.groups)
        if self.adapters is not None and (stacked := self.adapters.active()):
            pairs = zip(dispatch.split(stacked.down), dispatch.split(stacked.up), strict=True)
            adapters = [stacked._replace(down=down, up=up) for down, up in pairs]
        indices = dispatch.experts.split(dispatch.sizes)
        for group, experts, adapter in zip(dispatch.groups, indices, adapters, strict=True):
            if len(group.experts) > 1:
                yield partial(self._of_several, experts, adapter)
            else:
                yield partial(self._of_one, group.experts[0], adapter)

    def _of_one(self, expert: int, adapter: LowRank | None, inputs: Tensor) -> Tensor:
        weight = self.weights[expert] if isinstance(self.weights, list) else self._chosen(expert)
        adapter = adapter and adapter._replace(down=adapter.down.squeeze(0), up=adapter.up.squeeze(0))
        outputs = project(inputs, weight, adapter)
        return outputs if self.bias is None else outputs + self.bias[expert]

    def _of_several(self, experts: Tensor, adapter: LowRank | None, inputs: Tensor) -> Tensor:
        outputs = project(inputs.unflatten(0, (len(experts), -1)), self._chosen(experts), adapter)
        return (outputs if self.bias is None else outputs + self.bias[experts, None]).flatten(0, 1)

    def _chosen(self, experts: int | Tensor) -> FrozenWeight:
        count = () if isinstance(experts, int) else experts.shape
        return _Chosen(self.weights, experts, torch.Size((*count, *self.matrix_shape)))


@dataclass(frozen=True)
class _Chosen(FrozenWeight):
    """Picked anew for each matmul: what outlived the forward pass would pin an offloaded or gathered stack."""

    stack: Any
    experts: int | Tensor
    size: torch.Size

    @property
    def shape(self) -> torch.Size:
        return self.size

    def dequantize(self) -> Tensor:
        if isinstance(self.stack, Tensor):
            return self.stack[self.experts]
        return self.stack.on_device()[self.experts].dequantize()

    def moved(self, move: Move) -> FrozenWeight:
        raise NotImplementedError("It is the stack that moves.")


class Experts(nn.Module):
    """Called as Transformers' experts are. Only the experts that were chosen are expanded."""

    def __init__(
        self, stock: Any, up: ExpertProjection, down: ExpertProjection, group_bytes: int = CPU_GROUP_BYTES
    ) -> None:
        """`stock` gives the number of experts, and the function between their two projections."""
        super().__init__()
        self.count, self.up, self.down = len(stock.down_proj), up, down
        if not getattr(stock, "has_gate", True):
            self._activation = stock.act_fn.forward
        else:
            self._activation = getattr(stock, "_apply_gate", None) or partial(_gated, stock.act_fn)
        self._largest_group = 1
        if self.count > FEW_EXPERTS and not any(isinstance(each.weights, list) for each in (up, down)):
            self._largest_group = max(1, group_bytes // (up.matrix_shape.numel() * stock.down_proj.element_size()))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """`hidden_states` is [tokens, width]; the others are [tokens, experts a token]."""
        outputs = self.each_choice(hidden_states, top_k_index)
        return (outputs * top_k_weights[..., None]).sum(dim=1).to(hidden_states.dtype)

    def each_choice(self, hidden: Tensor, chosen: Tensor, input_scales: Tensor | None = None) -> Tensor:
        """[tokens, experts a token, width]. Summing these, unlike a scatter-add, gives the same bits on every run."""
        dispatch = Dispatch.of(chosen, self.count, self._largest_group)
        ups, downs = self.up.by_group(dispatch), self.down.by_group(dispatch)
        groups = zip(dispatch.send(hidden, input_scales), ups, downs, strict=True)
        return dispatch.receive([down(self._activation(up(inputs))) for inputs, up, down in groups])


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
