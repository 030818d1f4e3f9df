"""What all pipeline layers of a model share: its trunk, and the way that tensors pass from one to the next."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lorapipe.core.stages import Activations
from lorapipe.core.token_batch import TokenBatch
from lorapipe.core.transfer import to_device
from lorapipe.errors import UserError
from lorapipe.models.features import Proof
from lorapipe.models.ops import attention, recurrent, routing
from lorapipe.models.ops.attention import SpanAttention, SpanMask
from lorapipe.models.ops.rope import Rope
from lorapipe.models.skeleton import Part, Skeleton
from lorapipe.models.wiring.calls import with_leaves
from lorapipe.models.wiring.trunk import Trunk


class Circuit:
    """It holds no weights. Layers are numbered as in the pipeline."""

    def __init__(self, skeleton: Skeleton, proof: Proof, rope: Rope, device: torch.device) -> None:
        """The skeleton must not have adapters yet. Its config is set to run as the proof's features say."""
        features = proof.features
        self.wiring, self.trunk = proof.wiring, Trunk(skeleton, device)
        self.expert_count = skeleton.expert_count if features.router_statistics else 0
        """Of the routers' sums, which follow the slots among the activations. Zero if there are none."""
        self._masks = proof.masks if features.attention == "spans" else ((),) * skeleton.layer_count
        self._is_packed, self._rope, self._dtype = features.packing, rope, skeleton.model.dtype
        self.recurrent_layers = [features.recurrent and recurrent.is_recurrent(layer) for layer in skeleton.layers]
        self._entering = [self.wiring.entering(index) for index in range(skeleton.layer_count + 2)]
        implementation = attention.IMPLEMENTATION if features.attention == "spans" else features.attention
        skeleton.model.config._attn_implementation = implementation

    @property
    def windows(self) -> list[int | None]:
        """How far back each decoder layer looks through lorapipe's attention, if there is a limit."""
        return [own.pop() if len(own := {mask.window for mask in masks}) == 1 else None for masks in self._masks]

    def inputs(self, batch: TokenBatch) -> dict[str, Any]:
        """The decoder's. It numbers the tokens of padded rows itself, from wherever it likes to start."""
        inputs: dict[str, Any] = {"input_ids": to_device(batch.input_ids, batch.device)}
        if past := batch.past:
            inputs |= {"cache": past.cache, "use_cache": True}
            if past.has_padding:
                inputs |= {"attention_mask": past.mask, "position_ids": batch.position_ids}
        return inputs | {"position_ids": batch.position_ids} if self._is_packed else inputs

    def rotary(self, batch: TokenBatch) -> dict[str, Part]:
        return self._rope.stand_in(batch)

    @torch.no_grad()
    def with_layer_arguments(
        self, batch: TokenBatch, span_attention: SpanAttention, delta_kernel: recurrent.Kernel | None = None
    ) -> TokenBatch:
        layers = self.wiring.layers
        calls = self.trunk.calls(self.wiring, self.inputs(batch), self.rotary(batch), len(layers))
        arguments, cached = [], batch.past.mask if batch.past and not batch.past.is_prefill else None
        rows = (
            recurrent.layer_arguments(batch, delta_kernel, is_packed=self._is_packed and not batch.past)
            if any(self.recurrent_layers)
            else {}
        )
        for call, layer, masks, is_recurrent in zip(calls, layers, self._masks, self.recurrent_layers, strict=True):
            blanks = {path: None for path, _ in layer.reads}
            ours = {
                path: SpanMask(batch.spans, batch.window or window, span_attention, cached) for path, window in masks
            }
            arguments.append(with_leaves(call, blanks | ours) | (rows if is_recurrent else {}))
        return batch._replace(layer_arguments=tuple(arguments))

    def empty_activations(self, index: int, batch: TokenBatch) -> Activations:
        slots = [self.wiring.slots[number] for number in self._entering[index]]
        forms = [(slot.shape(*batch.input_ids.shape), slot.sent_as(self._dtype)) for slot in slots]
        forms += [((routing.ROWS, self.expert_count), torch.float32)] if self.expert_count and index else []
        return tuple(torch.empty(shape, dtype=dtype, device=batch.device) for shape, dtype in forms)

    def pack(self, index: int, slots: Mapping[int, Tensor], sums: Tensor | None, batch: TokenBatch) -> Activations:
        """The activations that enter this layer."""
        activations = []
        for number in self._entering[index]:
            slot, tensor = self.wiring.slots[number], slots[number]
            # The next stage sizes its buffers by the slots, and would read garbage or wait for ever.
            if not batch.past and tensor.shape != (expected := slot.shape(*batch.input_ids.shape)):
                raise UserError(
                    f"This model cannot be trained on rows of {batch.input_ids.shape[1]} tokens: its layers pass on a "
                    f"tensor of the shape {list(tensor.shape)}, where its check led to expect {list(expected)}."
                )
            activations.append(tensor.to(slot.sent_as(self._dtype)))
        return (*activations, *([] if sums is None else [sums]))

    def unpack(self, index: int, activations: Activations) -> tuple[dict[int, Tensor], Tensor | None]:
        pairs = zip(self._entering[index], activations, strict=False)
        slots = {number: tensor.to(self.wiring.slots[number].dtype(self._dtype)) for number, tensor in pairs}
        return slots, activations[-1] if self.expert_count else None
