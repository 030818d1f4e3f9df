"""The run's tokenizer, and what the data needs to know of the model."""

import json
import logging
from dataclasses import dataclass
from typing import Any

import xxhash

from lorapipe.config import Config
from lorapipe.dataloader.axolotl import read_axolotl
from lorapipe.dataloader.chat.named import template_text
from lorapipe.errors import UserError

logger = logging.getLogger(__name__)


def load_tokenizer(config: Config) -> Any:
    """Exports save this one, so it carries the added tokens and the chat template that are trained."""
    from transformers import AutoTokenizer

    key, name = ("tokenizer", config.tokenizer) if config.tokenizer else ("model", config.model)
    template = template_text(config.chat_template) if config.chat_template else _axolotl_template(config)
    revision = config.revision if name == config.model else None
    advice = "Set `tokenizer` to a folder or Hub id that has one."
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=config.trust_remote_code)
    except Exception as error:  # The tokenizers library reports a damaged file as a bare Exception.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"{key} = '{name}': no tokenizer can be loaded from there. {advice}\n{cause}") from error
    if len(tokenizer) <= len(tokenizer.get_added_vocab()):
        raise UserError(f"{key} = '{name}': the tokenizer's files are missing. {advice}")
    if config.add_tokens:
        tokenizer.add_tokens(list(config.add_tokens), special_tokens=True)
    if template:
        tokenizer.chat_template = template
    return tokenizer


def _axolotl_template(config: Config) -> str | None:
    files = [read_axolotl(entry) for entry in config.datasets if entry.dataset_type == "axolotl"]
    named = [source.chat_template for file in files for source in file.sources if source.chat_template]
    if len(set(named)) > 1:
        logger.warning("The Axolotl files name different chat templates. Exports will carry the first.")
    return named[0] if named else None


@dataclass(frozen=True)
class ModelLimits:
    vocabulary: int
    context: int | None
    end_token_ids: tuple[int, ...]
    """The tokens at which the model already stops generating."""

    @classmethod
    def read(cls, config: Config, tokenizer: Any) -> "ModelLimits":
        from lorapipe.core.pretrained import read_model_config

        model = read_model_config(config.model, config.revision).get_text_config()
        context = getattr(model, "max_position_embeddings", None)
        if context and config.rope_scaling:
            original = config.rope_scaling.original_max_position_embeddings or context
            context = int(original * config.rope_scaling.factor)
        ends = getattr(model, "eos_token_id", None)
        ends = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}
        return cls(
            vocabulary=max(model.vocab_size, len(tokenizer) if config.add_tokens else 0),
            context=config.max_position_embeddings or context,
            end_token_ids=tuple(sorted(ends)),
        )


def tokenizer_digest(tokenizer: Any) -> str:
    """Changes with anything that changes the ids, and not with the tokenizer's path."""
    sample = tokenizer("Some text,  1234\n")["input_ids"]  # A call also clears the saved truncation and padding.
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else json.dumps(tokenizer.get_vocab(), sort_keys=True)
    settings = [sample, tokenizer.special_tokens_map, tokenizer.chat_template, type(tokenizer).__name__]
    return xxhash.xxh3_128_hexdigest((rules + json.dumps(settings, sort_keys=True, default=str)).encode())
