"""The model's real layers on the meta device, where they hold no weights and compute nothing but shapes."""

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import astuple, dataclass, replace
from functools import cache, partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from lorapipe.config import Config
from lorapipe.core.layout import Layout
from lorapipe.core.stages import Predictions
from lorapipe.core.token_batch import TokenBatch, collate
from lorapipe.distributed.logging_setup import muted
from lorapipe.engine.layer_runner import LayerRunner
from lorapipe.models import open_model
from lorapipe.models.fast_paths import FastPaths
from lorapipe.models.layers import DecoderLayerPipe, HeadPipe
from lorapipe.models.ops.head import Scores, score_in_one_pass
from lorapipe.models.ops.slices import is_sliced
from lorapipe.models.ops.tables import HostTable
from lorapipe.models.quantization.fp8_matmul import Fp8Operand
from lorapipe.models.quantization.frozen import FrozenWeight, PlainWeight
from lorapipe.models.quantization.offload import HostWeight
from lorapipe.models.quantization.quantizer import hqq_settings
from lorapipe.models.quantization.stack import SplitStack, WeightList
from lorapipe.models.views import view
from lorapipe.models.wiring.calls import leaves
from lorapipe.planner.dry_ops import DryOps, with_dry_ops
from lorapipe.planner.hardware import Hardware
from lorapipe.planner.tracing import Trace
from lorapipe.planner.workload import BatchShape

META = torch.device("meta")
FEW_LAYERS = 32
"""In a deeper model, what its first and last layers save is not worth tracing them apart."""


@dataclass(frozen=True)
class Weights:
    """A layer's, in bytes."""

    frozen: int
    offloaded: int
    """On the host, and on the device while the layer runs."""
    tables: int
    """Look-up tables that stay on the host."""
    trained: int
    largest_trained: int


@dataclass(frozen=True)
class Passes:
    """One micro-batch through one layer. Sizes are in bytes and count the layer's input, but not its weights."""

    kept: int
    """From the forward pass to the backward pass."""
    forward_peak: int
    backward_peak: int
    forward_seconds: float
    backward_seconds: float


@dataclass(frozen=True)
class BatchBytes:
    hidden: int
    """What passes between two layers, where that is most."""
    indices: int
    """Positions and targets, which a stage holds for all of a step's micro-batches."""
    arguments: int
    """The rotary tables and masks that a chunk's layers share."""


class DryModel:
    """Layers are numbered as in the pipeline. Only one of each kind is built, and each cost is traced once."""

    def __init__(
        self,
        config: Config,
        hardware: Hardware,
        tokenizer_size: int = 0,
        longest_sequence: int = 0,
        fast_paths: FastPaths | None = None,
    ) -> None:
        """`fast_paths` are those that passed their checks in a run. Without them, all that the hardware has."""
        with muted():  # The real model gives the notices.
            model = open_model(
                config,
                META,
                tokenizer_size=tokenizer_size,
                longest_sequence=longest_sequence,
                capabilities=hardware.capabilities,
                fast_paths=fast_paths and fast_paths.on_meta(has_fla=bool(fast_paths.delta_rule)),
            )
        self.model = model
        self.speeds = hardware.speeds(model.dtype)
        self.layer_count = model.skeleton.layer_count
        self.first_trainable_layer = model.first_trainable_layer

        self.kinds = self._find_kinds()
        """For each layer, the one that is traced in its place."""
        self._layers = {index: model.build_layer(index).train() for index in sorted(set(self.kinds))}
        self.weights = {index: _weights_of(layer) for index, layer in self._layers.items()}
        ends = self._layers[0], self._layers[self.layer_count + 1]
        embedding, head = ({*layer.parameters(), *_tables(layer)} for layer in ends)
        self.tied = _weights_of(nn.ParameterList(embedding & head))
        """Counted with both the embedding and the head."""
        trained = list(model.trainable_parameters().values())
        self.trained_dtype = trained[0].dtype
        for parameter in trained:
            parameter.grad = torch.empty_like(parameter)

        self._batch = cache(self._collate)
        self._passes: Callable[..., Passes] = cache(self._trace)

    def batch_bytes(self, shape: BatchShape) -> BatchBytes:
        return self._batch(shape)[1]

    def can_recompute(self, index: int) -> bool:
        return max(1, self.first_trainable_layer) <= index <= self.layer_count

    def passes(
        self, index: int, shape: BatchShape, *, recomputed: bool = False, logged: bool = False, trains: bool = True
    ) -> Passes:
        """On a step that is `logged`, the head also takes statistics."""
        # A flag that cannot matter to this layer is dropped, or the layer would be traced twice.
        recomputed, logged = recomputed and self.can_recompute(index), logged and index > self.layer_count
        return self._passes(self.kinds[index], shape, recomputed, logged, trains)

    def along(self, first: BatchShape, second: BatchShape) -> "DryModel":
        """A copy that reads its passes off the line through those of two shapes, and so traces no others."""

        def estimate(index: int, shape: BatchShape, *flags: bool) -> Passes:
            share = (shape.tokens - first.tokens) / (second.tokens - first.tokens)
            ends = (astuple(self._passes(index, each, *flags)) for each in (first, second))
            return Passes(*(start + share * (stop - start) for start, stop in zip(*ends, strict=True)))

        estimated = copy.copy(self)
        estimated._passes = cache(estimate)
        return estimated

    def _trace(self, index: int, shape: BatchShape, recomputed: bool, logged: bool, trains: bool) -> Passes:
        model, layer = self.model, self._layers[index]
        batch = self._batch(shape)[0]._replace(wants_statistics=logged)
        layout = Layout((self.layer_count,), (self.layer_count * recomputed,), replicas=1)
        runner = LayerRunner(model.config, layout, self.first_trainable_layer)
        model.loader.prefetcher.prefetch([weight for weight in _stored(layer) if isinstance(weight, HostWeight)])
        blanks, wiring = model.empty_activations(index, batch), model.proof.wiring
        # What the layer only hands on is counted with the last layer that reads it.
        handed_on = [wiring.slots[slot].last_reader > index for slot in wiring.entering(index)]
        with torch.set_grad_enabled(trains), Trace(self.speeds, batch.spans) as trace:
            # Autograd would keep a leaf alive, where the input of a layer in the middle of a stage may be freed.
            anchor = _ANCHOR if index > self.first_trainable_layer and trains else None
            inputs = tuple(
                blank if is_handed_on else _Source.apply(blank, anchor, trace)
                for blank, is_handed_on in zip_longest(blanks, handed_on)
            )
            trace.lap()
            if model.fast_paths.compiles and isinstance(layer, HeadPipe):
                layer = view(layer, scorer=partial(_fused_scores, trace))
            if isinstance(layer, DecoderLayerPipe) and not is_sliced(batch._replace(is_recomputed=recomputed)):
                trace.fuses = model.compiles(index)
            outputs = runner(with_dry_ops(layer), index, inputs, batch)
            if isinstance(outputs, Predictions):
                outputs = (outputs.log_probs, *(outputs.balancing_losses or ()))
            trace.write(outputs)
            loss = _Sink.apply(*outputs)
            del inputs, outputs
            kept = trace.live
            forward_peak, forward_seconds = trace.lap()
            if loss.requires_grad:
                loss.backward()
            backward_peak, backward_seconds = trace.lap()
        return Passes(kept, forward_peak, backward_peak, forward_seconds, backward_seconds)

    def _collate(self, shape: BatchShape) -> tuple[TokenBatch, BatchBytes]:
        model = self.model
        micro_batch = replace(shape.micro_batch(), window=model.config.attention_window())
        batch = collate(micro_batch, META, packed=model.packs_rows, share_prefixes=shape.shared > 0)
        with DryOps():
            batch = model.with_layer_arguments(batch)
        arguments = set(leaves(batch.layer_arguments).values()) - {batch.position_ids}
        hidden = max(_bytes(model.empty_activations(index, batch)) for index in range(self.layer_count + 2))
        indices = [value for value in (*batch, *batch.spans) if isinstance(value, Tensor) and value.is_meta]
        return batch, BatchBytes(hidden, _bytes(indices), _bytes(arguments))

    def _find_kinds(self) -> tuple[int, ...]:
        # The first trained layer needs no gradient of its input, and the last layer works for the trained tokens only.
        lighter = self.first_trainable_layer, self.layer_count
        traced: dict[Hashable, int] = {}
        kinds = {}
        for index in sorted(range(self.layer_count + 2), key=lighter.__contains__):
            stands_alone = index in lighter and self.layer_count <= FEW_LAYERS
            kinds[index] = index if stands_alone else traced.setdefault(self._form(index), index)
        return tuple(kind for _, kind in sorted(kinds.items()))

    def _form(self, index: int) -> Hashable:
        """All that can make one layer's costs differ from another's, but for its place."""
        if not 0 < index <= self.layer_count:
            return index
        model, first = self.model, self.first_trainable_layer
        quantizer, hqq = model.quantizer, model.quantization.hqq
        parts = []
        for name, parameter in model.skeleton.layers[index - 1].named_parameters():
            origin = model.trainable.origins.get(parameter, "").removesuffix(".weight")
            stored_as = quantizer.applies_to(origin), hqq and str(hqq_settings(hqq, origin))
            packed = origin and model.source.packed_bytes(model.trainable.origins[parameter])
            parts.append((name, parameter.shape, parameter.requires_grad, origin and stored_as, packed))
        return tuple(parts), model.proof.layer_kinds[index - 1], index >= first


def _fused_scores(trace: Trace, *arguments: Any) -> Scores:
    trace.fuses = True
    scores = score_in_one_pass(*arguments)
    trace.write(scores)
    trace.fuses = False
    return scores


_ANCHOR = torch.empty(0, device=META, requires_grad=True)


class _Source(torch.autograd.Function):
    """Stands for the layers before."""

    @staticmethod
    def forward(ctx: Any, like: Tensor, anchor: Tensor | None, trace: Trace) -> Tensor:
        ctx.trace = trace
        return torch.empty_like(like)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None, None]:
        ctx.trace.write(gradients)
        return None, None, None


class _Sink(torch.autograd.Function):
    """Stands for the layers after: it keeps nothing, and makes the gradients only when the backward pass begins."""

    @staticmethod
    def forward(ctx: Any, *outputs: Tensor) -> Tensor:
        ctx.forms = [(output.shape, output.dtype) for output in outputs]
        return torch.empty((), device=META)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.empty(shape, dtype=dtype, device=META) for shape, dtype in ctx.forms)


def _weights_of(layer: nn.Module) -> Weights:
    frozen = [tensor for tensor in (*layer.parameters(), *layer.buffers()) if not tensor.requires_grad]
    offloaded: list[Tensor] = []
    for weight in _stored(layer):
        (offloaded if isinstance(weight, HostWeight) else frozen).extend(weight.tensors)
    trained = [parameter.nbytes for parameter in layer.parameters() if parameter.requires_grad]
    return Weights(_bytes(frozen), _bytes(offloaded), _bytes(_tables(layer)), sum(trained), max(trained, default=0))


def _tables(layer: nn.Module) -> list[Tensor]:
    return [module.table for module in layer.modules() if isinstance(module, HostTable)]


def _stored(layer: nn.Module) -> Iterator[FrozenWeight]:
    for module in layer.modules():
        for value in vars(module).values():
            if isinstance(value, FrozenWeight):
                yield from _members(value)


def _members(weight: FrozenWeight) -> tuple[FrozenWeight, ...]:
    """Each is wholly on the host or on the device."""
    if isinstance(weight, Fp8Operand):
        return weight.stored, PlainWeight(weight.row_scales)
    return weight.members if isinstance(weight, WeightList | SplitStack) else (weight,)


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
