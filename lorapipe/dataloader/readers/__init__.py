"""Rows from files, folders and the Hub, each with the place where it stands."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from lorapipe.core.hub_ids import is_hub_id
from lorapipe.dataloader.readers.delimited import read_delimited
from lorapipe.dataloader.readers.files import (
    FORMATS,
    check_ahead,
    content_digest,
    format_by_content,
    format_of,
    open_text,
)
from lorapipe.dataloader.readers.hub import HubDataset
from lorapipe.dataloader.readers.json_files import read_json
from lorapipe.dataloader.readers.listing import Listing, list_files
from lorapipe.dataloader.readers.record import IsHeader, Record, Unread, is_unicode
from lorapipe.dataloader.readers.saved import list_saved, read_saved, saved_folder
from lorapipe.dataloader.readers.spreadsheets import data_rows
from lorapipe.dataloader.readers.text import read_lines, read_text
from lorapipe.dataloader.source import Source
from lorapipe.errors import UserError, did_you_mean
from lorapipe.objectives import RowKind


class Reader:
    """The files or the Hub dataset that a source names."""

    def __init__(self, source: Source, max_rows: int | None, cache: Path) -> None:
        self.source = source
        self.unread = Unread()
        """Filled as the records are read."""
        if "://" in source.path:
            raise UserError(f"{source.path}: links are not fetched. Download the file, or give a Hub id: owner/name.")
        self._saved = saved_folder(source)
        self.listing = list_saved(source, self._saved) if self._saved else list_files(source.path, source.split)
        self.files = self.listing.read
        self._hub = None
        if self.files or self._saved:
            if source.subset:
                raise UserError(
                    f"{source.path}: `subset` is for Hub datasets. Point dataset_path at the subset's files."
                )
            if source.revision:
                raise UserError(f"{source.path}: `revision` is for Hub datasets, and these are local files. Remove it.")
        elif format_of(Path(source.path)) or "/" not in source.path or not is_hub_id(source.path):
            path = Path(source.path)
            neighbours = [file.name for file in path.parent.iterdir()] if path.parent.is_dir() else []
            raise UserError(f"{source.path}: no such file or folder.{did_you_mean(path.name, neighbours)}")
        else:
            self._hub = HubDataset(source, max_rows, cache)
            self.listing = Listing(remote=self._hub.describe())

    @property
    def is_megatron(self) -> bool:
        formats = {format_of(path) for path in self.files}
        if self.source.dataset_type == "megatron" and formats != {"megatron"}:
            raise UserError(f"{self.source.path}: dataset_type = 'megatron' needs pairs of .bin and .idx files.")
        return formats == {"megatron"} and self.source.dataset_type in (None, "megatron")

    @property
    def is_running_text(self) -> bool:
        if self.source.rows == RowKind.PROMPTS:
            return False
        return bool(self.files) and all(self._format(path) == "text" for path in self.files)

    def content(self) -> list[str]:
        """Changes when the rows do, and not when their files move."""
        return self._hub.content() if self._hub else content_digest(self.files)

    def records(self, is_header: IsHeader) -> Iterator[Record]:
        if self._hub:
            yield from self._hub.records()
        elif self._saved:
            yield from read_saved(self._saved)
        else:
            for path in self.files:
                check_ahead(path)
                yield from self._read_file(path, is_header)

    def _read_file(self, path: Path, is_header: IsHeader) -> Iterator[Record]:
        match kind := self._format(path):
            case "json":
                return read_json(path, is_header, self.source.ignore_columns, self.unread)
            case "csv":
                records = read_delimited(path, partial(self._is_legible_header, is_header))
                return data_rows(records, is_header, self.unread)
            case "parquet" | "arrow":
                from lorapipe.dataloader.readers.tables import read_table  # pyarrow is slow to import.

                return data_rows(read_table(path, kind), is_header, self.unread)
            case "text":
                return read_lines(path) if self.source.rows == RowKind.PROMPTS else read_text(path)
        endings = ", ".join(ending for ending, name in FORMATS.items() if name != "megatron")
        raise UserError(
            f"{path}: rows cannot be read from this kind of file. Known endings: {endings}. "
            "For running text, set dataset_type = 'textfile'; give Megatron files an entry of their own."
        )

    def _is_legible_header(self, is_header: IsHeader, names: Sequence[str]) -> bool:
        """A name that did not decode does no harm, unless it may be one that `columns` asks for."""
        return is_header(names) and (all(map(is_unicode, names)) or "".join(self.source.columns.values()).isascii())

    def _format(self, path: Path) -> str | None:
        """By the ending. Spreadsheets save TSV as `.txt`, so there the config, or else the first row, decides."""
        named = format_by_content(path) or format_of(path)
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
