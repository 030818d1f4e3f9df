"""Finding the files that a config names."""

# Path's own `exists` and `expanduser` raise on an overlong name or an unknown user, and `resolve` would follow links.
# ruff: noqa: PTH100, PTH110, PTH111, PTH207

import glob
import os
import re
import sys
import unicodedata
from collections.abc import Callable, Sequence
from os.path import abspath, exists, expanduser
from pathlib import Path
from typing import Any

from lorapipe.config.findings import Findings, show
from lorapipe.config.schema import Config
from lorapipe.config.schema.data import DatasetEntry
from lorapipe.core.hub_ids import is_hub_id
from lorapipe.errors import UserError, did_you_mean

_DATA_FILE = re.compile(r"(?i)\.(jsonl?|ndjson|[ct]sv|parquet|arrow|te?xt|md|ya?ml|bin|idx|gz|zstd?|xlsx?)$")

Finder = Callable[[str, Sequence[Path]], str]
"""From a path as typed, and the folders to look in, to an absolute path. Raises `UserError` with the cause."""


def resolve_paths(config: Config, findings: Findings) -> Config:
    folders = search_folders(findings.path)

    def resolve(key: str, value: Any, find: Finder) -> Any:
        if not isinstance(value, str | Path) or not findings.is_known(key):
            return value
        try:
            return type(value)(find(str(value), folders))
        except UserError as error:
            findings.reject(key, f"{key} = {show(str(value))}: {error}")
            return value

    def resolve_entry(key: str, entry: DatasetEntry) -> DatasetEntry:
        find = find_local_data if entry.dataset_type in ("megatron", "axolotl") else find_data
        return entry.model_copy(update={"dataset_path": resolve(f"{key}.dataset_path", entry.dataset_path, find)})

    finders: dict[str, Finder] = {
        "model": find_pretrained,
        "tokenizer": find_pretrained,
        "init_adapter": _find_folder,
        "resume_from_checkpoint": _find_folder,
        "chat_template": _find_template,
        "sample_prompts": _find_prompts,
        "output_dir": _place_folder,
        "cache_dir": _place_folder,
    }
    given = config.model_fields_set
    resolved = {key: resolve(key, getattr(config, key), find) for key, find in finders.items() if key in given}
    for key in given & {"datasets", "eval_datasets"}:
        resolved[key] = tuple(resolve_entry(f"{key}.{i}", entry) for i, entry in enumerate(getattr(config, key)))
    return config.model_copy(update=resolved)


def search_folders(config_path: Path) -> list[Path]:
    return list(dict.fromkeys([Path.cwd(), Path(abspath(config_path.parent))]))


def find_file(typed: str, folders: Sequence[Path]) -> str:
    if found := next(filter(exists, _candidates(typed, folders)), None):
        return str(found)
    raise _not_found("no such file", typed, folders)


def find_pretrained(typed: str, folders: Sequence[Path]) -> str:
    if not any(map(exists, _candidates(typed, folders))) and is_hub_id(typed):
        return typed
    if link := re.fullmatch(r"https?://(?:huggingface\.co|hf\.co)/([^/]+/[^/]+).*", typed):
        raise UserError(f"give the Hub id, '{link[1]}', instead of the link.")
    return _find_folder(typed, folders)


def find_data(typed: str, folders: Sequence[Path]) -> str:
    if "://" in typed:
        return typed
    if not _DATA_FILE.search(typed) and is_hub_id(typed):
        return _existing_data(typed, folders) or typed
    return find_local_data(typed, folders)


def find_local_data(typed: str, folders: Sequence[Path]) -> str:
    if found := _existing_data(typed, folders):
        return found
    for path in _candidates(typed, folders):
        for present, absent in (".bin", ".idx"), (".idx", ".bin"):
            if exists(f"{path}{present}"):
                raise UserError(f"a Megatron dataset is two files, and {path}{absent} is missing.")
    raise _not_found("no file matches" if re.search(r"[*?]", typed) else "no such file or folder", typed, folders)


def _existing_data(typed: str, folders: Sequence[Path]) -> str | None:
    """A file or folder, the prefix of a Megatron pair, or a pattern that matches something."""
    for path in _candidates(typed, folders):
        if exists(path) or (exists(f"{path}.bin") and exists(f"{path}.idx")):
            return str(path)
        # Brackets in the name of a folder that exists are no part of the pattern.
        root = next(filter(exists, path.parents))
        if next(glob.iglob(str(path.relative_to(root)), root_dir=root, recursive=True), None):
            return str(path)
    return None


def _find_folder(typed: str, folders: Sequence[Path]) -> str:
    existing = [path for path in _candidates(typed, folders) if exists(path)]
    if not existing:
        raise _not_found("no such folder", typed, folders)
    if not any(path.is_dir() for path in existing):
        raise UserError("this is a file. Give the folder that holds it.")
    return str(next(path for path in existing if path.is_dir()))


def _find_prompts(typed: str, folders: Sequence[Path]) -> str:
    try:
        return find_data(typed, folders)
    except UserError as error:
        raise UserError(f"{error} One string is a file's name; questions go in a list.") from None


def _find_template(typed: str, folders: Sequence[Path]) -> str:
    """A template's name or text stays as it is."""
    return typed if "{" in typed or not typed.lower().endswith(".jinja") else find_file(typed, folders)


def _place_folder(typed: str, folders: Sequence[Path]) -> str:
    """A folder that is written to need not exist yet, so only the working directory can place it."""
    path = _candidates(typed, folders)[0]
    if re.match(r"[A-Za-z]:[\\/]", typed) and os.name != "nt":
        raise UserError("this is a Windows path. Under WSL, C:\\ is /mnt/c/.")
    nearest = next(filter(exists, [path, *path.parents]))
    if not nearest.is_dir():
        raise UserError(f"{nearest} is a file, not a folder.")
    return str(path)


def _candidates(typed: str, folders: Sequence[Path]) -> list[Path]:
    if not typed.strip():
        raise UserError("the path is empty.")
    if re.search(r"[\x00-\x1f]", typed):
        raise UserError("in double quotes a backslash begins an escape. Put a Windows path in single quotes, or use /.")
    try:
        os.fsencode(typed)
    except UnicodeEncodeError:
        raise UserError(
            f"file names are {sys.getfilesystemencoding()} in this locale, which cannot spell it. Set PYTHONUTF8=1."
        ) from None
    # macOS stores an accent apart from its letter, so a name that looks the same may have other characters.
    spellings = dict.fromkeys([typed, unicodedata.normalize("NFC", typed), unicodedata.normalize("NFD", typed)])
    return [Path(abspath(folder / expanduser(spelling))) for spelling in spellings for folder in folders]


def _not_found(what: str, typed: str, folders: Sequence[Path]) -> UserError:
    paths = list(dict.fromkeys(_candidates(typed, folders)))
    places = "" if Path(expanduser(typed)).is_absolute() else f" in {' or '.join(map(str, folders))}"
    if "\\" in typed and os.name != "nt":
        hint = " This looks like a Windows path: use / between folders. Under WSL, C:\\ is /mnt/c/."
    elif "$" in typed:
        hint = " Environment variables are not expanded: write the path out, or pass it with --set."
    else:
        neighbours = [other.name for path in paths if exists(path.parent) for other in path.parent.glob("*")]
        hint = did_you_mean(paths[0].name, neighbours)
    return UserError(f"{what}{places}.{hint}")
