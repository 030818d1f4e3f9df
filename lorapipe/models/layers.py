"""The three kinds of pipeline layer, around Transformers' own modules.

Each is a function of its activations and its batch. It holds only its own parts, and a call leaves nothing on it.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from lorapipe.core.stages import Activations, Predictions
from lorapipe.core.token_batch import TokenBatch, as_single_tokens
from lorapipe.errors import UserError
from lorapipe.models.circuit import Circuit
from lorapipe.models.lora.active import with_adapter
from lorapipe.models.ops import routing, slices
from lorapipe.models.ops.head import ChunkedHead, Scorer
from lorapipe.models.ops.tables import HostTable
from lorapipe.models.skeleton import Part
from lorapipe.models.views import view, with_wrapped
from lorapipe.models.wiring.calls import Call, invoke, leaf_at, leaves, with_leaves


class Parts(nn.Module):
    """Modules and tensors from outside the decoder layers, with the dotted names that they have in the model."""

    def __init__(self, parts: Mapping[str, Part]) -> None:
        super().__init__()
        self._names = tuple(parts)
        for index, part in enumerate(parts.values()):
            setattr(self, str(index), part)

    def by_name(self, adapter: str) -> dict[str, Part]:
        adapted = with_adapter(self, adapter)
        return {name: getattr(adapted, str(index)) for index, name in enumerate(self._names)}


class EmbeddingPipe(nn.Module):
    """All that the model does before its first layer."""

    def __init__(self, parts: Mapping[str, Part], circuit: Circuit) -> None:
        super().__init__()
        self.parts, self._circuit = Parts(parts), circuit
        wiring = circuit.wiring
        self._ports = {
            slot: (index, path)
            for index, layer in reversed(list(enumerate(wiring.layers)))
            for path, slot in layer.reads
            if wiring.slots[slot].source == 0
        }

    def forward(self, _: Activations, batch: TokenBatch) -> Activations:
        circuit = self._circuit
        inputs, parts = circuit.inputs(batch), circuit.rotary(batch) | self.parts.by_name(batch.adapter)
        for name, part in parts.items():
            if isinstance(part, HostTable):
                parts[name] = view(part, known_ids=(inputs["input_ids"], batch.input_ids))
        calls = circuit.trunk.calls(circuit.wiring, inputs, parts, 1 + max(index for index, _ in self._ports.values()))
        slots = {slot: leaf_at(calls[index], path) for slot, (index, path) in self._ports.items()}
        sums = torch.zeros(routing.ROWS, circuit.expert_count, device=batch.device) if circuit.expert_count else None
        return circuit.pack(1, slots, sums, batch)


class LayerCall(NamedTuple):
    """All that `run_layer` needs. Making it is Python's work, and running it is the device's."""

    layer: nn.Module
    arguments: Call
    routed: list[tuple[Tensor, ...]]
    """Where the layer's routers leave their outputs."""
    multiplicity: Tensor


class LayerResult(NamedTuple):
    returned: Any
    router_sums: list[Tensor]


def run_layer(call: LayerCall) -> LayerResult:
    returned = invoke(call.layer, call.arguments)
    sums = [routing.router_sums(*routing.logits_and_choices(outputs), call.multiplicity) for outputs in call.routed]
    call.routed.clear()
    return LayerResult(returned, sums)


class DecoderLayerPipe(nn.Module):
    def __init__(
        self,
        layer: nn.Module,
        index: int,
        circuit: Circuit,
        *,
        routers: Sequence[str],
        last_mlp: str | None,
        token_wise: Sequence[str],
        prefetch: Callable[[], None] | None,
    ) -> None:
        """`routers`, `last_mlp` and the `token_wise` modules, which may be sliced, are paths within `layer`.

        `prefetch` starts copying its offloaded weights in.
        """
        super().__init__()
        self.layer, self._index, self._circuit = layer, index, circuit
        self._routers, self._last_mlp, self._prefetch = routers, last_mlp, prefetch
        self._token_wise, self.is_short = token_wise, last_mlp is not None
        self.has_experts = any("expert" in name for name, _ in layer.named_modules())

    def forward(
        self, activations: Activations, batch: TokenBatch, run: Callable[[LayerCall], LayerResult] = run_layer
    ) -> Activations:
        circuit, ports = self._circuit, self._circuit.wiring.layers[self._index]
        slots, sums = circuit.unpack(self._index + 1, activations)
        inputs = {path: slots[slot].clone() if ports.overwrites_inputs else slots[slot] for path, slot in ports.reads}
        call = with_leaves(batch.layer_arguments[self._index], inputs)

        layer = with_adapter(self.layer, batch.adapter)
        routed: list[tuple[Tensor, ...]] = []
        for path in self._routers:
            layer = with_wrapped(layer, path, partial(_Recorded, outputs=routed))
        if slices.is_sliced(batch):
            layer = _with_slices(layer, self._token_wise, batch)
        if self._last_mlp:
            layer = with_wrapped(layer, self._last_mlp, partial(_OnTokens, tokens=batch.distinct_predictors))

        if prefetch := self._prefetch:
            prefetch()
        given = leaves(call)
        result, router_sums = run(LayerCall(layer, call, routed, batch.multiplicity))
        if {*leaves(result), *(leaves(call).keys() - given)} - {*ports.outputs}:
            raise UserError(
                f"This model cannot be trained on rows of {batch.input_ids.shape[1]} tokens: layer {self._index} then "
                "passes on a tensor that it does not make for short rows. Lower sequence_len."
            )
        slots |= {slot: leaf_at(result, path) for path, slot in ports.returns}
        slots |= {slot: leaf_at(call, path) for path, slot in ports.writes}
        if prefetch and (hidden := slots[ports.returns[0].slot]).requires_grad:
            hidden.register_hook(lambda _: prefetch())
        if sums is not None:
            sums = sum(router_sums, sums)
        return circuit.pack(self._index + 2, slots, sums, batch)


class HeadPipe(nn.Module):
    """All that the model does after its last layer, for the tokens that predict a trained one."""

    def __init__(
        self,
        parts: Mapping[str, Part],
        circuit: Circuit,
        *,
        direct_head: tuple[str, Callable[[Tensor], Tensor]] | None,
        scorer: Scorer,
        chunk_tokens: int,
        norms: Sequence[str],
        logit_scale: float,
        router_count: int,
    ) -> None:
        """`direct_head` is the head's name, and what makes logits of its output. Without it the model does both."""
        super().__init__()
        self.parts, self._circuit, self._direct_head = Parts(parts), circuit, direct_head
        self._chunk_tokens, self._logit_scale, self._router_count = chunk_tokens, logit_scale, router_count
        self.scorer, self._norms = scorer, norms
        head = Parts({name: parts[name] for name in circuit.wiring.head_parts})
        self._trains = any(parameter.requires_grad for parameter in head.parameters())

    def forward(self, activations: Activations, batch: TokenBatch) -> Predictions:
        hidden, logits_of, sums = self._finish(activations, batch)
        head = ChunkedHead(logits_of, self._chunk_tokens, self._trains, self._logit_scale, self.scorer)
        log_probs, statistics = head(hidden, batch.targets, batch.wants_statistics)
        balancing_losses = None if sums is None else routing.balancing_losses(sums, self._router_count)
        return Predictions(log_probs, statistics, balancing_losses)

    def next_logits(self, activations: Activations, batch: TokenBatch) -> Tensor:
        """[predictors, vocabulary]"""
        hidden, logits_of, _ = self._finish(activations, batch)
        return logits_of(hidden).float()

    def _finish(
        self, activations: Activations, batch: TokenBatch
    ) -> tuple[Tensor, Callable[[Tensor], Tensor], Tensor | None]:
        """The predictors' last hidden states, what makes logits of them, and the routers' sums."""
        circuit, wiring, count = self._circuit, self._circuit.wiring, len(batch.predictors)
        slots, sums = circuit.unpack(len(wiring.layers) + 1, activations)
        tokens = batch.predictors if count else batch.distinct_predictors  # Models refuse an empty batch.
        slots = {number: wiring.slots[number].at_tokens(tensor, tokens) for number, tensor in slots.items()}
        singles, parts = as_single_tokens(batch, len(tokens)), self.parts.by_name(batch.adapter)
        if len(tokens) > slices.LONG_BATCH:
            parts |= {name: slices.InSlices(cast(nn.Module, parts[name]), len(tokens)) for name in self._norms}
        output = circuit.trunk.finish(wiring, circuit.inputs(singles), circuit.rotary(singles) | parts, slots)
        return output.last_hidden_state[:count, 0], partial(self._logits, parts, type(output)), sums

    def _logits(self, parts: Mapping[str, Any], output_class: type, hidden: Tensor) -> Tensor:
        if self._direct_head:
            name, transform = self._direct_head
            return transform(parts[name](hidden))
        rows = hidden[:, None] if len(hidden) else hidden.sum(dim=0)[None, None]
        logits = self._circuit.trunk.logits(parts, lambda: output_class(last_hidden_state=rows), len(rows), 1)
        return logits[:, 0] if len(hidden) else logits[:0, 0]


def _with_slices(layer: nn.Module, paths: Sequence[str], batch: TokenBatch) -> nn.Module:
    for path in paths:
        layer = with_wrapped(layer, path, partial(slices.InSlices, token_count=batch.input_ids.numel()))
    return layer


class _Recorded(nn.Module):
    """Adds the module's output to a list that belongs to one call of the layer."""

    def __init__(self, module: nn.Module, outputs: list[Any]) -> None:
        super().__init__()
        self.module, self.outputs = module, outputs

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.outputs.append(self.module(*args, **kwargs))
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
