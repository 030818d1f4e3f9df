"""The files that go with a merged model's weights: its config, tokenizer, processor and card."""

import copy
import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import yaml
from transformers import PreTrainedConfig

from lorapipe.core.atomic import MANIFEST
from lorapipe.core.dtypes import name_of_dtype
from lorapipe.core.escaping import printable
from lorapipe.core.model_files import (
    CONFIG,
    TOKENIZER_CONFIG,
    Files,
    json_in,
    read_model_files,
    read_tokenizer_files,
    with_dtype,
    with_json,
    write_files,
)
from lorapipe.core.pretrained import read_model_config
from lorapipe.errors import UserError
from lorapipe.merge.base import Base
from lorapipe.models.config_file import edited_config, without_quantization
from lorapipe.saver.model_card import ModelCard, code_span
from lorapipe.saver.tokenizer_files import files_for, load_tokenizer_in, readable_by_transformers_4

logger = logging.getLogger(__name__)


class ModelFiles:
    """The base model's, with what the adapter changed. Making one reads them, so that no fault is found late."""

    def __init__(self, adapter_folder: Path, base: Base) -> None:
        self._adapter_folder, self._base = adapter_folder, base
        self._config = _trained_config(adapter_folder, base)
        of_base = read_model_files(base.location, base.revision)
        self._files = of_base | read_model_files(adapter_folder) | {CONFIG: of_base[CONFIG]}
        self._base_tokenizer = read_tokenizer_files(base.location, base.revision)
        self._own_tokenizer = read_tokenizer_files(adapter_folder)

    def write(self, folder: Path, dtype: torch.dtype, vocab_size: int, *, untie: bool) -> None:
        config = copy.deepcopy(self._config)
        config.get_text_config().vocab_size = vocab_size
        if untie:
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        edited = without_quantization(edited_config(json_in(self._files, CONFIG), config))
        write_files(folder, with_json(self._files, CONFIG, with_dtype(edited, name_of_dtype(dtype))))
        write_files(folder, self._tokenizer_files(folder))

    def _tokenizer_files(self, folder: Path) -> Files:
        own = self._own_tokenizer
        if TOKENIZER_CONFIG not in own:  # It may still bring a chat template.
            return readable_by_transformers_4(self._base_tokenizer | own)
        if "auto_map" in json_in(own, TOKENIZER_CONFIG):  # A merge runs no code from a model.
            return readable_by_transformers_4(own)
        # Other trainers leave it to the base's config to correct the class that their files name.
        is_ours = (self._adapter_folder / MANIFEST).is_file()
        trained = load_tokenizer_in(self._adapter_folder, config=None if is_ours else self._base.config)
        if trained is None:
            logger.warning("Transformers cannot load the tokenizer in %s. It is copied as it is.", self._adapter_folder)
            return readable_by_transformers_4(own)
        # The adapter's files serve only where it was trained with another tokenizer than the base's.
        return files_for(trained, [self._base_tokenizer, own], folder)


def _trained_config(adapter_folder: Path, base: Base) -> PreTrainedConfig:
    """An export holds a config.json only when its run changed the rope, the window or the vocabulary."""
    config = copy.deepcopy(base.config)
    if (adapter_folder / CONFIG).is_file():
        own = read_model_config(str(adapter_folder))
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


def model_card(adapter_folder: Path, base: Base, title: str, *, dequantized: bool) -> ModelCard:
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
    state = ", as quantization left it for training" if dequantized else ""
    return ModelCard(header, title, f"A LoRA adapter merged into {code_span(name)}{state}.", printable(sections))


def _read_card(path: Path) -> tuple[dict[str, Any], str]:
    """The header, and the text from the first section on."""
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    header = None
    if front := re.match(r"---\n(.*?)\n---\n", text, re.DOTALL):
        with suppress(yaml.YAMLError):
            header = yaml.safe_load(front[1])
    _, heading, rest = text.partition("\n## ")
    return header if isinstance(header, dict) else {}, heading + rest
