"""Finding data files, and opening them whatever their compression and encoding."""

import glob
import gzip
import hashlib
import io
import re
import stat
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import xxhash

from lorapipe.core.text import SAMPLE_BYTES, detect_encoding
from lorapipe.dataloader.readers.limits import CHECKED_AHEAD, check_expansion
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
_DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, zstd.ZstdError)
# By a file's first bytes.
_NOT_DATA = {
    rb"PK\x03\x04": "a zip archive or a workbook. Unpack it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "an old Excel or Word file. Save it as CSV or as text",
    rb"%PDF-\d": "a PDF. Save its text in a .txt file",
    rb"BZh\d1AY&SY|\xfd7zXZ\0|7z\xbc\xaf|\x04\x22\x4d\x18": "packed with bzip2, xz, 7-Zip or LZ4. Unpack it",
    rb"\x1f\x8b|\x28\xb5\x2f\xfd": "compressed twice. Unpack it once",
    rb"(?s).{257}ustar(\0|  \0)": "a tar archive. Unpack it",
    rb"FEA1\0": "Feather in its old version 1. Save it again as Feather or Parquet",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Fetch it with `git lfs pull`",
}


def without_compression(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path


def format_of(path: Path) -> str | None:
    return FORMATS.get(without_compression(path).suffix.lower())


def format_by_content(path: Path) -> str | None:
    """Parquet and Arrow are known by their first bytes, whatever the file is called."""
    with open_bytes(path) as file:
        start = file.peek(8)
    if start.startswith(b"PAR1\x15"):
        return "parquet"
    return "arrow" if start.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")) else None


def find_files(pattern: str) -> list[Path]:
    """What a path, a Megatron prefix or a glob names, in a fixed order. A name that exists is never a glob."""
    path = Path(pattern)
    if path.exists():
        return [path]
    if Path(f"{pattern}.idx").is_file():
        return [Path(f"{pattern}.idx")]
    folder = nearest_folder(path)
    matches = glob.glob(str(path.relative_to(folder)), root_dir=folder, recursive=True)  # noqa: PTH207
    return sorted({folder / match for match in matches})


def nearest_folder(path: Path) -> Path:
    return next((parent for parent in path.parents if parent.is_dir()), Path())


def content_digest(files: Iterable[Path]) -> list[str]:
    digests = []
    for path in files:
        with _open_stored(path) as file:
            digest = hashlib.file_digest(file, xxhash.xxh3_128)
        digests.append(f"{format_of(path)}:{digest.hexdigest()}")
    return digests


def stamp(path: Path) -> list[int]:
    """Changes with every write to the file, even one that keeps its size and restores its date."""
    with suppress(OSError):
        status = path.stat()
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return []


def check_ahead(path: Path) -> None:
    """Refuse a compressed file that expands too far. Damage is left to its reader, which may stop before it."""
    with _open_stored(path) as file, suppress(*_DAMAGE):
        if unpacked := _unpack(path, file):
            with unpacked:
                while file.tell() <= CHECKED_AHEAD and unpacked.read(2**20):
                    pass


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """The file is seekable unless it is compressed."""
    with _open_stored(path) as file, ExitStack() as stack:
        if unpacked := _unpack(path, file):
            file = stack.enter_context(io.BufferedReader(unpacked))
        for start, what in _NOT_DATA.items():
            if re.match(start, file.peek(SAMPLE_BYTES)):
                raise UserError(f"{path}: this is {what}.")
        yield file


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Lines end in `\\n`. Bytes that are not UTF-8 come as surrogates, so that the reader can name their line."""
    with open_bytes(path) as file:
        encoding = detect_encoding(file.peek(SAMPLE_BYTES))
        yield io.TextIOWrapper(file, encoding, errors="surrogateescape" if encoding == "utf-8-sig" else "strict")


@contextmanager
def _open_stored(path: Path) -> Iterator[io.BufferedReader]:
    try:
        # Opening a pipe waits for a writer, and data is read twice: for the cache's key, and for its rows.
        if not stat.S_ISREG(path.stat().st_mode):
            raise UserError(f"{path}: this is a pipe, a device or a folder, not a file. Save the data to a file first.")
        with path.open("rb") as file:
            yield file
    except (*_DAMAGE, UnicodeDecodeError) as error:
        raise UserError(f"{path}: the file is damaged or cut off ({error}).") from error
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror or error}).") from error


def _unpack(path: Path, file: io.BufferedReader) -> "_Unpacked | None":
    if file.peek(4).startswith(b"\x1f\x8b"):
        return _Unpacked(path, file, gzip.open(file))
    if file.peek(4).startswith(b"\x28\xb5\x2f\xfd"):
        return _Unpacked(path, file, zstd.ZstdFile(file, options=_LARGEST_WINDOW))
    return None


class _Unpacked(io.RawIOBase):
    """Holds a compressed file to the limit on expansion while it is read."""

    def __init__(self, path: Path, stored: IO[bytes], expanded: io.BufferedIOBase) -> None:
        self._path, self._stored, self._expanded = path, stored, expanded

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._expanded.readinto(buffer)
        check_expansion(self._path, self._stored.tell(), self._expanded.tell())
        return count

    def close(self) -> None:
        self._expanded.close()
        super().close()
