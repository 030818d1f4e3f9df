"""Running a staged model on DeepSpeed: the split, the passes, the update and the learning rate."""

from collections.abc import Callable

from lorapipe.config import Config
from lorapipe.core.layout import Layout
from lorapipe.core.phases import phase
from lorapipe.core.stages import StagedModel
from lorapipe.distributed.ranks import Ranks
from lorapipe.engine.base import Engine, ForwardEngine, Update, loading_layers, start_device
from lorapipe.engine.inference import InferenceEngine
from lorapipe.engine.layer_runner import LayerRunner
from lorapipe.engine.optim.lr_schedule import LrSchedule
from lorapipe.engine.pipeline.engine import PipelineEngine
from lorapipe.engine.zero.engine import ZeroEngine

__all__ = ["Engine", "ForwardEngine", "InferenceEngine", "LrSchedule", "Update", "make_engine", "start_device"]


def make_engine(
    model: StagedModel, layout: Layout, config: Config, ranks: Ranks, on_progress: Callable[[], None]
) -> Engine:
    """Loads this rank's layers, and compiles them if the run does."""
    kind = ZeroEngine if config.zero_stage >= 2 else PipelineEngine
    with loading_layers(model, layout) as (load_layer, layers):
        engine = kind(model, layout, config, ranks, on_progress, load_layer)
    engine.layers = layers
    with phase("Compiling the layers"), ranks.sync_errors():
        LayerRunner(config, layout, model.first_trainable_layer).compile_layers(engine.module.train())
    return engine
