"""Folders that appear whole or not at all, wherever the process is killed or the power goes.

A folder is written under a hidden name, synced and renamed. Its manifest lists the files that we wrote, and those are
the only ones ever deleted from it.
"""

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from lorapipe.errors import LorapipeError

MANIFEST = "lorapipe.json"


class StorageError(LorapipeError):
    """The disk failed or is full. What was saved earlier is untouched, and a later try may succeed."""


@contextmanager
def writing_to(place: Path) -> Iterator[None]:
    """Turn the disk's failures into a `StorageError`, which `Ranks.sync_errors` can share."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise StorageError(f"Cannot write {place}: {error}") from error


@contextmanager
def atomic_folder(target: Path) -> Iterator[Path]:
    """Yield an empty folder to fill. It replaces `target` if the block succeeds, and else is removed."""
    staging = staging_path(target)
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        _publish(staging, target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def staging_path(target: Path) -> Path:
    return _hidden(target, "partial")


def write_atomically(path: Path, text: str) -> None:
    staging = staging_path(path)
    staging.write_text(text, encoding="utf-8")
    sync(staging)
    staging.replace(path)
    sync(path.parent)


def to_json(value: Any) -> str:
    return json.dumps(value, indent=2, default=str) + "\n"


def read_json(path: Path) -> dict[str, Any]:
    """The file's object; empty when the file is missing or damaged."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def discard(folder: Path, known_as: Path | None = None) -> None:
    """Delete the files that the manifest lists. Any others live on in `NAME.kept`, or under the name of `known_as`."""
    # Renamed first, so that a folder never shows with half of its files.
    _empty_trash(folder.rename(_hidden(known_as or folder, "trash")))


def set_aside(folder: Path, name: str) -> Path:
    """Rename the folder to `name`, with a number added if that is taken."""
    names = (name if number == 1 else f"{name}{number}" for number in count(1))
    return folder.rename(next(path for path in map(folder.with_name, names) if not path.exists()))


def recover(parent: Path) -> None:
    """Finish or undo what a killed process was doing to the folders in `parent`."""
    for staging in parent.glob(".*.partial"):
        if staging.is_dir():
            shutil.rmtree(staging, ignore_errors=True)
    for trash in list(parent.glob(".*.trash")):
        _empty_trash(trash)
    for old in list(parent.glob(".*.old")):
        target = _visible(old)
        if target.exists():
            discard(old, known_as=target)
        else:
            old.rename(target)


def _publish(staging: Path, target: Path) -> None:
    for path in [*staging.rglob("*"), staging]:
        sync(path)
    # No portable call swaps two folders; `recover` undoes a kill between the renames.
    old = target.rename(_hidden(target, "old")) if target.exists() else None
    staging.rename(target)
    sync(target.parent)
    if old:
        discard(old, known_as=target)


def _empty_trash(trash: Path) -> None:
    listed = read_json(trash / MANIFEST).get("files")
    ours = {name for name in listed if isinstance(name, str)} - {MANIFEST} if isinstance(listed, list | dict) else ()
    for path in sorted(trash.rglob("*"), reverse=True):
        if path.relative_to(trash).as_posix() in ours:
            path.unlink()
        elif path.is_dir() and not path.is_symlink() and not any(path.iterdir()):
            path.rmdir()
    if ours:
        (trash / MANIFEST).unlink()
    if any(trash.iterdir()):
        set_aside(trash, f"{_visible(trash).name}.kept")
    else:
        trash.rmdir()


def _hidden(path: Path, phase: str) -> Path:
    return path.with_name(f".{path.name}.{phase}")


def _visible(hidden: Path) -> Path:
    return hidden.with_name(hidden.stem.removeprefix("."))
