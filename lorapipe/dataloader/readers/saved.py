"""Folders that `save_to_disk` wrote. `datasets` is slow to import, so that waits until rows are read."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lorapipe.core.atomic import read_json
from lorapipe.dataloader.readers.listing import Listing
from lorapipe.dataloader.readers.record import Record
from lorapipe.dataloader.source import Source
from lorapipe.errors import UserError, did_you_mean

_BATCH_ROWS = 1024


def saved_folder(source: Source) -> Path | None:
    """The folder of the source's split, when `save_to_disk` wrote it."""
    folder = Path(source.path)
    if (folder / "dataset_dict.json").is_file():
        splits = read_json(folder / "dataset_dict.json").get("splits")
        if not (isinstance(splits, list) and all(isinstance(name, str) for name in splits)):
            raise UserError(f"{folder / 'dataset_dict.json'}: the file is damaged: it does not list the splits.")
        split = source.split or "train"
        if split not in splits:
            raise UserError(
                f"{folder}: no split '{split}'. Set `split` to one of {splits}.{did_you_mean(split, splits)}"
            )
        return folder / split
    if not ((folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()):
        return None
    if source.split not in (None, "train", folder.name):
        raise UserError(f"{folder}: split = '{source.split}', but the folder holds one dataset with no splits.")
    return folder


def list_saved(source: Source, folder: Path) -> Listing:
    """The shards that `state.json` names. Saving again into one folder leaves others behind."""
    try:
        shards = [folder / shard["filename"] for shard in read_json(folder / "state.json")["_data_files"]]
    except (KeyError, TypeError):
        raise UserError(f"{folder}: the saved dataset is damaged: its state.json does not list its files.") from None
    own = {folder, *shards, folder / "state.json", folder / "dataset_info.json", Path(source.path, "dataset_dict.json")}
    others = sorted({*Path(source.path).iterdir(), *folder.iterdir()} - own)
    reasons = {
        path: "another split" if (path / "state.json").is_file() else "no part of the dataset" for path in others
    }
    return Listing(shards, reasons)


def read_saved(folder: Path) -> Iterator[Record]:
    import datasets

    try:
        dataset = datasets.load_from_disk(str(folder))
    except (OSError, ValueError, KeyError, IndexError, TypeError) as error:
        raise UserError(f"{folder}: the saved dataset is damaged or empty ({error}).") from error
    return read_dataset(str(folder), dataset)


def read_dataset(name: str, dataset: Any) -> Iterator[Record]:
    """As Arrow, so that values become what they do in a file, and no picture is decoded."""
    from lorapipe.dataloader.readers.tables import read_arrow_tables

    return read_arrow_tables(name, dataset.with_format("arrow").iter(_BATCH_ROWS))
