"""Page-locked host memory of just the size that is needed. torch's `pin_memory` rounds up to a power of two."""

import mmap
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor


def host_tensors_like(tensors: Sequence[Tensor], *, pinned: bool) -> list[Tensor]:
    """Empty tensors, carved from one block."""
    sizes = [tensor.nbytes for tensor in tensors]
    block = _pinned_block(sum(sizes)) if pinned else torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
    # Sizes that a larger power of two divides come first, which aligns every tensor without padding.
    order = sorted(range(len(sizes)), key=lambda index: sizes[index] & -sizes[index], reverse=True)
    pieces = dict(zip(order, block.split([sizes[index] for index in order]), strict=True))
    return [
        pieces[index].view(tensor.dtype).as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())
        for index, tensor in enumerate(tensors)
    ]


def _pinned_block(size: int) -> Tensor:
    # The driver locks whole pages, so two blocks must not share one.
    locked = size + -size % mmap.PAGESIZE
    padded = torch.empty(locked + mmap.PAGESIZE, dtype=torch.uint8, device="cpu")
    block = torch.from_numpy(padded.numpy()[-padded.data_ptr() % mmap.PAGESIZE :][:size])
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(int(runtime.cudaHostRegister(block.data_ptr(), locked, 0)))
    # At exit the driver may be gone already, and the pages go with the process.
    weakref.finalize(block.untyped_storage(), runtime.cudaHostUnregister, block.data_ptr()).atexit = False
    return block
