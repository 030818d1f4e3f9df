"""Tokenize once: stores are kept under a key made of all that decides their content."""

import json
import logging
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from lorapipe.core.atomic import atomic_folder
from lorapipe.core.cache_folder import cache_folder
from lorapipe.core.console import console
from lorapipe.core.escaping import printable
from lorapipe.dataloader.readers import Reader
from lorapipe.dataloader.readers.files import content_digest, stamp
from lorapipe.dataloader.readers.listing import Listing
from lorapipe.dataloader.source import Source
from lorapipe.dataloader.tokenizing.build import Advance, build_megatron, build_rows
from lorapipe.dataloader.tokenizing.checksums import is_intact, write_checksums
from lorapipe.dataloader.tokenizing.encoder import RowRules
from lorapipe.dataloader.tokenizing.store import Store
from lorapipe.dataloader.tokenizing.tokenizer import tokenizer_digest
from lorapipe.errors import LorapipeError, UserError

logger = logging.getLogger(__name__)

# Raise it with any change to the stored form, or to the tokens that a row gets.
CACHE_VERSION = 3
_SECONDS_BETWEEN_LINES = 30
_COARSEST_CLOCK_NS = 3 * 10**9


@dataclass(frozen=True)
class CacheEntry:
    folder: Path
    megatron_files: tuple[Path, ...] = ()
    listings: tuple[Listing, ...] = ()

    def open(self) -> Store:
        return Store(self.folder, self.megatron_files, self.listings)


class _SourceChangedError(Exception):
    """A file no longer holds what the key was made from. The argument is its path."""


class Cache:
    def __init__(self, cache_dir: str | None, tokenizer: Any) -> None:
        self._root = cache_folder(cache_dir)
        self._tokenizer, self._tokenizer_digest = tokenizer, tokenizer_digest(tokenizer)

    def fetch(self, name: str, sources: Sequence[Source], rules: RowRules) -> CacheEntry:
        """The entry for these rows, which is built if it is not there."""
        try:
            try:
                return self._fetch(name, sources, rules)
            except _SourceChangedError as changed:
                logger.warning("%s changed while it was tokenized. Starting again.", printable(str(changed)))
                return self._fetch(name, sources, rules)
        except _SourceChangedError as changed:
            message = f"{changed} keeps changing while it is tokenized. Wait until it is written, or use a copy."
            raise UserError(printable(message)) from None
        except MemoryError:
            raise LorapipeError(printable(f"{sources[0].path}: the memory ran out while it was read.")) from None
        except LorapipeError as error:
            # Messages quote paths and data, which may hold escape codes.
            raise type(error)(printable(str(error))) from error

    def _fetch(self, name: str, sources: Sequence[Source], rules: RowRules) -> CacheEntry:
        readers = [Reader(source, rules.max_rows, self._root) for source in sources]
        megatron_files = readers[0].files if readers[0].is_megatron else []
        megatron = tuple(sorted({path.with_suffix(".idx").absolute() for path in megatron_files}))
        watched = [path for reader in readers for path in reader.files]
        watched += [path.with_suffix(ending) for path in megatron for ending in (".idx", ".bin")]
        stamps = {path: stamp(path) for path in watched}
        content = _content(readers, megatron)
        settings = [asdict(replace(source, path="")) for source in sources]
        parts = [CACHE_VERSION, self._tokenizer_digest, content, settings, asdict(rules)]
        key = xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())
        entry = CacheEntry(self._root / key, megatron, tuple(reader.listing for reader in readers))
        if is_intact(entry.folder):
            return entry
        with self._locked(entry.folder):
            if is_intact(entry.folder):
                return entry
            if entry.folder.exists():
                logger.warning("%s: its tokens in the cache are damaged. Tokenizing again.", printable(name))
                shutil.rmtree(entry.folder, ignore_errors=True)
            with atomic_folder(entry.folder) as partial, _progress(name) as advance:
                with _unchanged(stamps, lambda: _content(readers, megatron) == content):
                    if megatron:
                        build_megatron(megatron, rules, self._tokenizer, partial, advance)
                    else:
                        build_rows(readers, rules, self._tokenizer, partial, advance)
                write_checksums(partial)
        return entry

    @contextmanager
    def _locked(self, folder: Path) -> Iterator[None]:
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                yield
        except OSError as error:
            raise UserError(
                f"The data cache in {self._root} cannot be written ({error.strerror or error}). "
                "Set cache_dir to a folder with room."
            ) from error


@contextmanager
def _unchanged(stamps: dict[Path, list[int]], has_same_content: Callable[[], bool]) -> Iterator[None]:
    """Fails if a file was written to. That also explains any fault that was found in it."""
    # Some file systems keep times so coarsely that a write soon after another leaves the same stamp.
    fresh = [path for path, was in stamps.items() if was and abs(time.time_ns() - was[-1]) < _COARSEST_CLOCK_NS]

    def check() -> None:
        changed = [path for path, was in stamps.items() if stamp(path) != was]
        if changed or (fresh and not has_same_content()):
            raise _SourceChangedError((changed or fresh)[0])

    try:
        yield
    except UserError:
        check()
        raise
    check()


def _content(readers: Sequence[Reader], megatron: Sequence[Path]) -> list[Any]:
    return _megatron_content(megatron) if megatron else [reader.content() for reader in readers]


def _megatron_content(indexes: Sequence[Path]) -> list[Any]:
    """A `.bin` may be far too big to hash at each start. Its tokens are read from it, never from the cache."""
    stats = [path.with_suffix(".bin").stat() for path in indexes if path.with_suffix(".bin").is_file()]
    return [content_digest(path for path in indexes if path.is_file()), [(s.st_size, s.st_ctime_ns) for s in stats]]


@contextmanager
def _progress(name: str) -> Iterator[Advance]:
    """A bar on a terminal, and elsewhere a line now and then. No thread draws it, because workers are forked."""
    label = TextColumn("Tokenizing {task.description}: {task.completed:,.0f} rows", markup=False)
    shown = console.is_terminal and logger.isEnabledFor(logging.INFO)
    bar = Progress(
        label, BarColumn(), TimeElapsedColumn(), console=console, auto_refresh=False, transient=True, disable=not shown
    )
    task = bar.add_task(printable(name), total=None)
    spoke_at = time.monotonic()

    def advance(rows: int) -> None:
        nonlocal spoke_at
        if time.monotonic() - spoke_at > (0.1 if shown else _SECONDS_BETWEEN_LINES):
            spoke_at = time.monotonic()
            if shown:
                bar.update(task, completed=rows, refresh=True)
            else:
                logger.info("Tokenizing %s: %s rows so far", name, f"{rows:,}")

    with bar if shown else nullcontext():
        yield advance
