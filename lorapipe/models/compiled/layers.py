"""Decoder layers that are compiled once for each kind, for micro-batches of every size."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lorapipe.core.batch import MicroBatch
from lorapipe.core.stages import Activations, CompiledLayer
from lorapipe.core.token_batch import TokenBatch
from lorapipe.models.checks import passes_check, random_tensors, sample_micro_batch, warn_of_dropped_path
from lorapipe.models.circuit import Circuit
from lorapipe.models.compiler import CompilationError, compile_function, mark_dynamic
from lorapipe.models.layers import DecoderLayerPipe, LayerCall, LayerResult, run_layer
from lorapipe.models.lora.active import with_dropout_seeds
from lorapipe.models.ops.slices import is_sliced
from lorapipe.models.views import with_replaced
from lorapipe.models.wiring.calls import leaves


@dataclass
class LayerCompiler:
    """What a model's compiled layers share.

    Each variant of a kind is checked before its first use. The check's micro-batch is the one that it is compiled for,
    so a resumed run gets the same kernels whichever micro-batch it starts with.
    """

    circuit: Circuit
    prepare_batch: Callable[[MicroBatch], TokenBatch]
    check_lengths: tuple[int, ...]
    """Of the check's rows. Without any, nothing is checked."""
    tolerance: float
    backend: Any = "inductor"
    checked: set[Hashable] = field(default_factory=set)
    dropped: set[int] = field(default_factory=set)
    """The kinds that failed."""

    def __post_init__(self) -> None:
        self._compiled = compile_function(_run_layer, self.backend)
        self._token_axes: dict[Hashable, list[int]] = {}

    def run(self, call: LayerCall, batch: TokenBatch) -> LayerResult:
        rows, tokens = batch.input_ids.shape
        for path, tensor in leaves(call.arguments).items():
            # Nothing says which axes of a model's own arguments count tokens. Later sizes may equal a width by chance.
            if (path, tensor.ndim) not in self._token_axes:
                sizes = {rows, tokens, rows * tokens} - {1}
                self._token_axes[path, tensor.ndim] = [n for n, size in enumerate(tensor.shape) if size in sizes]
            mark_dynamic(tensor, self._token_axes[path, tensor.ndim])
        for tensor in (*batch.spans[1:], batch.multiplicity, batch.distinct_predictors):
            mark_dynamic(tensor, [0])
        mark_dynamic(batch.spans.host_bounds, [1])
        return self._compiled(call, batch.is_recomputed)


def _run_layer(call: LayerCall, is_recomputed: bool) -> LayerResult:
    # Inside the graph, the compiler drops from the recomputation all that the backward pass does not need.
    return checkpoint(lambda: run_layer(call), use_reentrant=False) if is_recomputed else run_layer(call)


class CompiledDecoderLayer(CompiledLayer):
    def __init__(self, plain: DecoderLayerPipe, index: int, kind: int, compiler: LayerCompiler) -> None:
        """`index` is its place in the pipeline."""
        super().__init__(index)
        self.plain, self._kind, self._compiler = plain, kind, compiler
        self._trains = tuple(parameter.requires_grad for parameter in plain.parameters())
        self._has_dropout = any(isinstance(module, nn.Dropout) and module.p for module in plain.modules())

    def forward(self, activations: Activations, batch: TokenBatch) -> Activations:
        return self.plain(activations, batch)

    def prepare(self, *, is_recomputed: bool, window: int | None, adapter: str) -> bool:
        compiler = self._compiler
        mode = self.training, torch.is_grad_enabled(), is_recomputed, window, adapter
        variant = self._kind, self.plain.is_short, self._trains, mode
        if compiler.check_lengths and self._kind not in compiler.dropped and variant not in compiler.checked:
            compiler.checked.add(variant)
            micro_batch = replace(sample_micro_batch(compiler.check_lengths), window=window, adapter=adapter)
            run_both = partial(self._run_both, micro_batch, is_recomputed)
            if not passes_check(self._name, run_both, compiler.tolerance):
                compiler.dropped.add(self._kind)
        return self._kind not in compiler.dropped

    def run_compiled(self, activations: Activations, batch: TokenBatch) -> Activations | None:
        # torch would compile a size of 1 apart, and the number of a long micro-batch's slices varies.
        if min(len(batch.distinct_predictors), batch.input_ids.shape[1]) < 2 or is_sliced(batch):
            return None
        if not self.prepare(is_recomputed=batch.is_recomputed, window=batch.window, adapter=batch.adapter):
            return None
        try:
            return self._run(self._seeded(self.plain, batch), activations, batch)
        except CompilationError as failure:
            warn_of_dropped_path(self._name, failure)
            self._compiler.dropped.add(self._kind)
            return None

    @property
    def _name(self) -> str:
        return f"compiled code for layers like layer {self._kind}"

    def _seeded(self, layer: DecoderLayerPipe, batch: TokenBatch) -> DecoderLayerPipe:
        """From the seed that the engine gave this layer and micro-batch."""
        if not (self._has_dropout and self.training):
            return layer
        return with_dropout_seeds(
            layer, torch.cuda.initial_seed() if batch.device.type == "cuda" else torch.initial_seed()
        )

    def _run(self, layer: DecoderLayerPipe, activations: Activations, batch: TokenBatch) -> Activations:
        if torch.is_grad_enabled() and not activations[0].requires_grad:
            # The first layer that trains would be compiled apart, only to save its input's gradient.
            activations = (activations[0].detach().requires_grad_(), *activations[1:])
        return layer(activations, batch, partial(self._compiler.run, batch=batch))

    def _run_both(self, micro_batch: MicroBatch, is_recomputed: bool) -> Iterator[tuple[Tensor, Tensor]]:
        batch = self._compiler.prepare_batch(micro_batch)
        blanks = self._compiler.circuit.empty_activations(self.index, batch)
        # Small, so that the layer's own work shows beside the residual stream.
        values = [0.05 * random_tensors([blank.shape], blank.device, blank.dtype)[0] for blank in blanks]
        layer, adapters = _with_random_adapters(self.plain)
        layer = self._seeded(layer, batch)
        inputs = tuple(value.requires_grad_(torch.is_grad_enabled()) for value in values)

        def output(run: Callable[[], Activations]) -> Tensor:
            with torch.random.fork_rng(devices=[batch.device] if batch.device.type == "cuda" else []):
                torch.manual_seed(0)
                return run()[0].flatten(0, -2)

        found = output(lambda: self._run(layer, inputs, batch._replace(is_recomputed=is_recomputed)))
        expected = output(lambda: layer(inputs, batch))
        # Rounding tips some tokens to another expert, so of a mixture only the closer half of the tokens count.
        errors = (found - expected).detach().float().norm(dim=1, keepdim=True)
        counts = ~(errors > errors.median()) if layer.has_experts else torch.ones_like(errors)
        yield found * counts, expected * counts
        if torch.is_grad_enabled():
            upstream = (random_tensors([found.shape], found.device, found.dtype)[0].flip(0) * counts).to(found.dtype)
            sources = [inputs[0], *adapters]
            ours, plain = (
                torch.autograd.grad(each, sources, upstream, materialize_grads=True) for each in (found, expected)
            )
            yield ours[0], plain[0]
            if adapters:
                yield (
                    torch.cat([each.flatten() for each in ours[1:]]),
                    torch.cat([each.flatten() for each in plain[1:]]),
                )


def _with_random_adapters(layer: DecoderLayerPipe) -> tuple[DecoderLayerPipe, list[Tensor]]:
    """A view, and its adapters. A new B is zero, which would hide every fault in A."""
    own = {name: each for name, each in layer.named_parameters() if ".lora_A." in name or ".lora_B." in name}
    fresh: dict[str, Any] = {
        name: nn.Parameter(0.02 * random_tensors([each.shape], each.device, each.dtype)[0], each.requires_grad)
        for name, each in own.items()
    }
    return with_replaced(layer, fresh), [each for each in fresh.values() if each.requires_grad]
