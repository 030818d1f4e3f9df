"""The dataset part of an Axolotl YAML file."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import Field, TypeAdapter, ValidationError

from lorapipe.config.schema.data import DatasetEntry
from lorapipe.dataloader.chat.named import NAMES, template_text
from lorapipe.dataloader.readers.files import find_files, open_text
from lorapipe.dataloader.source import Source
from lorapipe.errors import UserError, did_you_mean

_TYPES = {
    "alpaca": "alpaca",
    "completion": "completion",
    "chat_template": "chat",
    "orpo.chat_template": "preference",
    "chat_template.default": "preference",
    None: "pretokenized",
}
_COLUMNS = {
    "field": "text",
    "field_messages": "messages",
    "field_system": "system",
    "field_tools": "tools",
    "field_chosen": "chosen",
    "field_rejected": "rejected",
    "message_field_role": "role",
    "message_field_content": "content",
}
# Keys that are accepted only with the value that we always follow.
_FIXED = {
    "roles_to_train": (["assistant"], ["gpt"], ["gpt", "assistant"], ["assistant", "gpt"]),
    "train_on_eos": ("turn",),
}
_KEYS = (
    *("path", "type", "data_files", "ds_type", "split", "train_on_split", "name", "revision"),
    *("chat_template", "chat_template_jinja", "message_property_mappings", "roles", *_COLUMNS, *_FIXED),
)
_FILE_LOADERS = ("json", "csv", "parquet", "arrow", "text")
_SIZE: TypeAdapter[float] = TypeAdapter(Annotated[float, Field(ge=0, allow_inf_nan=False)])
_USED = ("datasets", "val_set_size", "train_on_inputs", "chat_template", "chat_template_jinja")


@dataclass(frozen=True)
class AxolotlFile:
    sources: tuple[Source, ...]
    val_set_size: float | None
    unused_keys: tuple[str, ...]


def read_axolotl(entry: DatasetEntry, keep_templates: bool = True) -> AxolotlFile:
    """`keep_templates` is false when the run's own `chat_template` overrides the file's."""
    path = Path(entry.dataset_path)
    with open_text(path) as file:
        try:
            top = yaml.safe_load(file.read())
        except (yaml.YAMLError, RecursionError) as error:
            raise UserError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from None
    listed = top.get("datasets") if isinstance(top, dict) else None
    if not (isinstance(listed, list) and listed and all(isinstance(item, dict) for item in listed)):
        raise UserError(f"{path}: an Axolotl file needs a `datasets` list, each with a `path` and a `type`.")
    size = top.get("val_set_size")
    try:
        size = None if size is None else _SIZE.validate_python(size)  # To YAML, 1e-2 is a string.
    except ValidationError:
        raise UserError(f"{path}: val_set_size must be a share or a number of rows, and is {size!r}.") from None

    sources = []
    for number, item in enumerate(listed, start=1):
        item = {key: value for key, value in item.items() if value is not None}
        try:
            source = _source(item, entry, path.parent)
            if keep_templates and source.dataset_type in ("chat", "preference"):
                names_its_own = "chat_template" in item or "chat_template_jinja" in item
                source = replace(source, chat_template=_template(item if names_its_own else top, path.parent))
            if top.get("train_on_inputs") and "train_on" not in entry.model_fields_set:
                source = replace(source, train_on="all")
            sources += _with_files(source, item, path.parent)
        except UserError as error:
            raise UserError(f"{path}, dataset {number}: {error}") from None
    return AxolotlFile(tuple(sources), size, tuple(str(key) for key in top if key not in _USED))


def _source(item: dict[str, Any], entry: DatasetEntry, folder: Path) -> Source:
    kind = item.get("type")
    if isinstance(kind, dict | list) or kind not in _TYPES:
        raise UserError(
            f"type {kind!r} is not supported. Use {', '.join(filter(None, _TYPES))}; or point dataset_path at the "
            "data itself, whose format is detected, and map other columns with `columns`."
        )
    for key, value in item.items():
        if key not in _KEYS:
            raise UserError(f"the key {key!r} is not supported.{did_you_mean(str(key), _KEYS)}")
        if key in _FIXED and value not in _FIXED[key]:
            raise UserError(f"{key}: {value!r} is not supported. Set `train_on` in the config instead.")
    if not isinstance(item.get("path"), str):
        raise UserError("it needs a `path`.")
    mappings, roles = item.get("message_property_mappings", {}), item.get("roles", {})
    if not (isinstance(mappings, dict) and mappings.keys() <= {"role", "content"}):
        raise UserError("message_property_mappings may map `role` and `content`.")
    if not (isinstance(roles, dict) and roles.keys() <= {"system", "user", "assistant", "tool"}):
        raise UserError("`roles` may list other names for system, user, assistant and tool.")
    columns = {**{ours: item[theirs] for theirs, ours in _COLUMNS.items() if theirs in item}, **mappings}
    return Source(
        _resolve(item["path"], folder),
        _TYPES[kind],
        columns={**{key: str(name) for key, name in columns.items()}, **entry.columns},
        roles={str(name).casefold(): role for role, names in roles.items() for name in _as_list(names)},
        split=entry.split or item.get("split") or item.get("train_on_split"),
        subset=entry.subset or item.get("name"),
        revision=item.get("revision"),
        train_on=entry.train_on,
    )


def _with_files(source: Source, item: dict[str, Any], folder: Path) -> list[Source]:
    files = item.get("data_files")
    if isinstance(files, dict):
        files = files.get(source.split or "train")
    if not files:
        return [source]
    names = [str(name) for name in _as_list(files)]
    if Path(source.path).is_dir():
        folder = Path(source.path)
    elif item["path"] not in _FILE_LOADERS and not Path(source.path).exists():
        return [replace(source, hub_files=tuple(names))]
    return [replace(source, path=_resolve(name, folder), split=None) for name in names]


def _template(keys: dict[str, Any], folder: Path) -> str | None:
    name = str(keys.get("chat_template") or "jinja")
    if name == "jinja" and (text := keys.get("chat_template_jinja")):
        return template_text(text if "{" in text else _resolve(text, folder))
    if name == "jinja" or name.startswith("tokenizer_default"):
        return None
    if name not in NAMES:
        raise UserError(
            f"chat_template '{name}' is not built in. Use {', '.join(NAMES)}, or tokenizer_default for the model's own."
        )
    return template_text(name)


def _resolve(path: str, folder: Path) -> str:
    """Against the working directory, then the YAML file's folder. What neither has may be a Hub id."""
    candidates = (Path(path).expanduser(), folder / path)
    return next((str(place) for place in candidates if place.exists() or find_files(str(place))), path)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
