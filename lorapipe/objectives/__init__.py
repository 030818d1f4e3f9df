"""What is minimized. Each objective is one module, which holds its keys, its loss and its metrics.

The config reads the objectives' keys before any heavy library has loaded, so these modules import torch only inside
their functions.
"""

from lorapipe.objectives import dpo, grpo, kto, orpo, simpo  # noqa: F401  Importing an objective registers it.
from lorapipe.objectives.base import OBJECTIVES, Loss, Objective, RowKind
from lorapipe.objectives.scores import SequenceScores

__all__ = ["OBJECTIVES", "Loss", "Objective", "RowKind", "SequenceScores"]
