"""Our `PipelineModule` and `PipelineEngine`. Every use of DeepSpeed's private names is in this file."""

import io
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, redirect_stdout
from typing import Any, ClassVar, NamedTuple

import torch
from deepspeed.pipe import LayerSpec, PipelineModule
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.pipe import schedule
from deepspeed.runtime.pipe.dualpipev import DualPipeVEngine, DualPipeVModule
from deepspeed.runtime.pipe.engine import TRAIN_BATCH_TIMER, PipelineEngine
from deepspeed.runtime.pipe.topology import ProcessTopology
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from torch import Tensor, nn

from lorapipe.core.batch import MicroBatch
from lorapipe.core.layout import Layout
from lorapipe.core.stages import Activations, LossFunction, StagedModel
from lorapipe.core.token_batch import TokenBatch
from lorapipe.distributed.ranks import Ranks
from lorapipe.engine.layer_runner import LayerRunner

REDUCED_AT_ONCE = 50_000_000
"""Gradient elements that are copied into one buffer to be averaged over the replicas."""


class Feed(NamedTuple):
    """A micro-batch, and what it runs through. Those of one schedule may belong to different variants of a sweep."""

    micro_batch: MicroBatch
    batch: TokenBatch
    layers: Mapping[int, nn.Module]
    loss: LossFunction


class _LayerSpec(LayerSpec):
    """DeepSpeed builds only the specs of this rank's stage, so only their weights are loaded."""

    def __init__(self, load_layer: Callable[[int], nn.Module], index: int) -> None:
        super().__init__(nn.Module)
        self._load_layer, self._index = load_layer, index

    def build(self, log: bool = False) -> nn.Module:
        return self._load_layer(self._index)


class StageModule(PipelineModule):
    """One stage's layers. Each forward pass takes the next micro-batch that it was fed."""

    active_phase = 0
    """Which of the stage's chunks is running. Only DualPipeV has a second."""

    def __init__(
        self,
        model: StagedModel,
        load_layer: Callable[[int], nn.Module],
        layout: Layout,
        runner: LayerRunner,
        ranks: Ranks,
        column_major: bool,
    ) -> None:
        self.model, self._layout, self._runner, self._ranks = model, layout, runner, ranks
        self._stdout = sys.stdout
        sizes = {"pipe": layout.stages, "data": layout.replicas}
        axes = ["data", "pipe"] if column_major else ["pipe", "data"]
        specs = [_LayerSpec(load_layer, index) for index in range(layout.pipeline_layers)]
        with redirect_stdout(io.StringIO()):  # DeepSpeed prints its settings.
            topology = ProcessTopology(axes, [sizes[axis] for axis in axes])
            super().__init__(specs, topology=topology, dynamic_shape=layout.schedule == "1f1b")

    def _partition_layers(self, method: str) -> None:
        self.parts = self._layout.bounds
        self._set_bounds(*self.parts[self.stage_id : self.stage_id + 2])

    def _build(self) -> None:
        with redirect_stdout(self._stdout), self._ranks.sync_errors():
            super()._build()

    @property
    def needs_input_gradient(self) -> bool:
        return self.model.first_trainable_layer < self._local_start

    @property
    def needs_output_gradient(self) -> bool:
        return self.model.first_trainable_layer < self._local_stop

    def feed(self, feeds: Sequence[Feed], loss_factor: float = 1.0) -> None:
        self._feeds, self._loss_factor, self._done = feeds, loss_factor, [0, 0]

    def empty_inputs(self, index: int | None = None) -> Activations:
        """Of the running chunk, for a micro-batch: by default the next."""
        feed = self._feeds[self._done[self.active_phase] if index is None else index]
        return self.model.empty_activations(self._local_start, feed.batch)

    def forward(self, inputs: Activations) -> Activations | Tensor:
        micro_batch, batch, layers, loss = self._feeds[self._done[self.active_phase]]
        self._done[self.active_phase] += 1
        batch = self.model.with_layer_arguments(batch)
        outputs: Any = inputs if self.needs_input_gradient else tuple(tensor.detach() for tensor in inputs)
        for index in range(self._local_start, self._local_stop):
            outputs = self._runner(layers[index], index, outputs, batch)
        if self._local_stop == self.parts[-1]:
            # In float32, the factor and DeepSpeed's division would leave an error that depends on the count.
            return loss(outputs, micro_batch).double() * self._loss_factor
        return tuple(tensor.contiguous() for tensor in outputs)


class StageEngine(PipelineEngine):
    """DeepSpeed's schedule, transfers and gradient averaging, in its fp32 mode whatever the model's dtype: its bf16
    mode would cast the adapters. The update is ours, because its clipping sees one stage's norm only."""

    grad_layer: Any

    def __init__(
        self, module: StageModule, optimizer: torch.optim.Optimizer, working: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """`working` goes around each forward and backward pass."""
        settings = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": module.num_stages,  # Each step sets its own.
            "gradient_clipping": 0.0,
            "timers": {"throughput": {"enabled": False}},
        }
        super().__init__(
            args=None,
            model=module,
            optimizer=optimizer,
            mpu=module.mpu(),
            config=settings,
            config_class=DeepSpeedConfig(settings, module.mpu()),
        )
        self._working = working
        # Each stage is fed its own micro-batches, but DeepSpeed still asks the outer two for something to load.
        self._placeholders = itertools.repeat(((torch.zeros(1, device=self.device),), None))

    def run_forward_and_backward(self, feeds: Sequence[Feed]) -> None:
        """Once `average` has had them, the gradients are those of the losses' sum over all replicas."""
        count = len(feeds) * self.dp_world_size
        self.set_train_batch_size(count)
        self.module.feed(feeds, count)  # DeepSpeed takes the mean over micro-batches and replicas.
        self.train_batch(self._placeholders)
        self.timers(TRAIN_BATCH_TIMER).reset()  # Its next start would otherwise wait for the device.

    def average(self, gradients: list[Tensor]) -> None:
        if self.is_data_parallel:
            self.buffered_allreduce_fallback(gradients, elements_per_buffer=REDUCED_AT_ONCE)

    def run_forward(self, feeds: Sequence[Feed]) -> None:
        self.set_train_batch_size(len(feeds) * self.dp_world_size)
        self.module.feed(feeds)
        self.eval_batch(self._placeholders, reduce_output=None, bcast_loss=False)

    def _send_tensor_meta(self, buffer: Activations, recv_stage: int) -> None:
        """The receiver knows the shapes. Sending them would make its host wait for its device."""

    def _recv_tensor_meta(self, send_stage: int) -> Activations:
        return self.module.empty_inputs()

    def _aggregate_total_loss(self) -> None:
        """The trainer has the loss already. Sending it to the other stages would make their hosts wait."""

    def _exec_forward_pass(self, buffer_id: int) -> None:
        with self._working():
            super()._exec_forward_pass(buffer_id)

    def _exec_backward_pass(self, buffer_id: int) -> None:
        if not self.module.needs_output_gradient:
            return
        outputs = self.pipe_buffers["outputs"][buffer_id]
        with self._working():
            if not self.is_last_stage() and len(outputs) > 1:
                # DeepSpeed would go back through the whole stage once for each output.
                pairs = zip(outputs, self.grad_layer, strict=True)
                self.pipe_buffers["outputs"][buffer_id] = sum((output * gradient).sum() for output, gradient in pairs)
                self.grad_layer = None
            super()._exec_backward_pass(buffer_id)
        if self.module.needs_input_gradient:
            for tensor in self.pipe_buffers["inputs"][buffer_id]:
                if tensor.grad is None:  # As for indices. DeepSpeed sends a gradient for each input.
                    tensor.grad = torch.zeros_like(tensor)
        # DeepSpeed would keep the loss, and through its graph the stage's input and that input's gradient.
        self.pipe_buffers["outputs"][buffer_id] = self.loss = None

    def _exec_send_grads(self, buffer_id: int) -> None:
        if self.module.needs_input_gradient:
            super()._exec_send_grads(buffer_id)

    def _exec_recv_grads(self, buffer_id: int) -> None:
        if self.module.needs_output_gradient:
            super()._exec_recv_grads(buffer_id)

    def _exec_reduce_grads(self) -> None:
        """Each variant's gradients are averaged by themselves, after the schedule."""

    def _exec_optimizer_step(self) -> None:
        """Each variant has its own optimizer, which steps after the schedule."""

    _INSTRUCTION_MAP: ClassVar[dict[type, Callable[..., None]]] = {
        **PipelineEngine._INSTRUCTION_MAP,
        schedule.ForwardPass: _exec_forward_pass,
        schedule.BackwardPass: _exec_backward_pass,
        schedule.SendGrad: _exec_send_grads,
        schedule.RecvGrad: _exec_recv_grads,
        schedule.ReduceGrads: _exec_reduce_grads,
        schedule.OptimizerStep: _exec_optimizer_step,
    }


class VModule(DualPipeVModule, StageModule):
    """A stage's two chunks."""


class VEngine(DualPipeVEngine, StageEngine):
    """DualPipeV chooses the chunk, and then calls `StageEngine` for the passes themselves."""

    def _exec_recv_activations(self, buffer_id: int, phase: int) -> None:
        """DeepSpeed keeps one shape for all micro-batches. Giving it each one's own spares any padding."""
        self.module.activate_phase(phase)
        expected = self.module.empty_inputs(buffer_id % self.micro_batches)
        self._recv_specs[phase] = False, [(tensor.shape, tensor.dtype) for tensor in expected]
        super()._exec_recv_activations(buffer_id, phase)

    def _exec_send_grads(self, buffer_id: int, phase: int) -> None:  # type: ignore[override]
        self.module.activate_phase(phase)
        if self.module.needs_input_gradient:
            DualPipeVEngine._exec_send_grads(self, buffer_id, phase)
        self.pipe_buffers["inputs"][buffer_id] = None

    def _exec_recv_grads(self, buffer_id: int, phase: int) -> None:  # type: ignore[override]
        self.module.activate_phase(phase)
        if self.module.needs_output_gradient:
            DualPipeVEngine._exec_recv_grads(self, buffer_id, phase)

    _INSTRUCTION_MAP: ClassVar[dict[type, Callable[..., None]]] = {
        **DualPipeVEngine._INSTRUCTION_MAP,
        schedule.RecvActivation: _exec_recv_activations,
        schedule.SendGrad: _exec_send_grads,
        schedule.RecvGrad: _exec_recv_grads,
        schedule.ReduceGrads: StageEngine._exec_reduce_grads,
        schedule.OptimizerStep: StageEngine._exec_optimizer_step,
    }


def link_optimizer_state(zero_optimizer: Any) -> None:
    """ZeRO-2 finds each parameter's moments only after a step, or when it has loaded a checkpoint of its own."""
    if isinstance(zero_optimizer, DeepSpeedZeroOptimizer):
        zero_optimizer._relink_hp_params_optimizer_state()
