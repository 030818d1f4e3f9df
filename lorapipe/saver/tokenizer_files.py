"""An export's tokenizer: the base's own files, with the tokens and the template that the run changed.

Transformers 5 would write the files afresh, without `tokenizer.model` and in a form that version 4 cannot load.
"""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoTokenizer

from lorapipe.config import Config
from lorapipe.core.model_files import (
    CONFIG,
    TEMPLATE_FILES,
    TOKENIZER_CONFIG,
    Files,
    json_in,
    read_tokenizer_files,
    with_json,
    write_files,
)
from lorapipe.distributed.ranks import Ranks

logger = logging.getLogger(__name__)

_RULES, _TOKEN_MAP, _ADDED_TOKENS = "tokenizer.json", "special_tokens_map.json", "added_tokens.json"
_TEKKEN = "tekken.json"
_BACKEND_CLASS, _GENERIC_CLASS = "TokenizersBackend", "PreTrainedTokenizerFast"
"""One class, under its name in version 5 and under the one that both versions know."""
_SETTINGS = ("model_max_length", "padding_side", "truncation_side")


class ExportedTokenizer:
    """Making one is collective. It reads the tokenizer's own files, so that no export needs the network."""

    def __init__(self, config: Config, tokenizer: Any, ranks: Ranks) -> None:
        self._tokenizer = tokenizer
        self.bos_token_id, self.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
        self.pad_token_id = tokenizer.pad_token_id
        location = config.tokenizer or config.model
        revision = config.revision if location == config.model else None
        vocabularies = list(tokenizer.vocab_files_names.values())
        with ranks.sync_errors():
            self._own_files = read_tokenizer_files(location, revision, vocabularies) if ranks.is_main else {}
        self._files: Files | None = None

    def save_pretrained(self, folder: Path) -> None:
        """Into a folder that has its config.json, if it is to have one."""
        if self._files is None:
            self._files = files_for(self._tokenizer, [self._own_files], folder)
        write_files(folder, self._files)


def files_for(tokenizer: Any, sources: list[Files], folder: Path) -> Files:
    """The first of the sources that gives this tokenizer in `folder`, once it has been edited."""
    if _has_own_code(tokenizer):  # Loading it again would run that code.
        return readable_by_transformers_4(_with_changes(sources[-1], None, tokenizer), tokenizer)
    wanted = _behaviour(tokenizer)
    for candidate in _candidates(tokenizer, sources):
        if "tokenizer_class" not in json_in(candidate, TOKENIZER_CONFIG) and not (folder / CONFIG).is_file():
            continue  # Transformers 4 needs one or the other.
        loaded = _load(candidate, folder)
        if (files := _with_changes(candidate, loaded, tokenizer)) != candidate:
            loaded = _load(files, folder)
        if loaded is not None and _behaviour(loaded) == wanted:
            return files
    logger.warning("Transformers loads the exported tokenizer with other rules than the trained one has.")
    return files


def load_tokenizer_in(folder: Path, **options: Any) -> Any:
    """None if Transformers cannot."""
    with suppress(Exception):  # The tokenizers library reports a damaged file as a bare Exception.
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False, **options)
    return None


def readable_by_transformers_4(files: Files, tokenizer: Any = None) -> Files:
    """Files that version 5 wrote, under the names that both versions read. Others stay as they are."""
    settings = json_in(files, TOKENIZER_CONFIG)
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if named := settings.pop("model_specific_special_tokens", None):
        settings["extra_special_tokens"] = named
    if settings.get("tokenizer_class") == _BACKEND_CLASS:
        settings |= _as_generic(tokenizer)
    elif "backend" in settings and tokenizer is not None and _RULES in files:
        # Version 5 leaves these out, and version 4 then takes the defaults of the class over tokenizer.json.
        ends = tokenizer("")["input_ids"]
        has_bos = ends[:1] == [tokenizer.bos_token_id]
        settings = {"add_bos_token": has_bos, "add_eos_token": ends[has_bos:] == [tokenizer.eos_token_id]} | settings
    return with_json(files, TOKENIZER_CONFIG, settings)


def _candidates(tokenizer: Any, sources: list[Files]) -> Iterator[Files]:
    """From the least changed to the most."""
    for source in sources:
        yield (files := readable_by_transformers_4(source, tokenizer))
    # The run's class may have come from the model's config.json, which an adapter lacks, or from its name.
    settings, name = json_in(files, TOKENIZER_CONFIG), type(tokenizer).__name__
    own_class = _as_generic(tokenizer) if name == _BACKEND_CLASS else {"tokenizer_class": name}
    yield with_json(files, TOKENIZER_CONFIG, settings | own_class)
    # The run may have corrected the rules, as it does Mistral's regex.
    if hasattr(tokenizer, "backend_tokenizer"):
        yield (files := with_json(files, _RULES, _rules(tokenizer)))
        yield with_json(files, TOKENIZER_CONFIG, settings | _as_generic(tokenizer))


def _load(files: Files, folder: Path) -> Any:
    """As they would load in `folder`, whose config.json has a say in the tokenizer's class."""
    beside = {CONFIG: (folder / CONFIG).read_bytes()} if (folder / CONFIG).is_file() else {}
    with TemporaryDirectory(dir=folder) as trial:
        write_files(Path(trial), files | beside)
        return load_tokenizer_in(Path(trial))


def _with_changes(files: Files, base: Any, tokenizer: Any) -> Files:
    """`base` is the tokenizer that the files give, or None where that is not known."""
    known = _added_tokens(base) if base is not None else {}
    new_tokens = {index: token for index, token in _added_tokens(tokenizer).items() if known.get(index) != token}
    edited = _with_tokens(files, new_tokens, tokenizer) if new_tokens else files
    if tokenizer.chat_template != getattr(base, "chat_template", None):
        edited = _with_template(edited, tokenizer.chat_template)
    if base is not None:
        before = _settings(base)
        changed = {key: value for key, value in _settings(tokenizer).items() if before.get(key) != value}
        edited = with_json(edited, TOKENIZER_CONFIG, json_in(edited, TOKENIZER_CONFIG) | changed)
        if _TOKEN_MAP in files:
            tokens = {key: value for key, value in changed.items() if key not in _SETTINGS}
            edited = with_json(edited, _TOKEN_MAP, json_in(edited, _TOKEN_MAP) | tokens)
    if edited != files and _TEKKEN in files and hasattr(tokenizer, "backend_tokenizer"):
        # Mistral's file cannot hold the changes, and is preferred to those that do.
        edited = with_json(edited, _RULES, _rules(tokenizer))
        edited = {name: content for name, content in edited.items() if name != _TEKKEN}
    return edited


def _with_tokens(files: Files, tokens: dict[int, dict[str, Any]], tokenizer: Any) -> Files:
    """In each file that lists the added tokens."""
    if _RULES in files:
        rules = json_in(files, _RULES)
        listed = {token["id"]: token for token in rules.get("added_tokens", ())}
        listed |= {index: {"id": index, **token} for index, token in tokens.items()}
        files = with_json(files, _RULES, rules | {"added_tokens": [listed[index] for index in sorted(listed)]})
    settings = json_in(files, TOKENIZER_CONFIG)
    if "added_tokens_decoder" in settings or _RULES not in files:
        decoder = {str(index): token for index, token in _added_tokens(tokenizer).items()}
        files = with_json(files, TOKENIZER_CONFIG, settings | {"added_tokens_decoder": decoder})
    # llama.cpp's converter takes a SentencePiece model's added tokens from this file, up to the model's vocab_size.
    if _ADDED_TOKENS in files or "tokenizer.model" in files:
        beyond = {token["content"]: index for index, token in tokens.items() if index >= tokenizer.vocab_size}
        files = with_json(files, _ADDED_TOKENS, json_in(files, _ADDED_TOKENS) | beyond)
    return files


def _with_template(files: Files, template: str | dict[str, str] | None) -> Files:
    """No copy of the old template may stay, since programs differ in where they look first."""
    files = {name: content for name, content in files.items() if not any(fnmatch(name, p) for p in TEMPLATE_FILES)}
    settings = json_in(files, TOKENIZER_CONFIG)
    if "chat_template" in settings:
        listed = [{"name": n, "template": text} for n, text in template.items()] if isinstance(template, dict) else None
        files = with_json(files, TOKENIZER_CONFIG, settings | {"chat_template": listed or template})
    for name, text in (template if isinstance(template, dict) else {"default": template} if template else {}).items():
        path = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{Path(name).name}.jinja"
        files[path] = text.encode()
    return files


def _as_generic(tokenizer: Any) -> dict[str, Any]:
    """The class that takes tokenizer.json as it is. In version 4 it would add `token_type_ids`, which models refuse."""
    inputs = getattr(tokenizer, "model_input_names", ("input_ids", "attention_mask"))
    return {"tokenizer_class": _GENERIC_CLASS, "model_input_names": list(inputs)}


def _has_own_code(tokenizer: Any) -> bool:
    return not type(tokenizer).__module__.startswith("transformers.")


def _added_tokens(tokenizer: Any) -> dict[int, dict[str, Any]]:
    return {index: token.__getstate__() for index, token in tokenizer.added_tokens_decoder.items()}


def _settings(tokenizer: Any) -> dict[str, Any]:
    return tokenizer.special_tokens_map | {key: getattr(tokenizer, key) for key in _SETTINGS}


def _rules(tokenizer: Any) -> dict[str, Any]:
    """Less the truncation and padding, which each call sets anew."""
    return json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}


def _behaviour(tokenizer: Any) -> tuple[Any, ...]:
    rules = _rules(tokenizer) if hasattr(tokenizer, "backend_tokenizer") else tokenizer.get_vocab()
    return rules, _added_tokens(tokenizer), _settings(tokenizer), tokenizer.chat_template
