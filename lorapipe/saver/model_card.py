"""The README.md of an export."""

from pathlib import Path
from typing import Any

import yaml

from lorapipe.config import Config
from lorapipe.config.schema.model import ContextKeys
from lorapipe.config.schema.saving import SavingKeys
from lorapipe.core.atomic import to_json
from lorapipe.core.batch import Position
from lorapipe.saver.run_folder import library_versions

TRAIN_METRICS = ("loss", "lr", "epoch", "total_tokens")

# The card may be published, and these can hold an account's name or a token in a command's arguments.
PRIVATE_KEYS = {*SavingKeys.model_fields, "wandb", "cache_dir"}

CONTEXT_NOTE = """
It was trained with other position or window settings than the base model has. `config.json` here holds them, and PEFT
does not read that file: load the base model with it as `config=`, or use `lorapipe merge`.
"""


def model_card(config: Config, position: Position, metrics: dict[str, float], *, is_adapter: bool) -> str:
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
    loader = "AutoPeftModelForCausalLM" if is_adapter else "AutoModelForCausalLM"
    title = config.run_name or f"{base}, trained with lorapipe"
    opening = card_opening(header, title, f"{kind} `{base}`, saved after step {position.step}.", loader)
    metric_rows = "".join(f"| `{name}` | {value:.6g} |\n" for name, value in sorted(metrics.items()))
    chosen = config.model_dump(mode="json", exclude_defaults=True, exclude=PRIVATE_KEYS)
    note = CONTEXT_NOTE if is_adapter and chosen.keys() & ContextKeys.model_fields.keys() else ""
    versions = ", ".join(f"{name} {version}" for name, version in library_versions().items())
    return f"""{opening}{note}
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


def card_opening(header: dict[str, Any], title: str, summary: str, loader: str) -> str:
    """All that comes before a card's first section. `loader` is the class that reads the folder."""
    return f"""---
{yaml.safe_dump(header)}---

# {title}

{summary}

```python
from {header["library_name"]} import {loader}

model = {loader}.from_pretrained("path/to/this/folder")
```
"""


def _without_folders(value: Any) -> Any:
    """A path on the user's machine means nothing to a reader, and may give away a name."""
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value
