"""Rows from files, folders and the Hub, each with the place where it stands."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from lorapipe.core.hub_ids import is_hub_id
from lorapipe.dataloader.readers import tables
from lorapipe.dataloader.readers.delimited import read_delimited
from lorapipe.dataloader.readers.files import FORMATS, content_digest, find_files, format_of, open_text
from lorapipe.dataloader.readers.json_rows import read_json
from lorapipe.dataloader.readers.record import IsHeader, Record
from lorapipe.dataloader.readers.text import read_text
from lorapipe.dataloader.source import Source
from lorapipe.errors import UserError, did_you_mean


class Reader:
    """The files or the Hub dataset that a source names."""

    def __init__(self, source: Source) -> None:
        self.source = source
        if "://" in source.path:
            raise UserError(f"{source.path}: links are not fetched. Download the file, or give a Hub id: owner/name.")
        self._saved = tables.saved_folder(source)
        if self._saved:
            self.files = sorted(path for path in self._saved.glob("*.arrow") if not path.name.startswith("cache-"))
        else:
            self.files = find_files(source.path, source.split)
        self._is_on_hub = not (self.files or self._saved)
        if self._is_on_hub and (format_of(Path(source.path)) or "/" not in source.path or not is_hub_id(source.path)):
            path = Path(source.path)
            neighbours = [file.name for file in path.parent.iterdir()] if path.parent.is_dir() else []
            raise UserError(f"{source.path}: no such file or folder.{did_you_mean(path.name, neighbours)}")
        if source.subset and not self._is_on_hub:
            raise UserError(f"{source.path}: `subset` is for Hub datasets. Point dataset_path at the subset's files.")

    @property
    def is_megatron(self) -> bool:
        formats = {format_of(path) for path in self.files}
        if self.source.dataset_type == "megatron" and formats != {"megatron"}:
            raise UserError(f"{self.source.path}: dataset_type = 'megatron' needs pairs of .bin and .idx files.")
        return formats == {"megatron"} and self.source.dataset_type in (None, "megatron")

    @property
    def is_running_text(self) -> bool:
        return bool(self.files) and all(self._format(path) == "text" for path in self.files)

    def content(self) -> list[str]:
        """Changes when the rows do, and not when their files move."""
        if self._is_on_hub:
            return content_digest(Path(file["filename"]) for file in self._hub_dataset.cache_files)
        return content_digest(self.files)

    def records(self, is_header: IsHeader) -> Iterator[Record]:
        if self._is_on_hub:
            yield from tables.read_dataset(self.source.path, self._hub_dataset)
        elif self._saved:
            yield from tables.read_saved(self._saved)
        else:
            for path in self.files:
                yield from self._read_file(path, is_header)

    @cached_property
    def _hub_dataset(self) -> Any:
        return tables.load_hub_dataset(self.source)

    def _read_file(self, path: Path, is_header: IsHeader) -> Iterator[Record]:
        match self._format(path):
            case "json":
                return read_json(path, is_header)
            case "csv":
                return read_delimited(path, is_header)
            case "parquet" | "arrow":
                return tables.read_table(path)
            case "text":
                return read_text(path)
        endings = ", ".join(ending for ending, name in FORMATS.items() if name != "megatron")
        raise UserError(
            f"{path}: rows cannot be read from this kind of file. Known endings: {endings}. "
            "For running text, set dataset_type = 'textfile'; give Megatron files an entry of their own."
        )

    def _format(self, path: Path) -> str | None:
        """By the ending. Spreadsheets save TSV as `.txt`, so there the config, or else the first row, decides."""
        named = format_of(path)
        if named not in (None, "text"):
            return named
        if self.source.dataset_type == "textfile":
            return "text"
        if named and self.source.dataset_type in (None, "doclist", "completion") and not self.source.columns:
            return named
        with open_text(path) as file:
            if file.read(4096).lstrip().startswith(("{", "[")):
                return "json"
        return named and "csv"
