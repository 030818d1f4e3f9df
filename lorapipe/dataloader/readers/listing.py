"""Which files a path, a folder or a glob stands for, and which it leaves out."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from lorapipe.dataloader.readers.files import FORMATS, find_files, format_of, nearest_folder, without_compression
from lorapipe.dataloader.readers.splits import choose_split, splits_of
from lorapipe.errors import UserError, first_few

_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.\w+)?", re.IGNORECASE)
_HIDDEN = (".", "__MACOSX")


@dataclass
class Listing:
    """What the audit shows of a source's files."""

    read: list[Path] = field(default_factory=list)
    left_out: dict[Path, str] = field(default_factory=dict)
    """With the reason."""
    warnings: list[str] = field(default_factory=list)
    """Choices that the user may not expect."""
    remote: str = ""
    """A Hub dataset, which has no local files to show."""


def list_files(pattern: str, split: str | None = None) -> Listing:
    path = Path(pattern)
    if path.is_dir():
        return _list_folder(path, split)
    listing = _list_matches(nearest_folder(path), find_files(pattern))
    if listing.read and split not in (None, "train"):
        raise UserError(f"{pattern}: split = '{split}' needs a folder or a Hub dataset; a file is read whole.")
    return listing


def _list_matches(folder: Path, paths: list[Path]) -> Listing:
    listing = Listing([path for path in paths if not path.is_dir()])
    entered = {parent for path in listing.read for parent in path.parents}
    listing.left_out = {path: "a folder" for path in paths if path.is_dir() and path not in entered}
    listing.warnings = [*_unexpected(list(listing.left_out)), *_copies(listing.read)]
    splits = splits_of(folder, listing.read)
    if len(set(splits.values())) > 1 and (held_out := [path for path in splits if splits[path] not in (None, "train")]):
        listing.warnings.append(f"the pattern takes in files that are named as held out: {_names(held_out)}")
    return listing


def _list_folder(folder: Path, split: str | None) -> Listing:
    listing, files, unexpected = Listing(), [], []
    for path in sorted(_walk(folder)):
        if path.name.startswith(_HIDDEN):
            listing.left_out[path] = "hidden"
        elif _ABOUT_THE_DATA.fullmatch(path.name):
            listing.left_out[path] = "about the data"
        elif path.is_dir() or not format_of(path):
            listing.left_out[path] = "a link to a folder" if path.is_dir() else "not a known ending"
            unexpected.append(path)
        else:
            files.append(path)
    if not files:
        only = f", only {_names(list(listing.left_out))}" if listing.left_out else ""
        raise UserError(f"{folder}: the folder holds no data file{only}. Known endings: {', '.join(FORMATS)}.")

    splits = splits_of(folder, files)
    listing.read = choose_split(folder, splits, split)
    for path in sorted(set(files) - set(listing.read)):
        listing.left_out[path] = f"the {splits[path]} split" if splits[path] else "not named for the split"
        if not splits[path]:
            unexpected.append(path)
    listing.warnings = [*_unexpected(unexpected), *_copies(listing.read)]
    return listing


def _walk(folder: Path) -> Iterator[Path]:
    """The files, and the folders that are not entered."""

    def refuse(error: OSError) -> None:
        raise UserError(f"{error.filename}: cannot be read ({error.strerror}).") from error

    for parent, folders, files in os.walk(folder, onerror=refuse):
        closed = [name for name in folders if name.startswith(_HIDDEN) or Path(parent, name).is_symlink()]
        folders[:] = [name for name in folders if name not in closed]
        yield from (Path(parent, name) for name in (*closed, *files))


def _unexpected(left_out: list[Path]) -> list[str]:
    return [f"these are left out, and may be data: {_names(left_out)}"] if left_out else []


def _copies(files: list[Path]) -> list[str]:
    stems = {path: without_compression(path).with_suffix("") for path in files if format_of(path) != "megatron"}
    counts = Counter(stems.values())
    copies = [path for path, stem in stems.items() if counts[stem] > 1]
    return [f"files that differ only in their endings are all read: {_names(copies)}"] if copies else []


def _names(paths: list[Path], most: int = 5) -> str:
    return first_few([path.name for path in paths], most)
