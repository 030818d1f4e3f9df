"""Copying tensors from the host to the device without making the host wait."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory may wait for all of the GPU's queued work, even with `non_blocking`."""
    if device.type == "cuda" and tensor.is_cpu:
        # torch does not reuse the pinned block until the copy is done.
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
