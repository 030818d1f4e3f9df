"""Telling whether a cache entry is still as it was written."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

import xxhash

from lorapipe.core.atomic import read_json, write_atomically
from lorapipe.dataloader.readers.files import stamp

_CHECKSUMS = "checksums.json"
_FILES = ("report.json", "facts.bin", "input_ids.bin", "labels.bin")
_VALUES = "values.bin"
"""Only rows with a label, or with columns for a reward function, have it."""
# Hashing a larger file would slow every start, so it is hashed only if it has been written to, or copied.
_ALWAYS_HASHED_BYTES = 16 * 2**20


def write_checksums(folder: Path) -> None:
    names = [*_FILES, _VALUES] if (folder / _VALUES).exists() else _FILES
    recorded = {name: {"stamp": stamp(folder / name), "digest": _digest(folder / name)} for name in names}
    (folder / _CHECKSUMS).write_text(json.dumps(recorded))


def is_intact(folder: Path) -> bool:
    recorded, has_new_stamps = read_json(folder / _CHECKSUMS), False
    try:
        for name in {*_FILES, *recorded}:
            path, was = folder / name, recorded[name]
            now = stamp(path)
            if now == was["stamp"] and now[0] > _ALWAYS_HASHED_BYTES:
                continue
            if _digest(path) != was["digest"]:
                return False
            has_new_stamps |= now != was["stamp"]
            was["stamp"] = now
    except (OSError, LookupError, TypeError):
        return False
    if has_new_stamps:
        with suppress(OSError):  # A read-only cache is hashed at each start.
            write_atomically(folder / _CHECKSUMS, json.dumps(recorded))
    return True


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
