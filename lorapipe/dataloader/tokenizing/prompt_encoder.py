"""Rows as prompts: all that the model is given before it writes, with the row's own last reply left out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import to_jsonable_python

from lorapipe.core.batch import IGNORED
from lorapipe.dataloader.chat.replies import render_prompt
from lorapipe.dataloader.examples import BadRowError, Completion, Conversation, Document, Tokens
from lorapipe.dataloader.readers.record import Record
from lorapipe.dataloader.tokenizing.encoder import Encoded, Encoder, Ids, refuse_surrogates
from lorapipe.dataloader.tokenizing.pieces import tokenize
from lorapipe.dataloader.tokenizing.store import BlockBuilder, Report


class EncodedPrompt(NamedTuple):
    ids: Ids
    row: dict[str, Any]
    """As it was given, in JSON values, with its own last reply as `reference` unless it has such a column."""
    asked: Any
    """The prompt as TRL would hand it to a reward function: its text, or its messages."""
    stops: Sequence[str]
    """The template's markers that end a reply."""


class _Parts(NamedTuple):
    ids: list[int]
    asked: Any
    reference: Any = None
    stops: Sequence[str] = ()


class PromptRowEncoder(Encoder):
    def encode(self, first_index: int, records: Sequence[Record]) -> Encoded:
        """A prompt is never cut, since the model would go on from its middle."""
        report, builder = Report(read=len(records)), BlockBuilder(records[0].place)
        longest = min(self.rules.length, self.rules.limits.longest_sequence - 1)
        markers = self.tokenizer.get_added_vocab()
        for index, (place, row, _) in enumerate(records, start=first_index):
            with self._reading(place, report):
                prompt = self.encode_prompt(row)
                report.shapes["prompt"] += 1
                if len(prompt.ids) > longest:
                    report.dropped[f"longer than {longest} tokens"] += 1
                    continue
                report.columns = sorted({*report.columns, *prompt.row})
                report.stop_tokens.update(stop for stop in prompt.stops if stop in markers)
                report.stop_texts = sorted({*report.stop_texts, *prompt.stops} - markers.keys())
                sequence = prompt.ids, np.full_like(prompt.ids, IGNORED)
                builder.add(index, [sequence], values={"prompt": prompt.asked, "columns": prompt.row})
        self._note_template_date(report)
        return Encoded(report, [builder.build()] if len(builder) else [], [])

    def encode_prompt(self, row: Any) -> EncodedPrompt:
        """Raises `BadRowError`. A very long prompt is tokenized only until it is known to fill the context."""
        if isinstance(row, BadRowError):
            raise row
        row = {"prompt": row} if isinstance(row, str) else {"messages": row} if isinstance(row, list) else row
        ids, asked, reference, stops = self._split(*self.formats.read_prompt(row))
        if not ids:
            raise BadRowError("the prompt is empty")
        given = _as_json(row if reference is None else {**row, "reference": row.get("reference", reference)})
        return EncodedPrompt(self.known(np.array(ids, np.int64), "the token id"), given, _as_json(asked), stops)

    def _split(self, part: Document | Completion | Conversation | Tokens, has_messages: bool) -> _Parts:
        match part:
            case Tokens(ids, labels):
                known, start = self.known(ids, "the token id").tolist(), _start_of_last_reply(labels != IGNORED)
                asked, reply = self.tokenizer.batch_decode([known[:start], known[start:]], skip_special_tokens=True)
                return _Parts(known[:start], asked, reply if known[start:] else None)
            case Document(text):
                return _Parts(self._as_text(text), text)
            case Completion(prompt, completion):
                return _Parts(self._as_text(prompt), prompt, completion)
        messages, reference = part.messages, None
        if messages[-1]["role"] == "assistant":
            *messages, reply = messages
            reference = reply if "tool_calls" in reply else reply["content"]
        if not any(message["content"].strip() for message in messages):
            return _Parts([], "")
        asked = messages if has_messages else messages[-1]["content"]
        if not (self.source.chat_template or self.tokenizer.chat_template) and len(messages) == 1:
            return _Parts(self._as_text(messages[0]["content"]), asked, reference)  # A base model goes on from text.
        grammar = self.grammar(part.variables)
        stops = [*grammar.text_closing.stops, *(grammar.call_closing.stops if part.tools else ())]
        return _Parts(self._ids(render_prompt(grammar, replace(part, messages=messages))), asked, reference, stops)

    def _as_text(self, text: str) -> list[int]:
        ids, prefix = self._ids(text), self.text_prefix
        return ids if ids[: len(prefix)] == prefix else prefix + ids

    def _ids(self, text: str) -> list[int]:
        refuse_surrogates(text)
        return list(tokenize(self.tokenizer, [text], self.rules.limits.longest_sequence)[0].ids)


def _start_of_last_reply(is_trained: np.ndarray) -> int:
    """A row whose tokens are all trained, or none, is a prompt as a whole."""
    (starts,) = np.nonzero(is_trained[2:] & ~is_trained[1:-1])
    return int(starts[-1]) + 2 if len(starts) else len(is_trained)


def _as_json(value: Any) -> Any:
    def convert(other: Any) -> Any:
        return other.tolist() if isinstance(other, np.ndarray | np.generic) else str(other)

    return to_jsonable_python(value, inf_nan_mode="null", bytes_mode="base64", fallback=convert)
