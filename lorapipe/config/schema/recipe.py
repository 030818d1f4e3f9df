"""Keys that say what is minimized, by which optimizer, at what rate and for how long."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from lorapipe.config.schema.rl import Rl
from lorapipe.config.schema.table import Table
from lorapipe.core.key_marks import SWEEPABLE, OnResume

OptimizerName = Annotated[
    Literal["adamw", "adamw_kahan", "adamw8bit", "paged_adamw", "paged_adamw8bit"],
    BeforeValidator(lambda name: name.lower() if isinstance(name, str) else name),
]
# A whole number stays an int, as the digests of stored runs have it.
Epochs = Annotated[PositiveFloat, AfterValidator(lambda epochs: epochs if epochs % 1 else int(epochs))]
SchedulerName = Literal[
    "constant", "none", "constant_with_warmup", "cosine", "linear", "polynomial", "cosine_with_restarts", "step", "wsd"
]
LossName = Literal[
    "cross_entropy_loss", "focal_loss", "focal_loss_star", "inverse_focal_loss", "exponentiated_cross_entropy_loss"
]


class OptimizerTable(Table):
    type: Annotated[OptimizerName, OnResume.OPTIMIZER] = "adamw"
    """In any letter case. `adamw_kahan` keeps the small updates that bfloat16 weights would round away."""
    lr: Annotated[NonNegativeFloat | None, OnResume.RECIPE] = None
    """The peak learning rate. Default: 2e-4, or 2e-5 with `full_fine_tune`."""
    lr_min: Annotated[NonNegativeFloat, OnResume.RECIPE] = 0
    """The rate that a decaying schedule ends at."""
    beta1: Annotated[float, OnResume.RECIPE] = Field(default=0.9, ge=0, lt=1)
    """The decay of the gradient's running mean."""
    beta2: Annotated[float, OnResume.RECIPE] = Field(default=0.99, ge=0, lt=1)
    """The decay of the squared gradient's running mean."""
    eps: Annotated[PositiveFloat, OnResume.RECIPE] = 1e-6
    """Added to the denominator of the update."""
    weight_decay: Annotated[NonNegativeFloat, OnResume.RECIPE] = 0.01
    """Decoupled weight decay. Norms and biases get none."""
    kahan_sum: Annotated[bool, OnResume.OPTIMIZER] = True
    """With `adamw_kahan`, compensate the rounding of half-precision weights."""
    use_loraplus: Annotated[bool, OnResume.RECIPE] = False
    """Train the B matrices at a higher rate."""
    loraplus_lr_ratio: Annotated[PositiveFloat, OnResume.RECIPE] = 16
    """The B matrices' rate over the A matrices'."""


class RecipeKeys(Table):
    """Length of run, schedule and optimizer"""

    seed: Annotated[int, OnResume.FIXED] = 42
    """Seeds the adapters, the order of the data and dropout."""
    epochs: Annotated[Epochs | None, OnResume.RECIPE] = None
    """Passes over the data, which may be a fraction. Default: one, or as many as `max_steps` takes."""
    max_steps: Annotated[PositiveInt | None, OnResume.RECIPE] = None
    """Stop after this many steps, if the epochs have not ended first."""
    early_stopping_patience: Annotated[PositiveInt | None, OnResume.RECIPE] = None
    """End the run after so many evals in a row without a new best loss."""
    early_stopping_min_delta: Annotated[NonNegativeFloat, OnResume.RECIPE] = 0
    """By how much the eval loss must fall to count as a new best for `early_stopping_patience`."""
    gradient_clipping: Annotated[NonNegativeFloat, OnResume.RECIPE, SWEEPABLE] = 1.0
    """The cap on the whole model's gradient norm; 0 is off."""
    lr_scheduler: Annotated[SchedulerName, OnResume.RECIPE, SWEEPABLE] = "constant"
    """What the rate does after the warm-up."""
    warmup_steps: Annotated[NonNegativeFloat, OnResume.RECIPE, SWEEPABLE] = 0
    """Steps over which the rate rises to its peak; below 1, that share of an epoch."""
    warmup_ratio: Annotated[float | None, OnResume.RECIPE, SWEEPABLE] = Field(default=None, ge=0, le=1)
    """The warm-up as a share of the whole run."""
    lr_decay_steps: Annotated[PositiveInt | None, OnResume.RECIPE, SWEEPABLE] = None
    """The length of the decay, of each cycle with `cosine_with_restarts`, or of each stair with `step`."""
    lr_polynomial_power: Annotated[PositiveFloat, OnResume.RECIPE, SWEEPABLE] = 1
    """The exponent of the `polynomial` schedule."""
    lr_step_factor: Annotated[float, OnResume.RECIPE, SWEEPABLE] = Field(default=0.1, gt=0, le=1)
    """What each stair of the `step` schedule multiplies the rate by."""
    force_constant_lr: Annotated[NonNegativeFloat | None, OnResume.RECIPE, SWEEPABLE] = None
    """Use this rate on every step, whatever the schedule says."""
    optimizer: Annotated[OptimizerTable, SWEEPABLE] = OptimizerTable()
    """The optimizer and its rate."""


class LossKeys(Table):
    """Loss"""

    loss_reduction: Annotated[Literal["mean", "sum"], OnResume.OBJECTIVE] = "mean"
    """Over the step's trained tokens, or its pairs."""
    loss_type: Annotated[LossName, OnResume.OBJECTIVE] = "cross_entropy_loss"
    """The loss on each trained token."""
    focal_loss_gamma: Annotated[NonNegativeFloat | None, OnResume.OBJECTIVE, SWEEPABLE] = None
    """The exponent of every `loss_type` but the plain one."""
    load_balancing_loss_coef: Annotated[NonNegativeFloat, OnResume.OBJECTIVE, SWEEPABLE] = 0
    """The weight of the routers' load-balancing loss in a mixture of experts."""
    rl: Rl | None = None
    """Train with another objective than the supervised one, such as DPO on preference pairs."""
    rejected_sampling: Annotated[bool, OnResume.FIXED] = False
    """With `rl.method = 'dpo'` and supervised rows: the model's own sample is each row's rejected reply."""
    rejected_sampling_max_new_tokens: Annotated[PositiveInt | None, OnResume.OBJECTIVE] = None
    """The longest such sample. Default: `sampling.max_new_tokens`."""
