"""What the optimizer needs, found by running the real one on a sample."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lorapipe.config import Config
from lorapipe.engine.optim.optimizers import make_optimizer
from lorapipe.planner.hardware import CPU_CORE
from lorapipe.planner.tracing import Trace

SAMPLE_SHAPE = (256, 256)


@dataclass(frozen=True)
class OptimizerCosts:
    """In bytes for each byte of trained weights."""

    state: float
    scratch_for_all: float
    """During the update, where it works on all weights at once."""
    scratch_for_largest: float
    """The same, where it works on one at a time."""

    @classmethod
    def of(cls, config: Config, dtype: torch.dtype) -> "OptimizerCosts":
        (state, for_one), (_, for_two) = (_sample(config, dtype, count) for count in (1, 2))
        return cls(state, for_two - for_one, max(0.0, 2 * for_one - for_two))


def _sample(config: Config, dtype: torch.dtype, count: int) -> tuple[float, float]:
    parameters = {str(index): nn.Parameter(torch.ones(SAMPLE_SHAPE, dtype=dtype)) for index in range(count)}
    for parameter in parameters.values():
        parameter.grad = torch.ones_like(parameter)
    optimizer = make_optimizer(parameters, config)
    optimizer.step()
    with Trace(CPU_CORE, device_type="cpu") as trace:
        optimizer.step()
    # Step counts and code books do not grow with the weights.
    state = [value for value in optimizer.state[parameter].values() if isinstance(value, Tensor) and value.ndim > 1]
    return sum(tensor.nbytes for tensor in state) / parameter.nbytes, trace.lap()[0] / parameter.nbytes
