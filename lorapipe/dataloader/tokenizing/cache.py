"""Tokenize once: stores are kept under a key made of all that decides their content."""

import json
import logging
import shutil
import time
from collections.abc import Iterator, Sequence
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
from lorapipe.dataloader.examples import printable
from lorapipe.dataloader.readers import Reader
from lorapipe.dataloader.readers.files import content_digest
from lorapipe.dataloader.source import Source
from lorapipe.dataloader.tokenizing.build import Advance, build_megatron, build_rows
from lorapipe.dataloader.tokenizing.encoder import RowRules
from lorapipe.dataloader.tokenizing.store import Store
from lorapipe.dataloader.tokenizing.tokenizer import tokenizer_digest
from lorapipe.errors import UserError

logger = logging.getLogger(__name__)

# Raise it with any change to the stored form, or to the tokens that a row gets.
CACHE_VERSION = 3
_SECONDS_BETWEEN_LINES = 30


@dataclass(frozen=True)
class CacheEntry:
    folder: Path
    megatron_files: tuple[Path, ...] = ()

    def open(self) -> Store:
        return Store(self.folder, self.megatron_files)


class Cache:
    def __init__(self, cache_dir: str | None, tokenizer: Any) -> None:
        self._root = cache_folder(cache_dir)
        self._tokenizer, self._tokenizer_digest = tokenizer, tokenizer_digest(tokenizer)

    def fetch(self, name: str, sources: Sequence[Source], rules: RowRules) -> CacheEntry:
        """The entry for these rows, which is built if it is not there."""
        readers = [Reader(source) for source in sources]
        megatron_files = readers[0].files if readers[0].is_megatron else []
        megatron = tuple(sorted({path.with_suffix(".idx").absolute() for path in megatron_files}))
        content = _megatron_content(megatron) if megatron else [reader.content() for reader in readers]
        settings = [asdict(replace(source, path="")) for source in sources]
        parts = [CACHE_VERSION, self._tokenizer_digest, content, settings, asdict(rules)]
        key = json.dumps(parts, sort_keys=True, default=str)
        entry = CacheEntry(self._root / xxhash.xxh3_128_hexdigest(key.encode()), megatron)
        if _is_whole(entry.folder):
            return entry
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            with FileLock(entry.folder.with_suffix(".lock")):
                if not _is_whole(entry.folder):
                    shutil.rmtree(entry.folder, ignore_errors=True)
                    with atomic_folder(entry.folder) as partial, _progress(name) as advance:
                        if megatron:
                            build_megatron(megatron, rules, self._tokenizer, partial, advance)
                        else:
                            build_rows(readers, rules, self._tokenizer, partial, advance)
                        (partial / "sizes.json").write_text(json.dumps(_sizes(partial)))
        except OSError as error:
            raise UserError(
                f"The data cache in {self._root} cannot be written ({error.strerror or error}). "
                "Set cache_dir to a folder with room."
            ) from error
        return entry


def _megatron_content(indexes: Sequence[Path]) -> list[Any]:
    """A `.bin` may be far too big to hash at each start. Its tokens are read from it, never from the cache."""
    stats = [path.with_suffix(".bin").stat() for path in indexes if path.with_suffix(".bin").is_file()]
    return [content_digest(path for path in indexes if path.is_file()), [(s.st_size, s.st_ctime_ns) for s in stats]]


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.iterdir() if path.name != "sizes.json"}


def _is_whole(folder: Path) -> bool:
    try:
        return json.loads((folder / "sizes.json").read_text()).items() <= _sizes(folder).items()
    except (OSError, ValueError):
        return False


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
