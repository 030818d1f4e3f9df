"""Page-locked host memory of just the size that is needed. torch's `pin_memory` rounds up to a power of two."""

import mmap
import weakref
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

ALIGNMENT = 256


def host_tensors_like(tensors: Sequence[Tensor], *, pinned: bool) -> list[Tensor]:
    """Empty tensors, carved from one block."""
    starts = [0, *accumulate(_round_up(tensor.nbytes, ALIGNMENT) for tensor in tensors)]
    block = _pinned_block(starts[-1]) if pinned else torch.empty(starts[-1], dtype=torch.uint8, device="cpu")
    return [
        block[start : start + tensor.nbytes]
        .view(tensor.dtype)
        .as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())
        for start, tensor in zip(starts[:-1], tensors, strict=True)
    ]


def _pinned_block(size: int) -> Tensor:
    # The driver locks whole pages, so two blocks must not share one.
    size = _round_up(size, mmap.PAGESIZE)
    padded = torch.empty(size + mmap.PAGESIZE, dtype=torch.uint8, device="cpu")
    block = padded[-padded.data_ptr() % mmap.PAGESIZE :][:size]
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(int(runtime.cudaHostRegister(block.data_ptr(), size, 0)))
    # At exit the driver may be gone already, and the pages go with the process.
    weakref.finalize(block.untyped_storage(), runtime.cudaHostUnregister, block.data_ptr()).atexit = False
    return block


def _round_up(size: int, step: int) -> int:
    return size + -size % step
