"""The versions and the GPUs that the ranks have."""

import logging
import os
import socket

import torch

from lorapipe.distributed.ranks import Ranks
from lorapipe.saver.run_folder import library_versions

logger = logging.getLogger(__name__)


def describe_machines(ranks: Ranks, device: torch.device) -> None:
    found = ranks.gather((socket.gethostname(), _versions(device), _describe_gpu(device), _nccl_settings()))
    for versions in dict.fromkeys(versions for _, versions, _, _ in found):
        logger.info("Versions: %s", versions)
    if len({versions for _, versions, _, _ in found}) > 1:
        logger.warning("The machines have different versions. Install the same ones on all.")
    for rank, (host, _, gpu, settings) in enumerate(found):
        logger.info("Rank %d on %s: %s", rank, host, ", ".join([gpu, *settings]))


def best_dtype(ranks: Ranks, device: torch.device) -> str:
    """The one to train in, which every GPU must support."""
    if device.type != "cuda":
        return "float32"
    return "bfloat16" if all(ranks.gather(torch.cuda.is_bf16_supported(including_emulation=False))) else "float16"


def _versions(device: torch.device) -> str:
    versions = dict(library_versions())
    if device.type == "cuda":
        versions |= {"CUDA": str(torch.version.cuda), "NCCL": ".".join(map(str, torch.cuda.nccl.version()))}
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _describe_gpu(device: torch.device) -> str:
    if device.type != "cuda":
        return "CPU" if torch.backends.cuda.is_built() or torch.version.hip else "CPU (this build of torch has no CUDA)"
    gpu = torch.cuda.get_device_properties(device)
    free, total = (size / 2**30 for size in torch.cuda.mem_get_info(device))
    return f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, {free:.1f} of {total:.1f} GiB free"


def _nccl_settings() -> list[str]:
    return [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("NCCL_")]
