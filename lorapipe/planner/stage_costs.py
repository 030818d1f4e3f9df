"""From the costs of single layers to those of a stage: its memory at the fullest moment, and its time."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lorapipe.config import Config
from lorapipe.core.layout import Schedule, chunks_per_stage, slots_for
from lorapipe.engine.deepspeed_subclasses import REDUCED_AT_ONCE
from lorapipe.engine.optim.optimizers import make_optimizer
from lorapipe.planner.dry_model import DryModel, Weights
from lorapipe.planner.hardware import CPU_CORE, Hardware
from lorapipe.planner.sampling_memory import SamplingMemory
from lorapipe.planner.simulation import Moment, fullest_moments
from lorapipe.planner.tracing import Trace
from lorapipe.planner.workload import Workload
from lorapipe.planner.zero_memory import ZeroMemory

Chunk = tuple[int, ...]
"""Consecutive pipeline layers, each by its kind."""

UPDATE_SWEEPS = 10
"""How often an update reads or writes as many bytes as the trained weights have."""
SAMPLE_SHAPE = (256, 256)
SMALLEST_PAGED = 100_000
"""bitsandbytes keeps the state of a tensor with fewer elements on the GPU, as it does for most adapters."""


@dataclass(frozen=True)
class Memory:
    """The bytes on a stage's device at one moment."""

    weights: float = 0
    adapters: float = 0
    gradients: float = 0
    optimizer: float = 0
    activations: float = 0
    """Of all micro-batches in flight, with the buffers that they travel in."""
    workspace: float = 0
    """What the running layer, or the update, needs only while it runs."""
    head: float = 0
    """Its frozen matrix; and its logits, if that moment is the head's."""
    cache: float = 0
    """Of keys and values, if that moment is one of sampling."""

    @property
    def total(self) -> float:
        return sum(vars(self).values())


@dataclass(frozen=True)
class StageLoad:
    recomputed: tuple[int, ...]
    """Decoder layers, in each of the stage's chunks."""
    memory: Memory
    """At its peak."""
    first_step_peak: float
    """The optimizer has no state before the first update, except under ZeRO-2 and ZeRO-3."""
    host: float
    in_flight: int
    room: float

    @property
    def fullness(self) -> float:
        return self.memory.total / self.room


@dataclass(frozen=True)
class OptimizerCosts:
    """In bytes for each byte of trained weights, found by running the real optimizer on a sample."""

    state: float
    scratch_for_all: float
    """During the update, where it works on all weights at once."""
    scratch_for_largest: float
    """The same, where it works on one at a time."""

    @classmethod
    def of(cls, config: Config, dtype: torch.dtype) -> "OptimizerCosts":
        (state, for_one), (_, for_two) = (_sample_optimizer(config, dtype, count) for count in (1, 2))
        return cls(state, for_two - for_one, max(0.0, 2 * for_one - for_two))


class VariantCosts(NamedTuple):
    """What one of a sweep's variants has of its own. A run that is no sweep has one."""

    config: Config
    dry: DryModel
    optimizer: OptimizerCosts


class _Peak(NamedTuple):
    """Of one micro-batch in one chunk."""

    total: int
    kept: int
    gradients: int
    is_at_head: bool


class _Walk(NamedTuple):
    """The largest micro-batch's way through a chunk and back."""

    kept: int
    on_host: tuple[int, ...]
    """Each input that waits there."""
    forward: _Peak
    backward: _Peak
    first_backward: _Peak
    """The step's first, in which the gradients come to be as the activations go."""


class StageCosts:
    """For one number of stages and one schedule."""

    def __init__(
        self,
        config: Config,
        variants: Sequence[VariantCosts],
        workload: Workload,
        hardware: Hardware,
        stages: int,
        schedule: Schedule,
    ) -> None:
        """Every variant's passes are taken to cost what the first one's do, so that should be the largest."""
        dry, self.variants = variants[0].dry, variants
        self.config, self.dry, self.workload, self.stages, self.schedule = config, dry, workload, stages, schedule
        self.replicas = len(hardware.devices) // stages
        self.chunk_count = stages * chunks_per_stage(schedule)
        self.devices = hardware.smallest_devices(stages, config.use_column_major_topology)
        in_step = min(config.micro_batches_per_step(self.replicas), workload.micro_batches)
        self.micro_batches = -(-in_step // self.replicas)
        """Of each variant, on each replica."""
        self.slots = slots_for(self.micro_batches, stages, schedule) * len(variants)
        # The variants take turns with the same micro-batch.
        self._top_sizes = [size for size in workload.top_sizes for _ in variants]
        self._head = dry.layer_count + 1
        # On a CPU the host's memory is the device's.
        self._has_host = hardware.is_gpu
        self._inputs_wait_on_host = hardware.is_gpu and config.activation_checkpointing in ("cpu", "unsloth")
        self.load, self.seconds = cache(self._load), cache(self._seconds)
        self._largest_passes = cache(partial(dry.passes, shape=workload.largest, logged=True))
        self._walk, self._weights = cache(self._walk_through), cache(self._weights_of)
        self._pinned, self._paged = cache(self._pinned_for), cache(self._paged_weights)
        self._zero = self._zero_memory() if config.zero_stage >= 2 else None
        self._sampling = SamplingMemory(dry, workload.sampling, self.chunk_count) if workload.sampling else None

    def chunk(self, index: int, start: int, stop: int) -> Chunk:
        """The chunk of that index, if it has these decoder layers."""
        return self.dry.kinds[start + (index > 0) : stop + 1 + (index == self.chunk_count - 1)]

    def update_seconds(self, chunks: tuple[Chunk, ...]) -> float:
        trained, speeds = self._all_trained(sum(chunks, ())), self.dry.speeds
        return trained * (UPDATE_SWEEPS / speeds.memory + 2 * (1 - 1 / self.replicas) / speeds.link)

    def _seconds(self, chunk: Chunk, recomputed: int) -> tuple[float, float]:
        """Of the typical micro-batch's forward pass, and of its backward pass."""
        dry, shape, logged = self.dry, self.workload.typical, self.config.logging_steps == 1
        forward = backward = 0.0
        for kind, is_recomputed in self._with_recomputation(chunk, recomputed):
            passes, weights = dry.passes(kind, shape, recomputed=is_recomputed, logged=logged), dry.weights[kind]
            moved = weights.offloaded + is_recomputed * self._inputs_wait_on_host * dry.batch_bytes(shape).hidden
            if self.config.zero_stage == 3:
                moved += (weights.frozen + weights.trained) * (self.replicas - 1) // self.replicas
            forward += passes.forward_seconds + moved / dry.speeds.link
            backward += passes.backward_seconds + (kind >= dry.first_trainable_layer) * moved / dry.speeds.link
        return forward, backward

    def _load(self, stage: int, chunks: tuple[Chunk, ...]) -> StageLoad:
        """With the recomputation that the config asks for; for `'auto'`, the least that fits, or else all."""
        counts = [sum(0 < kind < self._head for kind in chunk) for chunk in chunks]

        def with_recomputed(layers: int) -> StageLoad:
            # A stage's first chunk holds the most micro-batches, so a layer recomputed there frees the most.
            first = min(layers, counts[0])
            return self.load_with(stage, chunks, (first, layers - first)[: len(chunks)])

        setting = self.config.activation_checkpointing
        if setting != "auto":
            return with_recomputed(sum(counts) if setting else 0)
        if (load := with_recomputed(0)).fullness <= 1 or (load := with_recomputed(sum(counts))).fullness > 1:
            return load
        return with_recomputed(bisect_left(range(sum(counts)), True, key=lambda n: with_recomputed(n).fullness <= 1))

    def load_with(self, stage: int, chunks: tuple[Chunk, ...], recomputed: tuple[int, ...]) -> StageLoad:
        resting, host = self._at_rest(sum(chunks, ()))
        walks = [self._walk(chunk, count) for chunk, count in zip(chunks, recomputed, strict=True)]
        moments = fullest_moments(self.schedule, self.stages, stage, self.slots)
        passing = max((self._at(moment, resting, chunks, walks) for moment in moments), key=attrgetter("total"))
        updating = self._at_update(resting, sum(chunks, ()))
        in_flight = [
            1 + max(moment.waiting[place] for moment in moments if moment.place == place)
            for place in range(len(chunks))
        ]
        host += sum(self._pinned(size, n) for walk, n in zip(walks, in_flight, strict=True) for size in walk.on_host)
        between_steps = self._at_eval(resting, sum(chunks, ())), self._at_sampling(resting, sum(chunks, ()))
        return StageLoad(
            recomputed,
            memory=max(passing, updating, *between_steps, key=attrgetter("total")),
            first_step_peak=max(passing.total - passing.optimizer * (not self._zero), updating.total),
            host=host,
            in_flight=min(in_flight[0], self.micro_batches * len(self.variants)),
            room=self.devices[stage].room,
        )

    def _at_rest(self, layers: Chunk) -> tuple[Memory, float]:
        """What the device holds between steps, and what the host does."""
        config, dry, weights = self.config, self.dry, self._weights(layers)
        head = dry.weights[self._head].frozen * (self._head in layers)
        frozen, host = weights.frozen - head, weights.offloaded + weights.tables
        if not self._has_host:
            frozen, host = frozen + host - dry.tied.frozen * (0 in layers and self._head in layers), 0
        trained, state, shards = 0.0, 0.0, self._shards(3)
        for own, own_dry, optimizer in self.variants:
            size = self._weights(layers, own_dry).trained
            trained += size / shards * (1 + own.keeps_start_adapter)
            state += (own_state := size * optimizer.state / self._shards(1))
            if self._has_host and own.optimizer.type.startswith("paged"):
                paged = int(min(own_state, sum(self._paged(kind, own_dry) for kind in layers) * optimizer.state))
                state, host = state - paged, host + paged
        # An offloaded layer's weights stay on the device until the next one's come.
        visiting = max(dry.weights[kind].offloaded for kind in set(layers))
        memory = Memory(
            weights=frozen / shards + trained * config.full_fine_tune,
            adapters=trained * (not config.full_fine_tune),
            optimizer=state,
            workspace=visiting,
            head=head / shards,
        )
        if zero := self._zero:
            memory = replace(memory, optimizer=zero.optimizer, workspace=visiting + zero.buffers)
        return memory, host

    def _at(self, moment: Moment, resting: Memory, chunks: tuple[Chunk, ...], walks: list[_Walk]) -> Memory:
        sizes, batch = self._top_sizes, self.dry.batch_bytes(self.workload.largest)
        walk = walks[moment.place]
        # ZeRO-2 and ZeRO-3 send each layer's gradients off, so they do not pile up in the first backward pass.
        is_first = moment.is_backward and not moment.has_gradients[moment.place] and not self._zero
        peak = walk.first_backward if is_first else walk.backward if moment.is_backward else walk.forward
        activations = peak.kept + batch.indices * sum(sizes[: self.micro_batches * len(self.variants)])
        gradients = peak.gradients
        for place, chunk in enumerate(chunks):
            # DeepSpeed holds each micro-batch's input and output, and receives into a buffer at either end.
            ends = batch.hidden * ((0 not in chunk) + (self._head not in chunk))
            is_running = place == moment.place
            waiting = sum(sizes[is_running : is_running + moment.waiting[place]])
            activations += (walks[place].kept + ends + batch.arguments) * waiting
            activations += ends + (ends + batch.arguments) * is_running
            gradients += self._all_trained(chunk) * moment.has_gradients[place]
        scratch: float = peak.total - peak.kept - peak.gradients
        if zero := self._zero:
            scratch = max(scratch, zero.exchange)
        return replace(
            resting,
            gradients=zero.gradients if zero else min(gradients, self._all_trained(sum(chunks, ()))),
            activations=activations,
            workspace=resting.workspace + scratch * (not peak.is_at_head),
            head=resting.head + scratch * peak.is_at_head,
        )

    def _at_update(self, resting: Memory, layers: Chunk) -> Memory:
        weights, optimizer = self._weights(layers), self.variants[0].optimizer
        if zero := self._zero:
            # The optimizer steps this rank's whole share as one tensor.
            scratch = (optimizer.scratch_for_all + optimizer.scratch_for_largest) * zero.share
            return replace(resting, gradients=zero.gradients, workspace=resting.workspace + zero.update + scratch)
        scratch = optimizer.scratch_for_all * weights.trained / self._shards(1)
        scratch += optimizer.scratch_for_largest * weights.largest_trained
        if self.replicas > 1:
            bucket = REDUCED_AT_ONCE * self.dry.trained_dtype.itemsize + weights.largest_trained
            scratch = max(scratch, min(weights.trained, bucket))
        return replace(resting, gradients=self._all_trained(layers), workspace=resting.workspace + scratch)

    def _at_eval(self, resting: Memory, layers: Chunk) -> Memory:
        """Only an eval set with larger micro-batches than training has can be the peak."""
        shape = self.workload.largest_eval
        if shape is None or shape.tokens <= self.workload.largest.tokens:
            return resting
        scratch = max(self.dry.passes(kind, shape, logged=True, trains=False).forward_peak for kind in set(layers))
        buffers = 3 * self.dry.batch_bytes(shape).hidden * ((0 not in layers) + (self._head not in layers))
        return replace(resting, activations=buffers, workspace=resting.workspace + scratch)

    def _at_sampling(self, resting: Memory, layers: Chunk) -> Memory:
        if self._sampling is None:
            return resting
        cache, scratch = self._sampling.of(layers)
        return replace(resting, cache=cache, workspace=resting.workspace + scratch)

    def _walk_through(self, chunk: Chunk, recomputed: int) -> _Walk:
        dry, hidden = self.dry, self.dry.batch_bytes(self.workload.largest).hidden
        gradients = sum(dry.weights[kind].trained for kind in chunk)
        kept, on_host = 0, []
        # Autograd holds the head's gradient of a tied matrix until the embedding's comes, and then makes their sum.
        tied = dry.tied.trained * (0 in chunk and self._head in chunk)
        forward = backward = first_backward = _Peak(0, 0, 0, False)
        for kind, is_recomputed in self._with_recomputation(chunk, recomputed):
            passes, is_head = self._largest_passes(kind, recomputed=is_recomputed), kind == self._head
            moved = min(passes.kept, hidden) * is_recomputed * self._inputs_wait_on_host
            own = kept + passes.kept - moved
            forward = max(forward, _Peak(kept + passes.forward_peak, own, 0, is_head))
            backward_peak = passes.backward_peak + tied * (kind == 0)
            backward = max(backward, _Peak(kept + backward_peak + tied * (not is_head), own, 0, is_head))
            # The layer's own gradients are among what its backward pass makes.
            gradients -= dry.weights[kind].trained
            made = max(backward_peak + gradients, gradients + dry.weights[kind].trained)
            first_backward = max(first_backward, _Peak(kept + made, own, gradients, is_head))
            kept = own
            on_host += [moved] * bool(moved)
        return _Walk(kept, tuple(on_host), forward, backward, first_backward)

    def _pinned_for(self, size: int, in_flight: int) -> int:
        """For an input of the largest micro-batch's `size`. torch rounds each pinned block up to a power of two, and
        keeps it for another of the same power."""
        workload = self.workload
        sampled = [share * workload.typical.tokens / workload.largest.tokens for share in workload.sample_sizes]
        blocks: Counter[int] = Counter()
        for shares in self._top_sizes, sampled * len(self.variants):
            blocks |= Counter(1 << (round(size * share) - 1).bit_length() for share in shares)
        return sum(block * min(count, in_flight) for block, count in blocks.items())

    def _paged_weights(self, kind: int, dry: DryModel) -> int:
        """The bytes of a layer's trained weights whose state a paged optimizer can move to the host."""
        itemsize = dry.trained_dtype.itemsize
        if 0 < kind < self._head:
            sizes = [p.numel() for p in dry.model.skeleton.layers[kind - 1].parameters() if p.requires_grad]
        else:
            sizes = [dry.weights[dry.kinds[kind]].largest_trained // itemsize]
        return itemsize * sum(size for size in sizes if size >= SMALLEST_PAGED)

    def _with_recomputation(self, chunk: Chunk, recomputed: int) -> list[tuple[int, bool]]:
        start = 0 if 0 in chunk else 1
        return [(kind, n <= recomputed and self.dry.can_recompute(kind)) for n, kind in enumerate(chunk, start)]

    def _all_trained(self, layers: Chunk) -> int:
        return sum(self._weights(layers, variant.dry).trained for variant in self.variants)

    def _weights_of(self, layers: Chunk, dry: DryModel | None = None) -> Weights:
        """By default, the first variant's."""
        dry = dry or self.dry
        each = [dry.weights[dry.kinds[kind]] for kind in layers]
        twice = dry.tied.trained * (0 in layers and self._head in layers)
        return Weights(
            frozen=sum(weights.frozen for weights in each),
            offloaded=sum(weights.offloaded for weights in each),
            tables=sum(weights.tables for weights in each),
            trained=sum(weights.trained for weights in each) - twice,
            largest_trained=max(weights.largest_trained for weights in each),
        )

    def _zero_memory(self) -> ZeroMemory:
        dry = self.dry
        return ZeroMemory.of(
            [dry.weights[kind] for kind in dry.kinds],
            self._weights(dry.kinds),
            zero_stage=self.config.zero_stage,
            replicas=self.replicas,
            itemsize=dry.trained_dtype.itemsize,
            is_gpu=self._has_host,
        )

    def _shards(self, zero_stage: int) -> int:
        return self.replicas if self.config.zero_stage >= zero_stage else 1


def _sample_optimizer(config: Config, dtype: torch.dtype, count: int) -> tuple[float, float]:
    parameters = {str(index): nn.Parameter(torch.ones(SAMPLE_SHAPE, dtype=dtype)) for index in range(count)}
    for parameter in parameters.values():
        parameter.grad = torch.ones_like(parameter)
    optimizer = make_optimizer(parameters, config)
    optimizer.step()
    with Trace(CPU_CORE, device_type="cpu") as trace:
        optimizer.step()
    # Step counts and code books do not grow with the weights.
    state = [value for value in optimizer.state[parameter].values() if isinstance(value, Tensor) and value.ndim > 1]
    return sum(tensor.nbytes for tensor in state) / parameter.nbytes, trace.lap()[0] / parameter.nbytes
