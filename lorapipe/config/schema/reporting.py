"""Keys that say when a run is evaluated, and where its metrics go."""

from pydantic import PositiveInt

from lorapipe.config.schema.table import Table


class Wandb(Table):
    project: str = "lorapipe"
    """The Weights & Biases project."""
    entity: str | None = None
    """The team or user that owns it."""
    tags: tuple[str, ...] = ()
    """Tags on the run."""


class ReportingKeys(Table):
    """Eval and logs"""

    run_name: str | None = None
    """Names the run in the progress display, the model card and Weights & Biases."""
    eval_steps: PositiveInt | None = None
    """Evaluate every so many steps."""
    eval_before_first_step: bool = False
    """Evaluate before training, as step 0."""
    eval_after_last_step: bool = True
    """Evaluate when training ends."""
    eval_gradient_accumulation_steps: PositiveInt | None = None
    """Micro-batches that each replica evaluates between two synchronizations. It never changes the result."""
    eval_max_rows: PositiveInt | None = None
    """Evaluate only the first so many rows of each set."""
    logging_steps: PositiveInt = 1
    """Write the metrics every so many steps, and on the last."""
    steps_per_print: PositiveInt = 1
    """When the output is not a terminal, print a line every so many steps."""
    wandb: Wandb | None = None
    """Send the metrics to Weights & Biases too."""
