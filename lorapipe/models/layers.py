"""The three kinds of pipeline layer. Each wraps Transformers' own modules, and loads their weights when built."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lorapipe.core.stages import Activations
from lorapipe.core.token_batch import TokenBatch
from lorapipe.models.ops import fused, routing
from lorapipe.models.ops.head import ChunkedHead

if TYPE_CHECKING:
    from lorapipe.models.pipe import CausalLMPipe


@dataclass(frozen=True)
class Predictions:
    log_probs: Tensor
    """Of each trained token."""
    statistics: Tensor | None
    balancing_losses: tuple[Tensor, Tensor] | None


class EmbeddingPipe(nn.Module):
    def __init__(self, model: "CausalLMPipe") -> None:
        super().__init__()
        self._dtype, self._expert_count = model.dtype, model.skeleton.expert_count
        # A look-up is all that a frozen embedding does, so it needs no room on the GPU.
        self._home = torch.device("cpu") if model.embeds_on_host else model.device
        embedding, _ = model.loader.load(model.skeleton.embedding_name, self._home)
        model.inspect_embedding(embedding)
        # Only its method is kept if it must stay on the host, because DeepSpeed moves every submodule.
        self.embed = embedding.forward if model.embeds_on_host else embedding

    def forward(self, _: Activations, batch: TokenBatch) -> Activations:
        hidden = self.embed(batch.input_ids.to(self._home, non_blocking=True))
        hidden = hidden.to(batch.device, self._dtype, non_blocking=True)
        if self._expert_count:
            return hidden, hidden.new_zeros(routing.ROWS, self._expert_count, dtype=torch.float32)
        return (hidden,)


class DecoderLayerPipe(nn.Module):
    def __init__(self, model: "CausalLMPipe", index: int) -> None:
        super().__init__()
        name = model.skeleton.layer_name(index)
        self.layer: Any
        self.layer, self._host_weights = model.loader.load(name)
        fused.fuse_norms(self.layer)
        if model.recomputes_gates and fused.is_gated_mlp(self.layer.mlp):
            self.layer.mlp = fused.GatedMlp(self.layer.mlp, model.fused_swiglu, bool(model.config.lora_dropout))
        if index == model.skeleton.layer_count - 1:
            # Only the head reads this layer's output. A router still sees every token, for its balance.
            mlp = getattr(self.layer.mlp, "experts", self.layer.mlp)
            mlp.register_forward_pre_hook(self._keep_predictors)
            mlp.register_forward_hook(self._restore_places)
        self._prefetcher, self._rope, self._attention = model.loader.prefetcher, model.rope, model.attention
        layer_types = getattr(model.text_config, "layer_types", None)
        self._layer_type = layer_types[index] if layer_types else None
        self._routed: list[tuple[Tensor, Tensor]] = []
        for router in model.skeleton.router_names:
            if router.startswith(f"{name}."):
                self.layer.get_submodule(router.removeprefix(f"{name}.")).register_forward_hook(self._note_routing)

    def forward(self, activations: Activations, batch: TokenBatch) -> Activations:
        hidden, *sums = activations
        self._prefetcher.prefetch(self._host_weights)
        self._routed.clear()
        self._predictors = batch.distinct_predictors
        hidden = self.layer(
            hidden,
            position_ids=batch.position_ids,
            position_embeddings=self._rope.tables(batch, self._layer_type),
            token_batch=batch,
            span_attention=self._attention,
        )
        if self._host_weights and hidden.requires_grad:
            hidden.register_hook(lambda _: self._prefetcher.prefetch(self._host_weights))
        while self._routed:
            sums[0] = sums[0] + routing.router_sums(*self._routed.pop(), batch.multiplicity)
        return hidden, *sums

    def _keep_predictors(self, _mlp: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        self._whole_shape = inputs[0].shape
        return tuple(tensor.flatten(0, -2).index_select(0, self._predictors) for tensor in inputs)

    def _restore_places(self, _mlp: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        places = output.new_zeros(self._whole_shape).flatten(0, -2)
        return places.index_put((self._predictors,), output).view(self._whole_shape)

    def _note_routing(self, _router: nn.Module, _inputs: Any, outputs: tuple[Tensor, Tensor, Tensor]) -> None:
        logits, _, chosen = outputs
        self._routed.append((logits, chosen))


class HeadPipe(nn.Module):
    def __init__(self, model: "CausalLMPipe") -> None:
        super().__init__()
        self.norm, _ = model.loader.load(model.skeleton.norm_name)
        self.head, _ = model.loader.load(model.skeleton.head_name)
        self._router_count = len(model.skeleton.router_names)
        self._log_probs_of = ChunkedHead(
            logits_of=lambda hidden: model.transform_logits(self.head(hidden)),
            vocab_size=model.text_config.vocab_size,
            trains=any(parameter.requires_grad for parameter in self.head.parameters()),
            sharpness=model.logit_sharpness,
        )

    def forward(self, activations: Activations, batch: TokenBatch) -> Predictions:
        hidden, *sums = activations
        predictors = self.norm(hidden.flatten(0, 1).index_select(0, batch.predictors))
        log_probs, statistics = self._log_probs_of(predictors, batch.targets, batch.wants_statistics)
        return Predictions(
            log_probs, statistics, routing.balancing_losses(sums[0], self._router_count) if sums else None
        )
