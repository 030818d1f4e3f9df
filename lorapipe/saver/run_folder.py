"""A run's folder: its name, its lock, and the record of each start."""

import os
import platform
import shutil
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout
from pydantic import BaseModel, ValidationError

import lorapipe
from lorapipe.config import ConfigSource
from lorapipe.config.variants import Variant
from lorapipe.core.atomic import StorageError, atomic_folder, read_json, sync, to_json, write_atomically, writing_to
from lorapipe.core.escaping import one_line
from lorapipe.core.run_files import EARLIER_STARTS, GIVEN_CONFIG, LOCK, METRICS, RESOLVED_CONFIG, SWEEP_CONFIG
from lorapipe.core.state import SAMPLE_KINDS
from lorapipe.errors import UserError

NAME_FORMAT = "%Y%m%d_%H-%M-%S"
LIBRARIES = ("torch", "deepspeed", "transformers", "peft", "bitsandbytes", "hqq", "torch-optimi", "datasets")


class Start(BaseModel):
    """What a resume reads of `resolved_config.json`."""

    recipe: str = ""
    resolved: dict[str, Any] = {}
    config: dict[str, Any] = {}
    ending: str | None = None

    @property
    def run_name(self) -> str | None:
        return self.config.get("run_name")

    @property
    def training(self) -> tuple[str, str | None]:
        """Equal for two starts that train the same model on the same rows in the same way."""
        return self.recipe, self.resolved.get("model_revision")


def create_run_folder(output_dir: Path, suffix: str = "") -> Path:
    """Named by the time in UTC, or by the next second that no other run has taken."""
    moment = datetime.now(UTC)
    try:
        output_dir.mkdir(parents=True, exist_ok=True)
        while True:
            folder = output_dir.absolute() / f"{moment.strftime(NAME_FORMAT)}{suffix}"
            with suppress(FileExistsError):
                folder.mkdir()
                sync(output_dir)
                return folder
            moment += timedelta(seconds=1)
    except OSError as error:
        raise UserError(f"output_dir = '{output_dir}': cannot make a folder there ({error.strerror}).") from error


def lock_run_folder(folder: Path) -> BaseFileLock:
    """The system holds the lock, so it ends with the process however that ends."""
    lock = FileLock(folder / LOCK)
    try:
        lock.acquire(timeout=0.2)  # `lorapipe compare` holds it for an instant.
    except Timeout as error:
        raise UserError(
            f"Another run is writing to {folder}. Stop it first, by creating the file save_quit in that folder, or "
            "leave out resume_from_checkpoint to start a new run."
        ) from error
    except OSError as error:
        raise UserError(
            f"Cannot write to {folder} ({error.strerror}). To go on elsewhere, change output_dir and pass this folder "
            "to --resume_from_checkpoint."
        ) from error
    return lock


def last_started(folder: Path) -> datetime | None:
    """When the run was last started or resumed; None for what is not a run's folder."""
    with suppress(KeyError, TypeError, ValueError):
        return datetime.fromisoformat(read_json(folder / RESOLVED_CONFIG)["started"]).astimezone(UTC)
    with suppress(ValueError):
        return datetime.strptime(folder.name, NAME_FORMAT).replace(tzinfo=UTC) if folder.is_dir() else None
    return None


def read_start(folder: Path) -> Start:
    """The record of the run's latest start. It is empty if the file is missing or damaged."""
    try:
        return Start.model_validate(read_json(folder / RESOLVED_CONFIG))
    except ValidationError:
        return Start()


def list_runs(output_dir: Path) -> list[Path]:
    """The one that was started or resumed last comes first."""
    runs = [(started, folder) for folder in output_dir.glob("*") if (started := last_started(folder))]
    return [folder for _, folder in sorted(runs, reverse=True)]


def record_start(folder: Path, source: ConfigSource, variant: Variant, record: dict[str, Any]) -> None:
    """Write the config as given and as resolved. Those of the start before are kept in `earlier_starts/N`."""
    if earlier := list(filter(Path.exists, (folder / name for name in (GIVEN_CONFIG, SWEEP_CONFIG, RESOLVED_CONFIG)))):
        history = folder / EARLIER_STARTS
        number = 1 + max((int(path.name) for path in history.glob("*") if path.name.isdecimal()), default=0)
        with writing_to(history), atomic_folder(history / str(number)) as staging:
            for path in earlier:
                shutil.copyfile(path, staging / path.name)
    if variant.name:
        write_atomically(folder / SWEEP_CONFIG, _with_overrides(source))
        source = source.of_variant(variant)
    write_atomically(folder / GIVEN_CONFIG, _with_overrides(source))
    stamp = {"started": datetime.now(UTC).isoformat(), "versions": library_versions()}
    given = {"source": source.path, "overrides": source.overrides}
    write_atomically(folder / RESOLVED_CONFIG, to_json(stamp | given | record))


def record_ending(folder: Path, ending: str) -> None:
    """It stands until the run's next start. A full disk must not hide the ending itself."""
    with suppress(OSError, StorageError):
        write_atomically(folder / RESOLVED_CONFIG, to_json(read_json(folder / RESOLVED_CONFIG) | {"ending": ending}))


def _with_overrides(source: ConfigSource) -> str:
    flags = [flag for flag in source.overrides if not flag.startswith("resume_from_checkpoint=")]
    lines = ["", "# The command line changed these keys:", *(f"#   --set {one_line(flag)}" for flag in flags), ""]
    return source.text + "\n".join(lines) if flags else source.text


@cache
def library_versions() -> dict[str, str]:
    versions = {"lorapipe": lorapipe.__version__, "python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def link_folder(source: Path, target: Path) -> None:
    """Copy a folder whose files never change, as hard links where the file system allows."""
    with writing_to(target), atomic_folder(target) as staging:
        shutil.copytree(source, staging, copy_function=_link_or_copy, dirs_exist_ok=True)


def sync_logs(folder: Path) -> None:
    """Else a power cut could leave a checkpoint that is ahead of the metrics."""
    for log in list_logs(folder):
        with suppress(OSError):  # A log is no reason to lose a checkpoint.
            sync(log)


def list_logs(folder: Path) -> list[Path]:
    """Only plain files, since opening a named pipe would block."""
    samples = (folder / f"{name}.jsonl" for name in SAMPLE_KINDS)
    return list(filter(os.path.isfile, [folder / METRICS, *samples, *folder.glob("events.out.tfevents.*")]))


def _link_or_copy(source: str, target: str) -> None:
    if source.endswith(".safetensors"):
        with suppress(OSError):
            return os.link(source, target)
    shutil.copyfile(source, target)
    return None
