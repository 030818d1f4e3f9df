"""The masks of the adapters' dropout.

Uncompiled layers draw them from the device's generator, one after another. The compiler may reorder such draws, so in
a compiled layer each adapter has a seed of its own.
"""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lorapipe.models.opaque import opaque


def with_dropout(inputs: Tensor, rate: float, seed: Tensor | None) -> Tensor:
    """Only the mask is applied. The caller divides by `1 - rate`, on a smaller tensor where it can."""
    if not rate:
        return inputs
    kept = dropout_mask(inputs.detach(), rate, seed)
    # The compiler would keep each projection's masked input, where the mask is enough.
    return checkpoint(torch.mul, inputs, kept, use_reentrant=False) if torch.compiler.is_compiling() else inputs * kept


@opaque(lambda like, *_: like.new_empty(like.shape, dtype=torch.bool))
def dropout_mask(like: Tensor, rate: float, seed: Tensor | None) -> Tensor:
    generator = None if seed is None or like.is_meta else torch.Generator(like.device).manual_seed(int(seed))
    return like.new_empty(like.shape, dtype=torch.bool).bernoulli_(1 - rate, generator=generator)
