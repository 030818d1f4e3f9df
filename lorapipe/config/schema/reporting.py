"""Keys that say when a run is evaluated, and where its metrics go."""

from typing import Annotated

from pydantic import PositiveInt

from lorapipe.config.schema.table import Table
from lorapipe.core.key_marks import OnResume


class Wandb(Table):
    project: str = "lorapipe"
    """The Weights & Biases project."""
    entity: str | None = None
    """The team or user that owns it."""
    tags: tuple[str, ...] = ()
    """Tags on the run."""


class ReportingKeys(Table):
    """Eval and logs"""

    run_name: Annotated[str | None, OnResume.FREE] = None
    """Names the run in the progress display, the model card and Weights & Biases."""
    eval_steps: Annotated[PositiveInt | None, OnResume.FREE] = None
    """Evaluate every so many steps."""
    eval_before_first_step: Annotated[bool, OnResume.FREE] = False
    """Evaluate before training, as step 0."""
    eval_after_last_step: Annotated[bool, OnResume.FREE] = True
    """Evaluate when training ends."""
    eval_gradient_accumulation_steps: Annotated[PositiveInt | None, OnResume.FREE] = None
    """Micro-batches that each replica evaluates between two synchronizations. It never changes the result."""
    eval_max_rows: Annotated[PositiveInt | None, OnResume.EVAL] = None
    """Evaluate only the first so many rows of each set."""
    logging_steps: Annotated[PositiveInt, OnResume.FREE] = 1
    """Write the metrics every so many steps, and on the last."""
    steps_per_print: Annotated[PositiveInt, OnResume.FREE] = 1
    """When the output is not a terminal, print a line every so many steps."""
    wandb: Annotated[Wandb | None, OnResume.FREE] = None
    """Send the metrics to Weights & Biases too."""
