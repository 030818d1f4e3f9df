"""The README.md of an export."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from lorapipe.config import Config
from lorapipe.config.schema.model import ContextKeys
from lorapipe.config.schema.saving import SavingKeys
from lorapipe.core.atomic import read_json, to_json
from lorapipe.core.batch import Position
from lorapipe.core.escaping import one_line
from lorapipe.core.model_files import CONFIG
from lorapipe.saver.run_folder import library_versions

TRAIN_METRICS = ("loss", "lr", "epoch", "total_tokens")

# The card may be published, and these can hold an account's name or a token in a command's arguments.
PRIVATE_KEYS = {*SavingKeys.model_fields, "wandb", "cache_dir"}

CONTEXT_NOTE = """
It was trained with other position or window settings than the base model has. `config.json` here holds them, and PEFT
does not read that file: load the base model with it as `config=`, as above, or use `lorapipe merge`.
"""

_PLAIN_WORDS = re.compile(r"[^\W_]+(([-_/]|,? |\.(?=\d))[^\W_]+)*")


@dataclass(frozen=True)
class ModelCard:
    header: dict[str, Any]
    title: str
    """Plain text. The summary and the sections are Markdown."""
    summary: str
    sections: str
    has_added_tokens: bool = False

    def write(self, folder: Path) -> None:
        """Into a folder that has its configs, which decide how it is loaded."""
        title = self.title if _PLAIN_WORDS.fullmatch(self.title) else code_span(self.title)
        opening = f"---\n{yaml.safe_dump(self.header)}---\n\n# {title}\n\n{self.summary}\n\n"
        text = f"{opening}```python\n{self._snippet(folder)}```\n{self.sections}"
        (folder / "README.md").write_text(text, encoding="utf-8")

    def _snippet(self, folder: Path) -> str:
        adapter = read_json(folder / "adapter_config.json")
        classes = [(adapter.get("auto_mapping") or {}).get("base_model_class")]
        classes += read_json(folder / CONFIG).get("architectures") or []
        is_multimodal = any(name in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values() for name in classes)
        loader = "AutoModelForImageTextToText" if is_multimodal else "AutoModelForCausalLM"
        imports = [loader, "AutoTokenizer"]
        if not adapter:
            lines = [f"model = {loader}.from_pretrained(folder)"]
        else:
            # AutoPeftModelForCausalLM would ignore config.json, and load a multimodal base's text model alone.
            arguments = ["adapter.base_model_name_or_path", "revision=adapter.revision"]
            if (folder / CONFIG).is_file():
                imports.insert(0, "AutoConfig")
                arguments.append("config=AutoConfig.from_pretrained(folder)")
                arguments += ["ignore_mismatched_sizes=True"] * self.has_added_tokens
            lines = [
                "adapter = PeftConfig.from_pretrained(folder)",
                f"base = {loader}.from_pretrained(",
                *(f"    {argument}," for argument in arguments),
                ")",
                "model = PeftModel.from_pretrained(base, folder)",
            ]
        opening = ["from peft import PeftConfig, PeftModel"] if adapter else []
        opening += [f"from transformers import {', '.join(imports)}", "", 'folder = "path/to/this/folder"']
        return "\n".join([*opening, *lines, "tokenizer = AutoTokenizer.from_pretrained(folder)", ""])


def model_card(config: Config, position: Position, metrics: dict[str, float], *, is_adapter: bool) -> ModelCard:
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["lorapipe", "lora"] if is_adapter else ["lorapipe"],
    }
    base = config.model
    if Path(base).exists():
        base = Path(base).resolve().name
    elif not config.from_scratch:
        # The Hub refuses a card whose base model is not a Hub id.
        header["base_model"] = base
    kind = "An adapter for" if is_adapter else "A model in the shape of" if config.from_scratch else "A fine-tune of"
    title = config.run_name or f"{base}, trained with lorapipe"
    summary = f"{kind} {code_span(base)}, saved after step {position.step}."
    metric_rows = "".join(f"| {_table_cell(name)} | {value:.6g} |\n" for name, value in sorted(metrics.items()))
    chosen = config.model_dump(mode="json", exclude_defaults=True, exclude=PRIVATE_KEYS)
    note = CONTEXT_NOTE if is_adapter and chosen.keys() & ContextKeys.model_fields.keys() else ""
    versions = ", ".join(f"{name} {version}" for name, version in library_versions().items())
    sections = f"""{note}
## Metrics

The latest of each when this was saved.

| Metric | Value |
|---|---|
{metric_rows}
## Config

Keys that are not shown had their defaults, or only say where the run was saved.

```json
{to_json(_without_folders(chosen))}```

Trained with {versions}.
"""
    return ModelCard(header, title, summary, sections, has_added_tokens=bool(config.add_tokens))


def code_span(text: str) -> str:
    """Markdown that shows a user's text as it is, on one line."""
    text = one_line(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " * ("`" in text)
    return f"{fence}{padding}{text}{padding}{fence}"


def _table_cell(text: str) -> str:
    return code_span(text).replace("|", r"\|")


def _without_folders(value: Any) -> Any:
    """A path on the user's machine means nothing to a reader, and may give away a name."""
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value
