"""Telling from their names which of a folder's files are for training, and which are held out."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from lorapipe.dataloader.readers.files import format_of, without_compression
from lorapipe.errors import UserError

Splits = dict[Path, str | None]
"""Each file, and the split that it is named for."""

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("eval", "evaluation"), "eval"),
    **dict.fromkeys(("holdout", "heldout"), "holdout"),
    **{word: word for word in ("validation", "valid", "val", "dev")},
}
_FILLERS = ("set", "data", "dataset", "split", "part", "shard", "of")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")
_JOINED = re.compile(rf"({'|'.join(_SPLIT_WORDS)})(set|data|dataset)")
_METADATA = re.compile(r"(.*[-_.])?(meta(data)?|config|stat(istic)?s|manifest|info|schema|state|summary)\.json")


class _Name(NamedTuple):
    """A file's name, or that of a folder above it."""

    splits: frozenset[str]
    other_words: tuple[str, ...]


def splits_of(folder: Path, files: list[Path]) -> Splits:
    """`train.jsonl`, `test/0.parquet` and `math_dev.csv` name splits, as on the Hub. `Last Train.txt` is a title."""
    names = {path: _names(path.relative_to(folder)) for path in files}
    words = [_all_splits(parts) for parts in names.values()]
    # A word that every file has beside another, as in `eval_train` and `eval_test`, does not tell them apart.
    common = frozenset.intersection(*words) if words and min(map(len, words)) > 1 else frozenset()
    common = common if all(each - common for each in words) else frozenset()
    siblings: dict[tuple[str, ...], set[frozenset[str]]] = defaultdict(set)
    for name in {name for parts in names.values() for name in parts}:
        siblings[name.other_words].add(name.splits)
    are_titles = not all(words) or any(" " in str(path.relative_to(folder)) for path in files)

    def split_of(path: Path) -> str | None:
        marked = [name for name in names[path] if name.splits - common]
        if are_titles and format_of(path) == "text":
            marked = [name for name in marked if not name.other_words or len(siblings[name.other_words]) > 1]
        bare = [name for name in marked if not name.other_words]
        return "+".join(sorted(_all_splits(bare or marked) - common)) or None

    return {path: split_of(path) for path in files}


def choose_split(folder: Path, splits: Splits, split: str | None) -> list[Path]:
    """The files to read. Without `split`, a folder is refused if held-out rows might be trained, or others dropped."""
    present = sorted(set(filter(None, splits.values())), key=lambda name: (name != "train", name))
    if split is not None:
        if split == "train" and not present:
            return list(splits)
        if chosen := _named_for(folder, splits, split):
            return chosen
        raise UserError(
            f"{folder}: no file is named for split = '{split}'. Found: {', '.join(present) or 'no splits'}."
        )
    if present in ([], ["train"]) or len(set(splits.values())) == 1:
        return list(splits)

    train = [path for path, name in splits.items() if name == "train"]
    held_out = [path for path, name in splits.items() if name and "train" not in name.split("+")]
    placed = {*train, *held_out}
    holds_rows = any(format_of(path) != "text" for path in train)
    unclear = [path for path in splits if path not in placed and not (holds_rows and _is_note(path))]
    if train and not unclear:
        return train
    example = next(path for path, name in splits.items() if name not in (None, "train"))
    doubt = f"whether to train on {unclear[0].relative_to(folder)}" if unclear else "which files to read"
    raise UserError(
        f"{folder}: {example.relative_to(folder)} is named for the {splits[example]} split, and it is "
        f"unclear {doubt}. Point dataset_path at the file that you mean, or at a pattern such as "
        f"'{folder / '**' / ('*' + example.suffix)}' to read them all; or set `split` to one of: {', '.join(present)}."
    )


def _named_for(folder: Path, splits: Splits, split: str) -> list[Path]:
    if known := _SPLIT_WORDS.get(split.lower()):
        return [path for path, name in splits.items() if name and known in name.split("+")]
    word = re.compile(rf"(^|[-._ /]){re.escape(split)}[-._ /0-9]", re.IGNORECASE)
    return [path for path in splits if word.search(path.relative_to(folder).as_posix())]


def _is_note(path: Path) -> bool:
    return format_of(path) == "text" or bool(_METADATA.fullmatch(path.name.lower()))


def _names(path: Path) -> list[_Name]:
    names = []
    for part in (*path.parent.parts, without_compression(path).stem):
        words = [word.lower() for word in _WORD.findall(re.sub(r"(?i)(hold|held)[-_ ]?out", "holdout", part))]
        words = [joined[1] if (joined := _JOINED.fullmatch(word)) else word for word in words]
        splits = frozenset(_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS)
        names.append(_Name(splits, tuple(word for word in words if word not in _SPLIT_WORDS and word not in _FILLERS)))
    return names


def _all_splits(names: list[_Name]) -> frozenset[str]:
    return frozenset().union(*(name.splits for name in names))
