"""What the annotation of a config key says of it, beyond its type. An objective's keys use these too."""

from enum import Enum, auto


class OnResume(Enum):
    """What a change to a key means for a run that resumes. Each key names one in its annotation."""

    FREE = auto()
    """Changes where and how the run is computed, watched or saved, and not what it learns."""
    EVAL = auto()
    """Changes what the eval loss measures, so the best loss starts afresh."""
    RECIPE = auto()
    """Changes the steps to come."""
    OBJECTIVE = auto()
    """Changes both the eval loss and the steps to come."""
    OPTIMIZER = auto()
    """Changes the form of the optimizer's state, so it needs `load_optimizer_states = false`."""
    PLAN = auto()
    """Changes an epoch's list of micro-batches, so it may change only between epochs."""
    DATA = auto()
    """May change as long as the rows come out the same, as when a file has moved."""
    WEIGHTS = auto()
    """May change as long as the weights that it points to are the same."""
    FIXED = auto()
    """Changes what the saved weights mean."""


SWEEPABLE = "sweepable"
"""In the annotation of a key, or of a table, in which the variants of a sweep may differ."""
