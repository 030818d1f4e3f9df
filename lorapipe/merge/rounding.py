"""Rounding a merged weight from float32 to the dtype that it is stored in."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lorapipe.core.seeds import derive_seed

ROUNDINGS = ("stochastic", "nearest")
DRAWS_AT_ONCE = 2**16
"""Few enough for the intermediate tensors to stay in the processor's cache."""


@dataclass
class RoundingTotals:
    """Sums of squares over all merged weights: of what the adapter changed, and of what rounding then did."""

    change: float = 0.0
    error: float = 0.0

    def add(self, before: Tensor, exact: Tensor, rounded: Tensor) -> None:
        self.change += torch.dist(exact, before).item() ** 2
        self.error += torch.dist(exact, rounded.float()).item() ** 2

    @property
    def share(self) -> float:
        return (self.error / self.change) ** 0.5 if self.change else 0.0


class Rounder:
    """Rounds the blocks of one weight, in their order.

    Rounding to nearest drops every change below half a step. Stochastic rounding takes either neighbour, the nearer
    one more often, so that on average the whole change is kept.
    """

    def __init__(self, rounding: str, dtype: torch.dtype, weight_name: str) -> None:
        self.dtype = dtype
        self._is_stochastic = rounding == "stochastic" and dtype in (torch.bfloat16, torch.float16)
        # Faster than torch's, and the same on every machine.
        self._generator = np.random.default_rng(derive_seed("rounding", weight_name))

    def __call__(self, exact: Tensor) -> Tensor:
        if not self._is_stochastic:
            return exact.to(self.dtype)
        rounded = torch.empty(exact.shape, dtype=self.dtype)
        pieces = (tensor.flatten().split(DRAWS_AT_ONCE) for tensor in (exact, rounded))
        for source, target in zip(*pieces, strict=True):
            target.copy_(self._draw_neighbours(source.float()))
        return rounded

    def _draw_neighbours(self, exact: Tensor) -> Tensor:
        nearest = exact.to(self.dtype)
        remainder = exact - nearest
        other = torch.nextafter(nearest, (remainder * torch.inf).to(self.dtype))
        draws = torch.from_numpy(self._generator.random(len(exact), dtype=np.float32))
        # Where nothing remains, `other` is NaN and the comparison is false.
        return torch.where(draws < remainder / (other - nearest), other, nearest)
