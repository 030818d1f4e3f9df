"""Foreseeing a full disk."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from rich.filesize import decimal

from lorapipe.config import Config
from lorapipe.core.atomic import StorageError
from lorapipe.core.state import Exportable, TrainingState
from lorapipe.distributed.ranks import Ranks
from lorapipe.saver.shards import stored_bytes

logger = logging.getLogger(__name__)


@dataclass
class Sizes:
    """The bytes of one checkpoint and of one export: estimates at first, then those of the last one written."""

    checkpoint: int
    export: int


def estimate_sizes(config: Config, state: TrainingState, model: Exportable, ranks: Ranks) -> Sizes:
    """Collective. It draws every tensor once, so a model that cannot be exported fails now and not days later."""
    own = Sizes(checkpoint=0, export=0)
    for _, parameter in state.parameter_states():
        moments = 2 * (parameter.weight.numel() if "8bit" in config.optimizer.type else parameter.weight.nbytes)
        own.checkpoint += parameter.weight.nbytes + (sum(t.nbytes for t in parameter.optimizer.values()) or moments)
    dtype = getattr(torch, config.save_dtype) if config.save_dtype else None
    own.export = sum(stored_bytes(tensor, dtype) for _, tensor in model.export_tensors())
    shares = ranks.gather(own)
    return Sizes(sum(share.checkpoint for share in shares), sum(share.export for share in shares))


def require_room(target: Path, size: int, kept_for_final: int = 0) -> None:
    """Refuse a write that would fill the disk, which would take the logs down too."""
    if size + kept_for_final > (free := shutil.disk_usage(target.parent).free):
        kept = f", of which final/ will need {decimal(kept_for_final)}" if size <= free else ""
        raise StorageError(
            f"Cannot write {target}: it needs {decimal(size)}, and the disk has {decimal(free)} free{kept}."
        )


def warn_if_room_is_short(folder: Path, sizes: Sizes, keep_states: int | None) -> None:
    # A new checkpoint is whole before an old one is pruned, so there is always one more than are kept.
    checkpoints = (keep_states or 1) + 1
    needed = checkpoints * sizes.checkpoint + sizes.export
    if needed > (free := shutil.disk_usage(folder).free):
        logger.warning(
            f"The disk of {folder} has {decimal(free)} free, but {checkpoints} checkpoints and an export take about "
            f"{decimal(needed)}. Free some space, or saves will fail."
        )


def folder_size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
