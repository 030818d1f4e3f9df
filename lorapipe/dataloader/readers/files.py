"""Finding data files, and opening them whatever their compression and encoding."""

import glob
import gzip
import hashlib
import io
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import xxhash

from lorapipe.core.text import SAMPLE_BYTES, detect_encoding
from lorapipe.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

FORMATS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".idx", ".bin"), "megatron"),
}
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
_LARGEST_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # For files from `zstd --long`.
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.\w+)?", re.IGNORECASE)
_SPLITS = ("train", "test", "validation", "valid", "val", "dev", "eval")


def format_of(path: Path) -> str | None:
    if path.suffix.lower() in _COMPRESSED:
        path = path.with_suffix("")
    return FORMATS.get(path.suffix.lower())


def find_files(pattern: str, split: str | None = None) -> list[Path]:
    """The files that a path, a folder or a glob names, in a fixed order. A name that exists is never a glob."""
    path = Path(pattern)
    if path.is_dir():
        return _files_of_split(path, _data_files_in(path), split)
    if path.exists():
        files = [path]
    elif Path(f"{pattern}.idx").is_file():
        files = [Path(f"{pattern}.idx")]
    else:
        folder = next((parent for parent in path.parents if parent.is_dir()), Path())
        matches = glob.glob(str(path.relative_to(folder)), root_dir=folder, recursive=True)  # noqa: PTH207
        files = sorted(folder / match for match in matches if (folder / match).is_file())
    if files and split not in (None, "train"):
        raise UserError(f"{pattern}: split = '{split}' needs a folder or a Hub dataset; a file is read whole.")
    return files


def _data_files_in(folder: Path) -> list[Path]:
    files = sorted(
        path
        for path in folder.rglob("*")
        if path.is_file()
        and format_of(path)
        and not _ABOUT_THE_DATA.fullmatch(path.name)
        and not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
    )
    if not files:
        raise UserError(f"{folder}: the folder holds no data file. Known endings: {', '.join(FORMATS)}.")
    return files


def _files_of_split(folder: Path, files: list[Path], split: str | None) -> list[Path]:
    """Files named as on the Hub (`train.jsonl`, `test/0.parquet`) are splits, and training must not take them all."""

    def named(name: str) -> list[Path]:
        word = re.compile(rf"(^|[-._ /]){re.escape(name)}[-._ /0-9]", re.IGNORECASE)
        return [path for path in files if word.search(path.relative_to(folder).as_posix())]

    present = [name for name in _SPLITS if named(name)]
    if split is None and ("train" not in present or len(present) == 1):
        return files
    if chosen := named(split or "train"):
        return chosen
    if split == "train" and not present:
        return files
    raise UserError(f"{folder}: no file is named for split = '{split}'. Found: {', '.join(present) or 'no splits'}.")


def content_digest(files: Iterable[Path]) -> list[str]:
    digests = []
    for path in files:
        with _reading(path), path.open("rb") as file:
            digest = hashlib.file_digest(file, xxhash.xxh3_128)
        digests.append(f"{format_of(path)}:{digest.hexdigest()}")
    return digests


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    with _reading(path), ExitStack() as stack:
        file: Any = stack.enter_context(path.open("rb"))
        magic = file.peek(4)[:4]
        if magic.startswith(b"\x1f\x8b"):
            file = io.BufferedReader(stack.enter_context(gzip.open(file)))
        elif magic == b"\x28\xb5\x2f\xfd":
            file = io.BufferedReader(stack.enter_context(zstd.ZstdFile(file, options=_LARGEST_WINDOW)))
        elif magic == b"PK\x03\x04":
            raise UserError(f"{path}: this is a zip archive or a workbook. Unpack it, or save it as CSV.")
        elif file.peek(40).startswith(b"version https://git-lfs"):
            raise UserError(f"{path}: this is a Git LFS pointer, not the data. Fetch it with `git lfs pull`.")
        yield file


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Lines end in `\\n`. Bytes that are not UTF-8 come as surrogates, so that the reader can name their line."""
    with open_bytes(path) as file:
        encoding = detect_encoding(file.peek(SAMPLE_BYTES))
        yield io.TextIOWrapper(file, encoding, errors="surrogateescape" if encoding == "utf-8-sig" else "strict")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile, zstd.ZstdError, UnicodeDecodeError) as error:
        raise UserError(f"{path}: the file is damaged or cut off ({error}).") from error
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror or error}).") from error
