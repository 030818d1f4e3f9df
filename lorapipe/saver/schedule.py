"""What is to be saved after a step."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from lorapipe.config import Config
from lorapipe.core.batch import Step

SAVE, SAVE_QUIT = REQUEST_FILES = "save", "save_quit"
STOPGAP_MINUTES = 60


@dataclass(frozen=True)
class Requests:
    """What the signals, the clock and the user's files ask for. Only rank 0 looks at the last two."""

    signalled: bool = False
    timer: bool = False
    files: tuple[str, ...] = ()


def remove_request_files(folder: Path, names: tuple[str, ...] = REQUEST_FILES) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)


def take_request_file(folder: Path, name: str) -> bool:
    if is_there := (folder / name).is_file():
        remove_request_files(folder, (name,))
    return is_there


def exports_due(config: Config, step: Step, requests: Requests) -> list[str]:
    names = []
    if _is_multiple(step.number, config.save_steps) or requests.files:
        names.append(f"step{step.number}")
    if step.ends_epoch and _is_multiple(step.end.epoch, config.save_every_n_epochs):
        names.append(f"epoch{step.end.epoch}")
    return names


def is_checkpoint_due(config: Config, step: Step, requests: Requests) -> bool:
    return (
        requests != Requests()
        or _is_multiple(step.number, config.checkpoint_steps)
        or (config.save_checkpoint_on_epoch_end and (step.ends_epoch or step.is_last))
        or (config.checkpoint_on_save and bool(exports_due(config, step, requests)))
    )


def is_stopgap(config: Config, step: Step, requests: Requests) -> bool:
    """Whether a checkpoint that is due has no other cause than the stopgap's timer."""
    return _needs_stopgaps(config) and not is_checkpoint_due(config, step, replace(requests, timer=False))


def seconds_between_checkpoints(config: Config) -> float:
    minutes = STOPGAP_MINUTES if _needs_stopgaps(config) else config.checkpoint_every_n_minutes
    return math.inf if minutes is None else 60 * minutes


def _needs_stopgaps(config: Config) -> bool:
    """An epoch may last for days, and a config that names no interval should not put those at stake."""
    has_interval = config.checkpoint_steps is not None or config.checkpoint_every_n_minutes is not None
    return config.save_checkpoint_on_epoch_end and not has_interval


def _is_multiple(number: int, interval: int | None) -> bool:
    return interval is not None and interval > 0 and number % interval == 0
