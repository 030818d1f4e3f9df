"""How many ranks this machine has room for."""

import os
from pathlib import Path
from typing import Literal

from lorapipe.errors import UserError

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, and any GPU under WSL.


def count_gpus() -> int:
    """The GPUs that torch can use. This makes no CUDA context, and imports torch only where there is a driver."""
    if os.environ.get("DS_ACCELERATOR") == "cpu" or not any(Path(driver).exists() for driver in _GPU_DRIVERS):
        return 0
    import torch

    return torch.cuda.device_count()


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
