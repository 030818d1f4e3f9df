"""The checks in their order, from the versions and GPUs to the trials. Every rank runs them, and rank 0 is heard."""

import logging
import os
import socket
import tempfile
from pathlib import Path

import torch

from lorapipe.core.capabilities import Capabilities
from lorapipe.distributed.context import RankContext
from lorapipe.distributed.links import LinkCheck, check_links
from lorapipe.distributed.ranks import Ranks
from lorapipe.doctor.tiny_model import TinyModel
from lorapipe.doctor.trials import choose_trials, run_trial
from lorapipe.engine import start_device
from lorapipe.errors import LorapipeError
from lorapipe.saver.run_folder import library_versions

logger = logging.getLogger(__name__)

TRIAL_SECONDS = 300


def run_checks(context: RankContext, link_seconds: float) -> None:
    ranks, device = context.ranks, start_device()
    _describe_machines(ranks, device)
    _describe_links(check_links(context, device, LinkCheck(link_seconds)))

    dtype, failed = best_dtype(ranks, device), []
    # Each rank writes the same tiny model for itself, so that several machines need no shared folder.
    with tempfile.TemporaryDirectory(prefix="lorapipe-doctor-") as folder:
        tiny_model = TinyModel.write(Path(folder), ranks.world_size, dtype)
        for trial in choose_trials(ranks.world_size, dtype):
            logger.info("%s:", trial.name)
            with context.time_limit(TRIAL_SECONDS, f"{trial.name} did not finish a step in {TRIAL_SECONDS} s."):
                if not run_trial(trial, tiny_model, ranks, device):
                    failed.append(trial.name)
    if failed:
        raise LorapipeError(
            f"Training here does not match plain Transformers and PEFT in: {'; '.join(failed)}. Do not train with this "
            "set-up. Install the versions in constraints.txt, and if it still fails, report this output."
        )
    logger.info("All checks passed.")


def _describe_machines(ranks: Ranks, device: torch.device) -> None:
    found = ranks.gather((socket.gethostname(), _versions(device), _describe_gpu(device), _nccl_settings()))
    for versions in dict.fromkeys(versions for _, versions, _, _ in found):
        logger.info("Versions: %s", versions)
    if len({versions for _, versions, _, _ in found}) > 1:
        logger.warning("The machines have different versions. Install the same ones on all.")
    for rank, (host, _, gpu, settings) in enumerate(found):
        logger.info("Rank %d on %s: %s", rank, host, ", ".join([gpu, *settings]))


def _describe_links(speeds: dict[tuple[int, int], float]) -> None:
    if not speeds:
        logger.info("Links: none, with one rank.")
        return
    slowest = min(speeds, key=speeds.__getitem__)
    gigabytes = speeds[slowest] / 1e9
    logger.info("Links: all work. The slowest, between ranks %d and %d, moves %.2f GB/s.", *slowest, gigabytes)


def best_dtype(ranks: Ranks, device: torch.device) -> str:
    """The one to train in, which every GPU must support."""
    return Capabilities.common_to(ranks.gather(Capabilities.of(device))).default_dtype


def _versions(device: torch.device) -> str:
    versions = dict(library_versions())
    if device.type == "cuda":
        versions |= {"ROCm": torch.version.hip} if torch.version.hip else {"CUDA": str(torch.version.cuda)}
        versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _describe_gpu(device: torch.device) -> str:
    if device.type != "cuda":
        return "CPU" if torch.backends.cuda.is_built() or torch.version.hip else "CPU (this build of torch has no CUDA)"
    gpu = torch.cuda.get_device_properties(device)
    free, total = (size / 2**30 for size in torch.cuda.mem_get_info(device))
    architecture = gpu.gcnArchName if torch.version.hip else f"compute capability {gpu.major}.{gpu.minor}"
    return f"{gpu.name}, {architecture}, {free:.1f} of {total:.1f} GiB free"


def _nccl_settings() -> list[str]:
    return [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("NCCL_")]
