"""Running a staged model on DeepSpeed: the split, the passes, the update and the learning rate."""

from collections.abc import Callable

from torch import nn

from lorapipe.config import Config
from lorapipe.core.layout import Layout
from lorapipe.core.phases import phase
from lorapipe.core.stages import StagedModel
from lorapipe.distributed.ranks import Ranks
from lorapipe.engine.base import Engine, Update, start_device
from lorapipe.engine.layer_runner import LayerRunner
from lorapipe.engine.optim.lr_schedule import LrSchedule
from lorapipe.engine.pipeline.engine import PipelineEngine
from lorapipe.engine.zero.engine import ZeroEngine

__all__ = ["Engine", "LrSchedule", "Update", "make_engine", "start_device"]


def make_engine(
    model: StagedModel, layout: Layout, config: Config, ranks: Ranks, on_progress: Callable[[], None]
) -> Engine:
    """Loads this rank's layers, and compiles them if the run does."""
    kind = ZeroEngine if config.zero_stage >= 2 else PipelineEngine
    # Rank 0 shows its own stage, which is the first.
    layers = sum(layout.stage_layers[chunk] for chunk in layout.chunks_of(0))
    with phase("Loading the weights", layers, "layers" + " of stage 0" * (layout.stages > 1)) as advance:

        def load_layer(index: int) -> nn.Module:
            layer = model.build_layer(index)
            if 0 < index < layout.pipeline_layers - 1:
                advance(1)
            return layer

        engine = kind(model, layout, config, ranks, on_progress, load_layer)
    with phase("Compiling the layers"), ranks.sync_errors():
        LayerRunner(config, layout, model.first_trainable_layer).compile_layers(engine.module.train())
    return engine
