"""Datasets on the Hugging Face Hub: downloaded whole, or streamed when only their first rows are wanted."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from lorapipe.core.atomic import read_json, write_atomically
from lorapipe.dataloader.readers.files import content_digest
from lorapipe.dataloader.readers.record import Record
from lorapipe.dataloader.readers.saved import read_dataset
from lorapipe.dataloader.source import Source
from lorapipe.errors import UserError

logger = logging.getLogger(__name__)

_STREAMED_BATCH_ROWS = 256
_LOOK_UP_SECONDS = 30
_READ_AHEAD_BYTES = 2**19  # The default of 5 MB would be fetched again for each row group.


class HubDataset:
    def __init__(self, source: Source, max_rows: int | None, cache: Path) -> None:
        self._source, self._max_rows, self._cache = source, max_rows, cache
        self._split = source.split or "train"

    def describe(self) -> str:
        source = self._source
        parts = {"subset": source.subset, "split": self._split, "revision": source.revision}
        parts |= {"commit": self._streamed_commit, "files": " ".join(source.hub_files)}
        return ", ".join([f"{source.path} on the Hub", *(f"{key} {value}" for key, value in parts.items() if value)])

    def content(self) -> list[str]:
        if self._streamed_commit:
            return [self._source.path, self._streamed_commit]
        return content_digest(Path(file["filename"]) for file in self._downloaded.cache_files)

    def records(self) -> Iterator[Record]:
        from lorapipe.dataloader.readers.tables import read_arrow_tables  # pyarrow is slow to import.

        name, commit, max_rows = self._source.path, self._streamed_commit, self._max_rows
        with self._asking():
            if commit and max_rows:
                yield from read_arrow_tables(name, self._streamed_tables(commit, min(max_rows, _STREAMED_BATCH_ROWS)))
            else:
                yield from read_dataset(name, self._downloaded)

    @cached_property
    def _downloaded(self) -> Any:
        with self._asking():
            return self._load(self._split, self._source.revision)

    @cached_property
    def _streamed_commit(self) -> str | None:
        """None when the dataset is not streamed. Without the Hub, the last commit seen still finds the cached rows."""
        from huggingface_hub import HfApi
        from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

        source = self._source
        # `datasets` cannot stream a slice, as in `train[:10%]`. `all` does not name the splits to stream.
        if self._max_rows is None or "[" in self._split or self._split == "all":
            return None
        key = xxhash.xxh3_64_hexdigest(json.dumps([source.path, source.revision]).encode())
        last_seen = self._cache / f"hub-{key}.json"
        try:
            commit = HfApi().dataset_info(source.path, revision=source.revision, timeout=_LOOK_UP_SECONDS).sha
        except (RepositoryNotFoundError, RevisionNotFoundError) as error:
            raise self._error(error) from error
        except Exception as error:  # The HTTP library's errors have no base in common with the Hub's.
            if not isinstance(commit := read_json(last_seen).get("commit"), str):
                return None  # `datasets` uses an earlier download if it has one, and else names the fault.
            logger.warning(
                "%s: the Hub gave no answer (%s). Using commit %r.", source.path, type(error).__name__, commit
            )
            return commit
        with suppress(OSError):
            self._cache.mkdir(parents=True, exist_ok=True)
            write_atomically(last_seen, json.dumps({"commit": commit}))
        return commit

    def _streamed_tables(self, commit: str, batch_rows: int) -> Iterator[Any]:
        for split in self._split.split("+"):
            stream = self._load(split.strip(), commit, streaming=True)
            # Left whole, a Parquet file goes on downloading in the background. In shards, a row group is fetched when
            # it is reached. One file is cut at a time, since that fetches its footer.
            for number in range(stream.num_shards):
                yield from stream.shard(stream.num_shards, number).reshard().with_format("arrow").iter(batch_rows)

    def _load(self, split: str, revision: str | None, streaming: bool = False) -> Any:
        import datasets

        source, files = self._source, list(self._source.hub_files) or None
        options = {"streaming": True, "storage_options": {"hf": {"block_size": _READ_AHEAD_BYTES}}} if streaming else {}
        return datasets.load_dataset(
            source.path, source.subset, split=split, revision=revision, data_files=files, **options
        )

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # Whatever the HTTP library, or the parser of the dataset's format, raises.
            raise self._error(error) from error

    def _error(self, error: Exception) -> UserError:
        from huggingface_hub.errors import RevisionNotFoundError

        name = self._source.path
        if isinstance(error, RevisionNotFoundError) or isinstance(error.__cause__, RevisionNotFoundError):
            return UserError(f"{name}: the Hub dataset has no revision '{self._source.revision}'.")
        cause = " ".join(filter(None, str(error).splitlines()[:3])) or type(error).__name__
        if isinstance(error, FileNotFoundError) or "NotFound" in type(error).__name__:
            return UserError(f"{name}: no such file or folder, and as a Hub dataset: {cause}")
        return UserError(f"{name}: it is no local file or folder, and cannot be read from the Hub: {cause}")
