"""Holding a fast path against its plain one, on the device that will train."""

import logging
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from lorapipe.core.batch import MIN_SHARED_PREFIX, MicroBatch, Row, TokenSequence
from lorapipe.errors import first_line

logger = logging.getLogger(__name__)

Pairs = Iterable[tuple[Tensor, Tensor]]
"""Each is what the fast path gave, and what the plain one did."""


def passes_check(name: str, run_both: Callable[[], Pairs], tolerance: float) -> bool:
    """If it does not, the user is told why."""
    try:
        for found, expected in run_both():
            difference, size = (
                torch.linalg.vector_norm(each.detach(), dtype=torch.float32) for each in (found - expected, expected)
            )
            if not difference <= tolerance * size:
                raise ArithmeticError(f"it differs from the plain path by {difference / size:.2g}")
    except Exception as failure:  # Compilers and kernels fail in many ways, and none of them may end the run.
        warn_of_dropped_path(name, failure)
        return False
    return True


def warn_of_dropped_path(name: str, failure: Exception) -> None:
    logger.debug("The check of %s raised:", name, exc_info=failure)
    cause = first_line(failure) or type(failure).__name__
    logger.warning("Not using %s, which failed its check on this device: %s. Training goes on without.", name, cause)


def rounding_of(dtype: torch.dtype) -> float:
    """The relative error that rounding alone may cause in a layer's output or gradient."""
    return 1e-3 if dtype.itemsize > 2 else 0.05


def random_tensors(shapes: Iterable[Sequence[int]], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """The same in every run, and drawn without disturbing the run's own random numbers."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(tuple(shape), generator=generator).to(device, dtype) for shape in shapes]


def output_and_gradients(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    leaves = [tensor.detach().clone().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    (upstream,) = random_tensors([output.shape], output.device, output.dtype)
    return [output.detach(), *torch.autograd.grad(output, leaves, upstream.flip(0))]


def sample_micro_batch(lengths: Sequence[int]) -> MicroBatch:
    """Rows of these lengths, all trained. The first two share a prefix."""
    sequences = [np.full(length, index + 1) for index, length in enumerate(lengths)]
    for ids in sequences[:2]:
        ids[: MIN_SHARED_PREFIX + 3] = 0
    return MicroBatch(tuple(Row("", index, (TokenSequence(ids, ids),)) for index, ids in enumerate(sequences)))
