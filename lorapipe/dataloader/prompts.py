"""Prompts, from a file in any shape that training reads, in the template and with the stop tokens that are trained."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python

from lorapipe.config import Config
from lorapipe.core.atomic import read_json
from lorapipe.core.batch import IGNORED
from lorapipe.core.cache_folder import cache_folder
from lorapipe.core.model_files import GENERATION_CONFIG
from lorapipe.core.pretrained import find_model_file
from lorapipe.core.prompt import Prompt
from lorapipe.dataloader.chat.replies import render_prompt
from lorapipe.dataloader.examples import BadRowError, Completion, Conversation, Document, Tokens
from lorapipe.dataloader.formats.table import PROMPTS
from lorapipe.dataloader.readers import Reader
from lorapipe.dataloader.readers.files import format_of, open_text
from lorapipe.dataloader.readers.record import NOT_UTF8, Record, is_unicode
from lorapipe.dataloader.source import Source
from lorapipe.dataloader.tokenizing.encoder import Encoder, RowRules
from lorapipe.dataloader.tokenizing.pieces import tokenize
from lorapipe.dataloader.tokenizing.tokenizer import ModelLimits
from lorapipe.errors import UserError

_LONGEST_CONTEXT = 2**20
"""For a model that states none."""


def read_prompts(config: Config, tokenizer: Any, prompts: str | Sequence[str]) -> list[Prompt]:
    """From a path, or a list of questions."""
    encoder = PromptEncoder(config, tokenizer, prompts if isinstance(prompts, str) else "sample_prompts")
    if isinstance(prompts, str):
        records = encoder.records(cache_folder(config.cache_dir))
    else:
        records = (Record(f"sample_prompts, entry {number}", text) for number, text in enumerate(prompts, 1))
    found = []
    for place, row, _ in records:
        try:
            found.append(encoder.encode(row))
        except (BadRowError, UserError) as error:
            hint = " For prompts, that key belongs in [sampling]." * ("columns =" in str(error))
            raise UserError(f"{place}: {str(error).removesuffix('.')}.{hint}") from None
    if not found:
        raise UserError(f"{encoder.source.path}: it holds no prompts.")
    return found


class PromptEncoder:
    def __init__(self, config: Config, tokenizer: Any, path: str = "") -> None:
        sampling, limits = config.sampling, ModelLimits.read(config, tokenizer)
        self.source = Source(path, PROMPTS, sampling.columns, sampling.ignore_columns, train_on="all")
        rules = RowRules(limits, None, None, False, None, config.chat_template_date)
        self._tokenizer, self._encoder = tokenizer, Encoder(self.source, rules, tokenizer)
        self._context, self._max_new_tokens = limits.context or _LONGEST_CONTEXT, sampling.max_new_tokens
        self._stop_ids = frozenset([*limits.end_token_ids, *_recorded_stop_ids(config)])

    def records(self, cache: Path) -> Iterator[Record]:
        reader = Reader(self.source, None, cache)
        if not reader.files or self.source.columns or any(format_of(path) != "text" for path in reader.files):
            yield from reader.records(self._encoder.formats.is_header)
            return
        for path in reader.files:
            with open_text(path) as file:
                for number, line in enumerate(file, 1):
                    if line.strip():
                        row = line.strip() if is_unicode(line) and "\0" not in line else BadRowError(NOT_UTF8)
                        yield Record(f"{path}, line {number}", row)

    def encode(self, row: Any) -> Prompt:
        """Raises `BadRowError`."""
        if isinstance(row, BadRowError):
            raise row
        row = {"prompt": row} if isinstance(row, str) else {"messages": row} if isinstance(row, list) else row
        ids, reference, stops = self._tokens(self._encoder.formats.read_prompt(row))
        if len(ids) >= self._context:
            raise BadRowError(
                f"the prompt leaves no room for a reply in the model's context of {self._context:,} tokens"
            )
        if not ids:
            raise BadRowError("the prompt is empty")
        markers = self._tokenizer.get_added_vocab() if stops else {}
        given = to_jsonable_python(row, inf_nan_mode="null", bytes_mode="base64", fallback=_as_json)
        return Prompt(
            tuple(self._encoder.known(np.array(ids, np.int64), "the token id").tolist()),
            min(self._max_new_tokens, self._context - len(ids)),
            self._stop_ids | {markers[stop] for stop in stops if stop in markers},
            tuple(stop for stop in stops if stop not in markers),
            given if reference is None else given | {"reference": reference},
        )

    def _tokens(self, part: Document | Completion | Conversation | Tokens) -> tuple[list[int], Any, Sequence[str]]:
        """The prompt, the reply that was left out of it, and the markers that end a reply."""
        match part:
            case Tokens(ids, labels):
                start = _start_of_last_reply(labels != IGNORED)
                reply = self._encoder.known(ids[start:], "the token id").tolist()
                return ids[:start].tolist(), self._tokenizer.decode(reply, True) if reply else None, ()
            case Document(text):
                return self._as_text(text), None, ()
            case Completion(prompt, completion):
                return self._as_text(prompt), completion, ()
        messages, reference = part.messages, None
        if messages[-1]["role"] == "assistant":
            *messages, reply = messages
            reference = json.loads(json.dumps(reply, default=str)) if "tool_calls" in reply else reply["content"]
        if not any(message["content"].strip() for message in messages):
            return [], reference, ()
        if not self._tokenizer.chat_template and len(messages) == 1:  # A base model goes on from the bare text.
            return self._as_text(messages[0]["content"]), reference, ()
        grammar = self._encoder.grammar(part.variables)
        text = render_prompt(grammar, replace(part, messages=messages))
        stops = [*grammar.text_closing.stops, *(grammar.call_closing.stops if part.tools else ())]
        return self._ids(text), reference, stops

    def _as_text(self, text: str) -> list[int]:
        ids, prefix = self._ids(text), self._encoder.text_prefix
        return ids if ids[: len(prefix)] == prefix else prefix + ids

    def _ids(self, text: str) -> list[int]:
        if not is_unicode(text):
            raise BadRowError("the text holds half of a surrogate pair, which is no character")
        return list(tokenize(self._tokenizer, [text], self._context)[0].ids)


def _start_of_last_reply(is_trained: np.ndarray) -> int:
    """A row whose tokens are all trained, or none, is a prompt as a whole."""
    (starts,) = np.nonzero(is_trained[2:] & ~is_trained[1:-1])
    return int(starts[-1]) + 2 if len(starts) else len(is_trained)


def _recorded_stop_ids(config: Config) -> Iterable[int]:
    """The base model's, and those that an export adds."""
    for location in filter(None, (config.model, config.init_adapter)):
        if path := find_model_file(location, GENERATION_CONFIG, config.revision):
            ids = read_json(path).get("eos_token_id")
            yield from [ids] if isinstance(ids, int) else ids or ()


def _as_json(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
