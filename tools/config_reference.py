"""Writes the config reference and the JSON Schema: `python -m tools.config_reference [FOLDER]`."""

import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lorapipe.config.findings import show
from lorapipe.config.key_types import KeyType, config_type, header
from lorapipe.config.schema import Config

_INTRO = Path(__file__).with_name("config_reference_intro.md")
_SAME_KEYS_AS = {
    "eval_datasets.N": "`[[datasets]]`",
    "quantization.hqq.dynamic_config.NAME": "`[quantization.hqq]`, from `nbits` to `quant_scale`",
}


def documents() -> dict[str, str]:
    """Each file's name and text."""
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"} | _for_toml(config_type().schema)
    return {
        "config.md": "\n".join([_INTRO.read_text(encoding="utf-8"), *_sections()]),
        "config.schema.json": json.dumps(schema, indent=2, ensure_ascii=False) + "\n",
    }


def _sections() -> Iterator[str]:
    root = config_type()
    for area in Config.__bases__:
        names = list(area.model_fields)  # type: ignore[attr-defined]
        yield f"## {area.__doc__}\n"
        yield _table("", root, names)
        for name in names:
            for table, key_type in root.keys[name].tables(name):
                yield f"### `{header(table)}`\n"
                same = _SAME_KEYS_AS.get(table)
                yield f"The keys of {same}.\n" if same else _table(table, key_type, key_type.keys)


def _table(table: str, key_type: KeyType, names: Iterable[str]) -> str:
    rows = [("Key", "Value", "Default", "Meaning"), ("---",) * 4]
    for name in names:
        key = key_type.keys[name]
        default = key.schema.get("default")
        shown = "required" if name in key_type.required else "" if default is None or key.keys else f"`{show(default)}`"
        meaning = " ".join(key.schema.get("description", "").split())
        rows.append((f"`{name}`", key.describe(), shown, meaning))
    return "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |\n" for row in rows)


def _for_toml(schema: Any) -> Any:
    """Without null, which TOML lacks, and without the titles that pydantic makes of the names."""
    if isinstance(schema, list):
        return [_for_toml(item) for item in schema if item != {"type": "null"}]
    if not isinstance(schema, dict):
        return schema
    return {
        name: _for_toml(value)
        for name, value in schema.items()
        if value is not None and not (name == "title" and isinstance(value, str))
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "docs")
    for file_name, text in documents().items():
        (folder / file_name).write_text(text, encoding="utf-8")
