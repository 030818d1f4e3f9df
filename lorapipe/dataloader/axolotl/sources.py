"""From an Axolotl file's datasets to the sources that are read."""

from dataclasses import dataclass, replace
from pathlib import Path

from lorapipe.config.schema.data import DatasetEntry
from lorapipe.config.sources.paths import find_local_data
from lorapipe.core.escaping import printable
from lorapipe.dataloader.axolotl.keys import ELSEWHERE, Dataset, TopLevel
from lorapipe.dataloader.axolotl.yaml_file import read_yaml
from lorapipe.dataloader.chat.named import FAMILIES, NAMES, template_text
from lorapipe.dataloader.examples import excerpt
from lorapipe.dataloader.source import Source
from lorapipe.errors import UserError, did_you_mean

_FILE_LOADERS = ("json", "csv", "parquet", "arrow", "text")
_OWN = "tokenizer_default"
_FALLBACK = f"{_OWN}_fallback_"


@dataclass(frozen=True)
class AxolotlFile:
    sources: tuple[Source, ...]
    val_set_size: float | None
    unused_keys: tuple[str, ...]
    families: tuple[str, ...] = ()
    """The names of templates for which the model's own is to stand in."""
    fallback: str | None = None
    """The template to use if the model has none."""
    wants_own_template: bool = False


def read_axolotl(entry: DatasetEntry, keep_templates: bool = True) -> AxolotlFile:
    """`keep_templates` is false when the run's own `chat_template` overrides the file's."""
    path = Path(entry.dataset_path)
    top = _read_top_level(path)
    sources, names = [], []
    for number, given in enumerate(top.datasets, start=1):
        try:
            item = Dataset.read(given)
            source = _source(item, top, entry, path.parent)
            if keep_templates and source.dataset_type in ("chat", "preference"):
                keys = item if item.chat_template or item.chat_template_jinja else top
                source = replace(source, chat_template=_template(keys, path.parent))
                names.append(keys.chat_template or "")
            sources += _with_files(source, item, path.parent)
        except UserError as error:
            raise UserError(f"{path}, dataset {number}: {error}") from None
    unused = sorted(top.model_extra or (), key=lambda key: key not in ELSEWHERE)
    return AxolotlFile(
        tuple(sources),
        top.val_set_size,
        tuple(f"{key} (use {ELSEWHERE[key]})" if key in ELSEWHERE else printable(key) for key in unused),
        families=tuple(name for name in names if name in FAMILIES),
        fallback=next((name.removeprefix(_FALLBACK) for name in names if name.startswith(_FALLBACK)), None),
        wants_own_template=any(name in FAMILIES or name.startswith(_OWN) for name in names),
    )


def _read_top_level(path: Path) -> TopLevel:
    given = read_yaml(path, TopLevel.model_fields)
    if not isinstance(given, dict):
        raise UserError(f"{path}: an Axolotl file needs a `datasets` list, each with a `path` and a `type`.")
    try:
        top = TopLevel.read(given)
        top.refuse_slips()
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return top


def _source(item: Dataset, top: TopLevel, entry: DatasetEntry, folder: Path) -> Source:
    dataset_type = item.dataset_type
    item.refuse_unknown_keys()
    roles = {name.casefold(): str(role) for role, names in item.roles.items() for name in names}
    trained = top.roles_to_train if item.roles_to_train is None else item.roles_to_train
    if trained is not None and not top.train_on_inputs:
        named = {({"gpt": "assistant"} | roles).get(name.casefold(), name.casefold()) for name in trained}
        if named != {"assistant"}:
            raise UserError(
                f"roles_to_train: {excerpt(trained)} is not supported, only the assistant. Remove the key, and "
                "set train_on = 'last' or 'all' in [[datasets]], or mark replies with `train: false`."
            )
    return Source(
        _resolve(item.path, folder),
        dataset_type,
        columns={**item.columns, **entry.columns},
        ignore_columns=entry.ignore_columns,
        roles=roles,
        split=entry.split or item.split or item.train_on_split,
        subset=entry.subset or item.name,
        revision=entry.revision or item.revision,
        train_on="all" if top.train_on_inputs and "train_on" not in entry.model_fields_set else entry.train_on,
    )


def _with_files(source: Source, item: Dataset, folder: Path) -> list[Source]:
    files, split = item.data_files, source.split or "train"
    name, bracket, rows = split.partition("[")
    if isinstance(files, dict):
        if name not in files:
            raise UserError(f"data_files has no split {excerpt(name)}, only {excerpt(list(files))}.")
        # Files that are given as a list make up the split `train`.
        files, source = files[name], replace(source, split=source.split and f"train{bracket}{rows}")
    is_local = item.path in _FILE_LOADERS or Path(source.path).exists()
    if is_local and bracket:
        raise UserError(
            f"split: {excerpt(split)} takes a slice, which works only for a Hub dataset. "
            "Remove it, and set max_rows or subsample in [[datasets]]."
        )
    if is_local and item.revision == source.revision:  # Axolotl passes over it for files.
        source = replace(source, revision=None)
    if not files:
        sources = [source]
    elif is_local:
        folder = Path(source.path) if Path(source.path).is_dir() else folder
        sources = [replace(source, path=_resolve(file, folder), split=None) for file in files]
    else:
        return [replace(source, hub_files=tuple(files))]
    # Under any other type, the content of a `.txt` file decides how it is read.
    is_running_text = source.dataset_type == "completion" and not source.columns
    if is_running_text and item.ds_type not in (None, "text") and any(each.path.endswith(".txt") for each in sources):
        raise UserError(f"ds_type is {excerpt(item.ds_type)}, but a .txt file is read as running text. Rename it.")
    return sources


def _template(keys: Dataset | TopLevel, folder: Path) -> str | None:
    """The template's text, or None for the tokenizer's."""
    name, text = keys.chat_template, keys.chat_template_jinja
    if name in (None, "", "jinja") and text:
        return template_text(text if "{" in text else _resolve(text, folder))
    if name == "jinja":
        raise UserError("chat_template: jinja needs chat_template_jinja, with the template's text or file.")
    if not name or name == _OWN or name.removeprefix(_FALLBACK) in FAMILIES:
        return None
    if name.removeprefix(_FALLBACK) not in NAMES:
        raise UserError(
            f"chat_template {excerpt(name)} is unknown.{did_you_mean(name, (*NAMES, *FAMILIES, _OWN))} "
            f"Use {', '.join(NAMES)}, or {_OWN} for the model's own."
        )
    return None if name.startswith(_FALLBACK) else template_text(name)


def _resolve(path: str, folder: Path) -> str:
    """Against the working directory, then the YAML file's folder. What neither has may be a Hub id."""
    try:
        return find_local_data(path, [Path.cwd(), folder])
    except UserError as error:
        if path.isascii():  # It may be on the Hub. If not, the reader says so.
            return path
        raise UserError(f"{excerpt(path, 200)}: {error}") from None
