"""Running a staged model on DeepSpeed: the split, the passes, the update and the learning rate."""

from collections.abc import Callable, Sequence

from lorapipe.config import Config
from lorapipe.core.layout import Layout
from lorapipe.core.phases import phase
from lorapipe.core.stages import StagedModel
from lorapipe.distributed.ranks import Ranks
from lorapipe.engine.base import Engine, ForwardEngine, Update, Work, start_device
from lorapipe.engine.inference import InferenceEngine
from lorapipe.engine.layer_runner import LayerRunner
from lorapipe.engine.optim.lr_schedule import LrSchedule
from lorapipe.engine.pipeline.engine import PipelineEngine
from lorapipe.engine.zero.engine import ZeroEngine

__all__ = ["Engine", "ForwardEngine", "InferenceEngine", "LrSchedule", "Update", "Work", "make_engines", "start_device"]


def make_engines(
    variants: Sequence[tuple[StagedModel, Config]], layout: Layout, ranks: Ranks, on_progress: Callable[[], None]
) -> Sequence[Engine]:
    """One for each model, which differ only as a sweep's may. It loads this rank's layers, and compiles them."""
    (model, config), *others = variants
    engines: list[Engine]
    if config.zero_stage >= 2:
        assert not others, "The config refuses a sweep under ZeRO-2 and ZeRO-3."
        engines = [ZeroEngine(model, layout, config, ranks, on_progress)]
    else:
        first = PipelineEngine(model, layout, config, ranks, on_progress)
        engines = [first, *(PipelineEngine(other, layout, own, ranks, on_progress, first) for other, own in others)]
    with phase("Compiling the layers"), ranks.sync_errors():
        for engine in engines:
            LayerRunner(config, layout, model.first_trainable_layer).compile_layers(engine.module.train())
    return engines
