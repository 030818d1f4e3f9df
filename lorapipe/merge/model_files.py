"""The files that go with a merged model's weights: its config, tokenizer, processor and card."""

import copy
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import yaml
from huggingface_hub import snapshot_download
from transformers import PreTrainedConfig

from lorapipe.core.atomic import read_json, to_json
from lorapipe.core.pretrained import read_model_config
from lorapipe.errors import UserError
from lorapipe.merge.base import Base
from lorapipe.models.quantization.saved import pop_saved_quantization
from lorapipe.saver.exports import with_dtype
from lorapipe.saver.model_card import card_opening

TOKENIZER_FILES = (
    "tokenizer*",
    "tokenization_*.py",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "tekken.json",
    "*.tiktoken",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)
OTHER_FILES = ("generation_config.json", "*processor_config.json", "LICENSE*", "NOTICE*")


def trained_config(adapter_folder: Path, base: Base) -> PreTrainedConfig:
    """An export holds a config.json only when its run changed the rope, the window or the vocabulary."""
    config = copy.deepcopy(base.config)
    if (adapter_folder / "config.json").is_file():
        own = read_model_config(str(adapter_folder))
        pop_saved_quantization(own)
        if own.model_type == config.model_type:
            config = own
        elif own.model_type == config.get_text_config().model_type:
            config.text_config = own
        else:
            raise UserError(
                f"{adapter_folder} was trained on a {own.model_type} model, but {base.location} is a "
                f"{config.model_type} model. Name the right one with --base."
            )
    config.architectures = [type(base.skeleton.model).__name__]
    return config


def write_config(folder: Path, config: PreTrainedConfig, dtype: torch.dtype, *, untie: bool) -> None:
    if untie:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    config.save_pretrained(folder)
    path = folder / "config.json"
    path.write_text(to_json(with_dtype(read_json(path), str(dtype).removeprefix("torch."))))


def find_model_files(adapter_folder: Path, base: Base) -> dict[Path, Path]:
    """Each file to copy, by its place in the merged model. The adapter's own win."""
    # The files of two tokenizers must not be mixed.
    has_tokenizer = (adapter_folder / "tokenizer_config.json").is_file()
    from_base = OTHER_FILES if has_tokenizer else TOKENIZER_FILES + OTHER_FILES
    sources = [(_local_folder(base, from_base), from_base), (adapter_folder, TOKENIZER_FILES + OTHER_FILES)]
    return {
        path.relative_to(folder): path
        for folder, patterns in sources
        for pattern in patterns
        for path in folder.glob(pattern)
        if path.is_file()
    }


def copy_model_files(folder: Path, files: dict[Path, Path]) -> None:
    for place, source in files.items():
        (folder / place).parent.mkdir(exist_ok=True)
        shutil.copyfile(source, folder / place)


def model_card(adapter_folder: Path, base: Base, title: str, *, dequantized: bool) -> str:
    """The adapter's card, with a header and an opening that are true of the merged model."""
    header, sections = _read_card(adapter_folder / "README.md")
    tags = [tag for tag in header.get("tags") or [] if not str(tag).startswith("base_model:")]
    header |= {"library_name": "transformers", "tags": list(dict.fromkeys([*tags, "lorapipe"]))}
    header.setdefault("pipeline_tag", "text-generation")
    # The Hub refuses a card whose base model is not a Hub id.
    header.pop("base_model", None)
    name = Path(base.location).resolve().name if Path(base.location).is_dir() else base.location
    if not Path(base.location).is_dir():
        header["base_model"] = name
    loader = "AutoModelForImageTextToText" if base.skeleton.is_multimodal else "AutoModelForCausalLM"
    state = ", as quantization left it for training" if dequantized else ""
    return card_opening(header, title, f"A LoRA adapter merged into `{name}`{state}.", loader) + sections


def _read_card(path: Path) -> tuple[dict[str, Any], str]:
    """The header, and the text from the first section on."""
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    header = None
    if front := re.match(r"---\n(.*?)\n---\n", text, re.DOTALL):
        with suppress(yaml.YAMLError):
            header = yaml.safe_load(front[1])
    _, heading, rest = text.partition("\n## ")
    return header if isinstance(header, dict) else {}, heading + rest


def _local_folder(base: Base, patterns: tuple[str, ...]) -> Path:
    if Path(base.location).is_dir():
        return Path(base.location)
    try:
        return Path(snapshot_download(base.location, revision=base.revision, allow_patterns=list(patterns)))
    except OSError as error:
        raise UserError(f"Cannot get the tokenizer and generation files of {base.location}: {error}") from error
