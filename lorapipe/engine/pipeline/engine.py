"""Training on DeepSpeed's pipeline engine: any stages by any replicas."""

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor, nn

from lorapipe.config import Config
from lorapipe.core.batch import MicroBatch
from lorapipe.core.layout import Layout
from lorapipe.core.stages import LossFunction, StagedModel
from lorapipe.core.state import ParameterState
from lorapipe.distributed.ranks import Ranks
from lorapipe.engine.base import Engine, Update
from lorapipe.engine.deepspeed_subclasses import StageEngine, StageModule, VEngine, VModule
from lorapipe.engine.layer_runner import LayerRunner
from lorapipe.engine.pipeline.updater import Updater


class PipelineEngine(Engine):
    def __init__(
        self,
        model: StagedModel,
        layout: Layout,
        config: Config,
        ranks: Ranks,
        on_progress: Callable[[], None],
        load_layer: Callable[[int], nn.Module],
    ) -> None:
        super().__init__(model, layout, on_progress)
        runner = LayerRunner(config, layout, model.first_trainable_layer)
        module_class, engine_class = (StageModule, StageEngine) if layout.schedule == "1f1b" else (VModule, VEngine)
        self.module = module = module_class(model, load_layer, layout, runner, ranks, config.use_column_major_topology)
        grid = module.mpu()
        self.stage, self.replica, self.replica_group = grid.stage_id, grid.data_parallel_id, grid.dp_proc_group
        self._updater = Updater(model.trainable_parameters(), config, ranks, grid, self.loss_scale, model.device)
        self._deepspeed = engine_class(module, self._updater.optimizer, self._update, self._working)

    def train(self, micro_batches: Sequence[MicroBatch], loss: LossFunction, lr: float) -> Update:
        self._lr = lr
        self._deepspeed.train_on(self._begin_pass(micro_batches), loss, self.loss_scale.value)
        return self._last_update

    def _update(self, loss: Tensor | None) -> None:
        self._last_update = self._updater.step(self._lr, loss)

    def infer(self, micro_batches: Sequence[MicroBatch], loss: LossFunction) -> None:
        self._deepspeed.run_forward(self._begin_pass(micro_batches), loss)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return self._updater.weights()

    def parameter_states(self) -> Iterator[tuple[str, ParameterState]]:
        return self._updater.parameter_states()

    def load_parameter_states(self, read: Callable[[str], ParameterState]) -> None:
        self._updater.load_parameter_states(read)
