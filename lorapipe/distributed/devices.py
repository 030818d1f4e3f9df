"""This machine's GPUs: how many ranks they have room for, and how torch is to use them."""

import os
import warnings
from pathlib import Path
from typing import Literal

from lorapipe.errors import LorapipeError, UserError, first_line

_NVIDIA_DRIVER = "/dev/nvidiactl"
_GPU_DRIVERS = (_NVIDIA_DRIVER, "/dev/kfd", "/dev/dxg")  # Also AMD's, and that of any GPU under WSL.
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


def configure_allocator() -> None:
    """Micro-batches of changing size fragment the allocator's fixed segments. Call this before torch is imported."""
    # ROCm and WSL do not support expandable segments in all versions.
    if Path(_NVIDIA_DRIVER).exists() and not any(name in os.environ for name in _ALLOCATOR_VARIABLES):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


def count_gpus() -> int:
    """The GPUs that torch can use. This makes no CUDA context, and imports torch only where there is a driver."""
    if os.environ.get("DS_ACCELERATOR") == "cpu" or not any(Path(driver).exists() for driver in _GPU_DRIVERS):
        return 0
    import torch

    count = torch.cuda.device_count()
    if count:
        _check_driver()
    return count


def _check_driver() -> None:
    """torch counts GPUs even through a driver that it cannot run on, and DeepSpeed would then take the CPU."""
    import torch

    with warnings.catch_warnings(action="ignore"):
        if torch.cuda.is_available():
            return
    try:
        torch.cuda.init()  # Only this raises the reason.
    except RuntimeError as error:
        toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        reason = first_line(error)
        raise LorapipeError(
            f"This machine has GPUs, but torch {torch.__version__}, which is built for {toolkit}, cannot start them. "
            "Update the driver, or install a build of torch for the version that the driver supports (`nvidia-smi` "
            f"shows it). To use the CPU instead, set DS_ACCELERATOR=cpu.\ntorch says: {reason}"
        ) from error


def choose_rank_count(stages: int | Literal["auto"], requested: int | None, gpus: int) -> int:
    if requested is not None:
        check_gpus_suffice(requested, gpus)
        return requested
    if stages == "auto":
        return gpus or 1
    if 0 < gpus < stages:
        raise UserError(
            f"pipeline_stages = {stages} needs {stages} GPUs, and this machine shows {gpus}. "
            f"Set pipeline_stages = {gpus} or 'auto', or check CUDA_VISIBLE_DEVICES."
        )
    return gpus or stages


def check_gpus_suffice(local_ranks: int, gpus: int) -> None:
    if 0 < gpus < local_ranks:
        raise UserError(
            f"{local_ranks} ranks on this machine need a GPU each, and it shows {gpus}. Start fewer ranks, or check "
            "CUDA_VISIBLE_DEVICES: every rank must see all of the machine's GPUs."
        )
