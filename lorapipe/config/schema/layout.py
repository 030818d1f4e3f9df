"""Keys that say how the model is laid over the GPUs, and what is traded for memory."""

from typing import Annotated, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from lorapipe.config.schema.table import Table
from lorapipe.core.key_marks import OnResume


class LayoutKeys(Table):
    """Layout and memory"""

    pipeline_stages: Annotated[PositiveInt | Literal["auto"], OnResume.FREE] = 1
    """The GPUs that one copy of the model is split over. The rest hold replicas. `'auto'` picks the fastest
    layout that fits, and `gradient_accumulation_steps` then counts the whole step's micro-batches."""
    stage_layers: Annotated[tuple[NonNegativeInt, ...] | None, OnResume.FREE] = None
    """Decoder layers on each stage. Default: the split with the fastest slowest stage that fits each GPU."""
    use_column_major_topology: Annotated[bool, OnResume.FREE] = False
    """Put a replica's stages on neighbouring ranks, instead of a stage's replicas."""
    pipeline_schedule: Annotated[Literal["auto", "1f1b", "dualpipev"], OnResume.FREE] = "auto"
    """The order in which stages work through a step. `'auto'` takes DualPipeV where it is clearly faster and fits."""
    zero_stage: Annotated[Literal[0, 1, 2, 3], OnResume.FREE] = 0
    """Shard optimizer state (1), gradients (2) and weights (3) over the replicas. 2 and 3 need one stage."""
    gpu_memory_gib: Annotated[PositiveFloat | tuple[PositiveFloat, ...] | None, OnResume.FREE] = None
    """The memory to plan for, as one number for all GPUs or one for each. Default: what is free on each."""
    check_memory: Annotated[bool, OnResume.FREE] = True
    """Stop before loading when the run is predicted not to fit."""
    timeout_seconds: Annotated[PositiveFloat, OnResume.FREE] = 1800
    """How long a rank may make no progress before the run is ended."""
    activation_checkpointing: Annotated[bool | Literal["cpu", "unsloth", "auto"], OnResume.FREE] = False
    """Recompute each layer in the backward pass. `'cpu'` and `'unsloth'` also keep its input in host memory.
    `'auto'` recomputes only as many layers as each stage needs to fit."""
    offload_mlp_to_cpu: Annotated[bool | NonNegativeInt, OnResume.FREE] = False
    """Keep frozen MLP weights in host memory until they are needed; or so many experts of each layer."""
