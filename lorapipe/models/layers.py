"""The three kinds of pipeline layer, around Transformers' own modules.

Each is a function of its activations and its batch. It holds only its own parts, and a call leaves nothing on it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lorapipe.core.stages import Activations, Predictions
from lorapipe.core.token_batch import TokenBatch
from lorapipe.models.ops import routing
from lorapipe.models.ops.attention import SpanAttention
from lorapipe.models.ops.head import ChunkedHead
from lorapipe.models.views import with_adapter, with_wrapped


class EmbeddingPipe(nn.Module):
    def __init__(self, embedding: nn.Module, dtype: torch.dtype, *, expert_count: int, stays_on_host: bool) -> None:
        super().__init__()
        # Only its method is kept if it must stay on the host, because DeepSpeed moves every submodule.
        self.embed = embedding.forward if stays_on_host else embedding
        self._dtype, self._expert_count, self._stays_on_host = dtype, expert_count, stays_on_host

    def forward(self, _: Activations, batch: TokenBatch) -> Activations:
        input_ids = batch.input_ids if self._stays_on_host else batch.input_ids.to(batch.device, non_blocking=True)
        hidden = with_adapter(self, batch.adapter).embed(input_ids).to(batch.device, self._dtype, non_blocking=True)
        if self._expert_count:
            return hidden, hidden.new_zeros(routing.ROWS, self._expert_count, dtype=torch.float32)
        return (hidden,)


class DecoderLayerPipe(nn.Module):
    def __init__(
        self,
        layer: nn.Module,
        attention: SpanAttention,
        *,
        layer_type: str | None,
        routers: Sequence[str],
        last_mlp: str | None,
        prefetch: Callable[[], None] | None,
    ) -> None:
        """`routers` and `last_mlp` are paths within `layer`. `prefetch` starts copying its offloaded weights in."""
        super().__init__()
        self.layer, self._attention, self._layer_type = layer, attention, layer_type
        self._routers, self._last_mlp, self._prefetch = routers, last_mlp, prefetch

    def forward(self, activations: Activations, batch: TokenBatch) -> Activations:
        hidden, *router_sums = activations  # [rows, tokens, width], and [3, experts] in a mixture of experts
        layer = with_adapter(self.layer, batch.adapter)
        routed: list[tuple[Tensor, ...]] = []
        for path in self._routers:
            layer = with_wrapped(layer, path, partial(_Recorded, outputs=routed))
        if self._last_mlp:
            layer = with_wrapped(layer, self._last_mlp, partial(_OnTokens, tokens=batch.distinct_predictors))

        if prefetch := self._prefetch:
            prefetch()
        hidden = layer(
            hidden,
            position_ids=batch.position_ids,
            position_embeddings=batch.rotary_tables[self._layer_type],
            spans=batch.spans,
            window=batch.window,
            span_attention=self._attention,
        )
        if prefetch and hidden.requires_grad:
            hidden.register_hook(lambda _: prefetch())
        for logits, _, chosen in routed:
            router_sums[0] = router_sums[0] + routing.router_sums(logits, chosen, batch.multiplicity)
        return hidden, *router_sums


class HeadPipe(nn.Module):
    def __init__(
        self,
        norm: nn.Module,
        head: nn.Module,
        transform_logits: Callable[[Tensor], Tensor],
        *,
        vocab_size: int,
        logit_scale: float,
        router_count: int,
    ) -> None:
        super().__init__()
        self.norm, self.head, self._transform_logits = norm, head, transform_logits
        self._vocab_size, self._logit_scale, self._router_count = vocab_size, logit_scale, router_count
        self._trains = any(parameter.requires_grad for parameter in head.parameters())

    def forward(self, activations: Activations, batch: TokenBatch) -> Predictions:
        hidden, *router_sums = activations
        predictors = self.norm(hidden.flatten(0, 1).index_select(0, batch.predictors))  # [trained tokens, width]
        head = with_adapter(self.head, batch.adapter)
        log_probs_of = ChunkedHead(
            lambda chunk: self._transform_logits(head(chunk)), self._vocab_size, self._trains, self._logit_scale
        )
        log_probs, statistics = log_probs_of(predictors, batch.targets, batch.wants_statistics)
        balancing_losses = routing.balancing_losses(router_sums[0], self._router_count) if router_sums else None
        return Predictions(log_probs, statistics, balancing_losses)


class _Recorded(nn.Module):
    """Adds the module's output to a list that belongs to one call of the layer."""

    def __init__(self, module: nn.Module, outputs: list[Any]) -> None:
        super().__init__()
        self.module, self.outputs = module, outputs

    def forward(self, *inputs: Tensor) -> Any:
        self.outputs.append(self.module(*inputs))
        return self.outputs[-1]


class _OnTokens(nn.Module):
    """The MLP's output for the tokens at these flat indices, and zero for all others."""

    def __init__(self, mlp: nn.Module, tokens: Tensor) -> None:
        super().__init__()
        self.mlp, self.tokens = mlp, tokens

    def forward(self, *inputs: Tensor) -> Tensor:
        shape = inputs[0].shape
        output = self.mlp(*(tensor.flatten(0, -2).index_select(0, self.tokens) for tensor in inputs))
        return output.new_zeros(shape).flatten(0, -2).index_put((self.tokens,), output).view(shape)
