"""Mistral's Tekken tokenizers, whose Transformers files do not always tokenize as Mistral's own library does."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

_TEKKEN_FILE = "tekken.json"
_FIRST_TOKENS = ("<unk>", "<s>", "</s>", "[INST]", "[/INST]")
_BYTE_LEVEL_SPACE = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"


def is_tekken(tokenizer: Any) -> bool:
    """Mistral's older SentencePiece tokenizers begin with the same tokens, but write a space otherwise."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or any(backend.token_to_id(token) != place for place, token in enumerate(_FIRST_TOKENS)):
        return False
    return backend.token_to_id(f"{_BYTE_LEVEL_SPACE}a") is not None


def as_mistral_tokenizes(tokenizer: Any, load_mended: Callable[[], Any], name: str, revision: str | None) -> Any:
    """`load_mended` loads the tokenizer again, with `fix_mistral_regex`."""
    from transformers.integrations.mistral import convert_tekken_tokenizer

    from lorapipe.core.pretrained import find_model_file

    if (tekken := find_model_file(name, _TEKKEN_FILE, revision)) is None:
        return load_mended()
    if not tokenizer.chat_template:
        find_model_file(name, "chat_template.json", revision)  # The converter looks for it beside tekken.json.
    if find_model_file(name, "tokenizer.json", revision) is None:
        # AutoTokenizer takes only the vocabulary from tekken.json, and knows of no BOS or EOS.
        tokenizer = convert_tekken_tokenizer(str(tekken), tokenizer.chat_template)
        tokenizer.add_bos_token = True
        return tokenizer
    _split_as_in(tekken, tokenizer)
    if not tokenizer.chat_template:
        with suppress(ImportError):  # Only mistral_common reads an old tekken.json. Plain text needs no template.
            tokenizer.chat_template = convert_tekken_tokenizer(str(tekken)).chat_template
    return tokenizer


def _split_as_in(tekken: Path, tokenizer: Any) -> None:
    """`fix_mistral_regex` goes by the Hub's tags and the version that saved the model. This file has the pattern."""
    from tokenizers import Regex, pre_tokenizers

    pattern = json.loads(tekken.read_bytes())["config"]["pattern"]
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
