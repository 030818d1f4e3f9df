"""The run's tokenizer, and what the data needs to know of the model."""

import json
from dataclasses import dataclass
from functools import partial
from typing import Any

import xxhash

from lorapipe.config import Config
from lorapipe.dataloader.tokenizing.tekken import as_mistral_tokenizes, is_tekken
from lorapipe.dataloader.tokenizing.template_choice import choose_template
from lorapipe.errors import UserError, first_line


def load_tokenizer(config: Config) -> Any:
    """Exports save this one, so it carries the added tokens and the chat template that are trained."""
    key, name = ("tokenizer", config.tokenizer) if config.tokenizer else ("model", config.model)
    revision = config.revision if name == config.model else None
    advice = "Set `tokenizer` to a folder or Hub id that has one."
    try:
        tokenizer = _from_pretrained(name, revision, config.trust_remote_code)
    except Exception as error:  # The tokenizers library reports a damaged file as a bare Exception.
        cause = first_line(error)
        raise UserError(f"{key} = '{name}': no tokenizer can be loaded from there. {advice}\n{cause}") from error
    if len(tokenizer) <= len(tokenizer.get_added_vocab()):
        raise UserError(f"{key} = '{name}': the tokenizer's files are missing. {advice}")
    if config.add_tokens:
        tokenizer.add_tokens(list(config.add_tokens), special_tokens=True)
    if template := choose_template(config, tokenizer.chat_template):
        tokenizer.chat_template = template
    return tokenizer


def _from_pretrained(name: str, revision: str | None, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    # With mistral_common installed, Transformers would take its backend, which has no offsets and no Jinja template.
    load = partial(
        AutoTokenizer.from_pretrained,
        name,
        revision=revision,
        trust_remote_code=trust_remote_code,
        mistral_format=False,
    )
    # Transformers would mend any large tokenizer of a model that descends from Mistral's, even one that was replaced.
    tokenizer = load(fix_mistral_regex=False)
    if is_tekken(tokenizer):
        tokenizer = as_mistral_tokenizes(tokenizer, partial(load, fix_mistral_regex=True), name, revision)
    tokenizer.init_kwargs.pop("fix_mistral_regex", None)  # Exports would record it as the tokenizer's own setting.
    return tokenizer


@dataclass(frozen=True)
class ModelLimits:
    vocabulary: int
    context: int | None
    end_token_ids: tuple[int, ...]
    """The tokens at which the model already stops generating."""

    @property
    def longest_sequence(self) -> int:
        return self.context or 2**20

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
