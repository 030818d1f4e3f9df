"""A layer's frozen experts, which can be quantized, offloaded and adapted, and all run at once."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from lorapipe.models.lora.dropout import with_dropout
from lorapipe.models.lora.experts import ExpertAdapters
from lorapipe.models.ops.expert_groups import Dispatch
from lorapipe.models.ops.expert_kernels import ExpertKernels
from lorapipe.models.ops.expert_matmul import frozen_expert_matmul, low_rank_expert_matmul
from lorapipe.models.quantization.frozen import FrozenWeight

ExpertWeights = FrozenWeight | Tensor
"""[experts, outputs, inputs]: stored in some other form or place; or a plain parameter, which ZeRO-3 can shard."""


class ExpertProjection(nn.Module):
    def __init__(self, weights: ExpertWeights, bias: nn.Parameter | None, adapters: ExpertAdapters | None) -> None:
        super().__init__()
        self.weights, self.bias, self.adapters = weights, bias, adapters
        if isinstance(weights, FrozenWeight):
            _ = weights.handle  # It cannot be made while a layer compiles.

    def forward(self, rows: Tensor, dispatch: Dispatch, chosen: Tensor) -> Tensor:
        outputs = frozen_expert_matmul(rows, self.weights, dispatch)
        if self.adapters is not None and (adapter := self.adapters.active()) is not None:
            inputs, scale = with_dropout(rows, adapter.dropout, adapter.seed), adapter.scale / (1 - adapter.dropout)
            outputs += low_rank_expert_matmul(inputs, adapter.down, adapter.up, scale, dispatch)
        if self.bias is not None:
            outputs += self.bias.index_select(0, dispatch.of_rows(chosen))
        return outputs


class Experts(nn.Module):
    """Called as Transformers' experts are."""

    def __init__(
        self, stock: Any, up: ExpertProjection, down: ExpertProjection, kernels: ExpertKernels | None = None
    ) -> None:
        """`stock` gives the number of experts, and the function between their two projections."""
        super().__init__()
        self.count, self.up, self.down = len(stock.down_proj), up, down
        if not getattr(stock, "has_gate", True):
            self._activation = stock.act_fn.forward
        else:
            self._activation = getattr(stock, "_apply_gate", None) or partial(_gated, stock.act_fn)
        stacks = up.weights, down.weights
        self.largest_group = (kernels or ExpertKernels()).largest_group(stacks, stock.down_proj.dtype)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """`hidden_states` is [tokens, width]; the others are [tokens, experts a token]."""
        outputs = self.each_choice(hidden_states, top_k_index)
        return (outputs * top_k_weights[..., None]).sum(dim=1).to(hidden_states.dtype)

    def each_choice(self, hidden: Tensor, chosen: Tensor, input_scales: Tensor | None = None) -> Tensor:
        """[tokens, experts a token, width]. Summing these, unlike a scatter-add, gives the same bits on every run."""
        dispatch = Dispatch.of(chosen, self.count, self.largest_group)
        rows = dispatch.send(hidden)
        if input_scales is not None:
            rows = rows * dispatch.of_rows(input_scales)[:, None]
        inner = self._activation(self.up(rows, dispatch, chosen))
        return dispatch.receive(self.down(inner, dispatch, chosen))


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
