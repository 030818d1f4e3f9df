"""Training on DeepSpeed's pipeline engine: any stages by any replicas."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, zip_longest
from typing import Self

from torch import Tensor, nn

from lorapipe.config import Config
from lorapipe.core.batch import MicroBatch
from lorapipe.core.layout import Layout
from lorapipe.core.stages import LossFunction, Predictions, StagedModel
from lorapipe.core.state import ParameterState
from lorapipe.distributed.ranks import Ranks
from lorapipe.engine.base import Engine, Update, Work, loading_layers
from lorapipe.engine.deepspeed_subclasses import Feed, StageEngine, StageModule, VEngine, VModule
from lorapipe.engine.layer_runner import LayerRunner
from lorapipe.engine.pipeline.updater import Updater


class PipelineEngine(Engine):
    """The variants of a sweep each have their own layers and optimizer, and share the first one's DeepSpeed engine."""

    _deepspeed: StageEngine

    def __init__(
        self,
        model: StagedModel,
        layout: Layout,
        config: Config,
        ranks: Ranks,
        on_progress: Callable[[], None],
        first: "PipelineEngine | None" = None,
    ) -> None:
        super().__init__(model, layout, on_progress)
        module_class, engine_class = (StageModule, StageEngine) if layout.schedule == "1f1b" else (VModule, VEngine)
        with loading_layers(model, layout) as (load_layer, self.layers):
            if first:
                stage = first._deepspeed.module
                with ranks.sync_errors():
                    self.module = nn.ModuleList(map(load_layer, first.layers)).to(model.device)
            else:
                runner = LayerRunner(config, layout, model.first_trainable_layer)
                stage = module_class(model, load_layer, layout, runner, ranks, config.use_column_major_topology)
                self.module = stage
        grid = stage.mpu()
        self.stage, self.replica, self.replica_group = grid.stage_id, grid.data_parallel_id, grid.dp_proc_group
        self._updater = Updater(model.trainable_parameters(), config, ranks, grid, self.loss_scale, model.device)
        if first:
            self._deepspeed, self.clock = first._deepspeed, first.clock
        else:
            self._deepspeed = engine_class(stage, self._updater.optimizer, self._working)

    def train(self, micro_batches: Sequence[MicroBatch], loss: LossFunction, lr: float) -> Update:
        return self.train_together({self: Work(micro_batches, loss, lr)})[0]

    @classmethod
    def train_together(cls, work: Mapping[Self, Work]) -> list[Update]:
        """In one schedule, so that a stage works on one variant while it would otherwise wait for another."""
        losses = {engine: _ScaledLoss(own.loss, engine.loss_scale.value) for engine, own in work.items()}
        feeds = [engine._feeds(own.micro_batches, losses[engine], training=True) for engine, own in work.items()]
        deepspeed = next(iter(work))._deepspeed
        # Taking turns puts micro-batches of one size side by side, and each variant's stay in a solo run's order.
        deepspeed.run_forward_and_backward(list(filter(None, chain.from_iterable(zip_longest(*feeds)))))
        updates = []
        for engine, own in work.items():
            deepspeed.average(engine._updater.gradients())
            updates.append(engine._updater.step(own.lr, losses[engine].total))
        return updates

    def infer(self, micro_batches: Sequence[MicroBatch], loss: LossFunction) -> None:
        self._deepspeed.run_forward(self._feeds(micro_batches, loss, training=False))

    def _feeds(self, micro_batches: Sequence[MicroBatch], loss: LossFunction, *, training: bool) -> list[Feed]:
        if self.module is not self._deepspeed.module:  # DeepSpeed sets the mode of the first variant only.
            self.module.train(training)
        return [Feed(micro_batch, batch, self.layers, loss) for micro_batch, batch in self._begin_pass(micro_batches)]

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return self._updater.weights()

    def parameter_states(self) -> Iterator[tuple[str, ParameterState]]:
        return self._updater.parameter_states()

    def load_parameter_states(self, read: Callable[[str], ParameterState]) -> None:
        self._updater.load_parameter_states(read)


class _ScaledLoss:
    def __init__(self, loss: LossFunction, scale: float) -> None:
        self._loss, self._scale = loss, scale
        self.total: Tensor | None = None
        """Of this replica's micro-batches, on the stage that has the head."""

    def __call__(self, predictions: Predictions, micro_batch: MicroBatch) -> Tensor:
        term = self._loss(predictions, micro_batch)
        self.total = term.detach() if self.total is None else self.total + term.detach()
        return term * self._scale
