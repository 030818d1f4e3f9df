"""Running a staged model on DeepSpeed: the split, the passes, the update and the learning rate."""

from collections.abc import Callable

from lorapipe.config import Config
from lorapipe.engine.base import Engine, start_device
from lorapipe.engine.pipeline import Pipeline
from lorapipe.engine.rates import LearningRate
from lorapipe.engine.updater import Update
from lorapipe.engine.zero import Zero
from lorapipe.layout import Layout
from lorapipe.ranks import Ranks
from lorapipe.stages import StagedModel

__all__ = ["Engine", "LearningRate", "Update", "make_engine", "start_device"]


def make_engine(
    model: StagedModel, layout: Layout, config: Config, ranks: Ranks, on_progress: Callable[[], None]
) -> Engine:
    """Loads this rank's layers."""
    kind = Zero if config.zero_stage >= 2 else Pipeline
    return kind(model, layout, config, ranks, on_progress)
