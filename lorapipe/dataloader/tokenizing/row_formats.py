"""Telling from a row's columns what it is: tokens, a preference pair, a conversation or text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lorapipe.core.batch import IGNORED
from lorapipe.dataloader.chat.messages import MessageReader, as_text, from_json, read_tools
from lorapipe.dataloader.examples import (
    BadRowError,
    Completion,
    Conversation,
    Document,
    Example,
    Message,
    Tokens,
    common_length,
    excerpt,
)
from lorapipe.dataloader.source import Source
from lorapipe.errors import did_you_mean

Fields = dict[str, Any]

_OTHER_NAMES = {
    "conversations": "messages",
    "conversation": "messages",
    "response": "completion",
    "system_prompt": "system",
    "functions": "tools",
    "chosen_input_ids": "input_ids",
    "chosen_labels": "labels",
    "chosen_attention_mask": "attention_mask",
}
# The first format whose columns are all there wins.
_FORMATS = (
    ("pretokenized", {"input_ids"}),
    ("preference", {"chosen", "rejected"}),
    ("messages", {"messages"}),
    ("prompt and completion", {"prompt", "completion"}),
    ("alpaca", {"instruction", "output"}),
    ("alpaca", {"instruction", "completion"}),
    ("text", {"text"}),
)
_INSTRUCTION = {"instruction", "input", "context", "history"}
_TOKEN_COLUMNS = {side + key for side in ("", "rejected_") for key in ("input_ids", "labels", "attention_mask")}
_COLUMNS_READ = {
    "pretokenized": {*_TOKEN_COLUMNS, "completion_mask", "assistant_masks"},
    "preference": {"chosen", "rejected", "messages", "prompt", "question", *_INSTRUCTION, "system", "tools"},
    "messages": {"messages", "system", "tools"},
    "prompt and completion": {"prompt", "input", "completion", "system", "tools"},
    "alpaca": {*_INSTRUCTION, "output", "completion", "system", "tools"},
    "text": {"text"},
}
_FORMATS_OF_TYPE = {
    "pretokenized": ("pretokenized",),
    "preference": ("preference",),
    "chat": ("messages", "prompt and completion", "alpaca"),
    "alpaca": ("alpaca",),
    **dict.fromkeys(("textfile", "doclist", "completion"), ("text",)),
}
_ALPACA_PROMPT = (
    "Below is an instruction that describes a task{pairing}. "
    "Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{instruction}\n\n{input}### Response:\n"
)


class RowFormatReader:
    """Each row is judged by its own columns, so a file may mix the ways of writing a conversation."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._messages = MessageReader(source.columns, source.roles)
        self._mapped = {_plain(name): key for key, name in source.columns.items() if key not in ("role", "content")}
        allowed = _FORMATS_OF_TYPE.get(source.dataset_type or "")
        formats = [(row_format, needed) for row_format, needed in _FORMATS if allowed is None or row_format in allowed]
        # What `columns` names comes first: a file may hold both `messages` and the `text` that was asked for.
        asked = set(self._mapped.values())
        self._formats = sorted(
            formats, key=lambda row_format: not (row_format[1] <= asked or asked & row_format[1] - {"prompt"})
        )
        self.unused_columns: set[str] = set()
        self._layouts: dict[tuple[str, ...], tuple[str, dict[str, str]]] = {}

    def is_header(self, names: Sequence[str]) -> bool:
        present = {self._key(name) for name in names}
        return any(needed <= present for _, needed in self._formats)

    def read(self, row: Any) -> tuple[str, Example]:
        """The name of the row's format, and what it holds."""
        if isinstance(row, Document):
            return "text", (row,)
        if isinstance(row, list) and row and isinstance(row[0], dict):
            row = {"messages": row}
        elif isinstance(row, str) and self._source.dataset_type in ("doclist", "textfile"):
            row = {"text": row}
        elif not isinstance(row, dict):
            raise BadRowError(f"a row must be an object with named columns, and is {excerpt(row)}")
        names = tuple(name for name, value in row.items() if value is not None)
        if names not in self._layouts:
            self._layouts[names] = self._layout(names, row)
        row_format, columns = self._layouts[names]
        fields = {key: row[name] for key, name in columns.items()}
        match row_format:
            case "pretokenized":
                sides = ("", "rejected_") if "rejected_input_ids" in fields else ("",)
                return row_format, tuple(_tokens(fields, side) for side in sides)
            case "preference":
                return row_format, self._pair(fields)
            case "text":
                return row_format, (Document(as_text(fields["text"], "'text'")),)
            case "alpaca" if self._source.dataset_type == "alpaca":
                return row_format, (_alpaca_completion(fields),)
        return row_format, (self._chat(row_format, fields),)

    def _key(self, name: str) -> str:
        plain = _plain(name)
        if plain in self._mapped:
            return self._mapped[plain]
        key = _OTHER_NAMES.get(plain, plain)
        return f"unused {key}" if key in self._mapped.values() else key

    def _layout(self, names: tuple[str, ...], row: Fields) -> tuple[str, dict[str, str]]:
        columns: dict[str, str] = {}
        for name in sorted(names, key=lambda name: _plain(name) not in _OTHER_NAMES):
            key = self._key(name)
            if key in columns and _plain(columns[key]) == _plain(name):
                raise BadRowError(f"the columns {columns[key]!r} and {name!r} cannot be told apart")
            columns[key] = name
        for key in set(self._mapped.values()) - columns.keys() - {"system", "tools", "input"}:
            name = self._source.columns[key]
            if any(_plain(present) == _plain(name) for present in row):
                raise BadRowError(f"the column {name!r} is null")
            raise BadRowError(f"there is no column {name!r}, only {excerpt(list(row), 300)}.{did_you_mean(name, row)}")
        for row_format, needed in self._formats:
            if needed <= columns.keys():
                self.unused_columns.update(
                    name for key, name in columns.items() if key not in _COLUMNS_READ[row_format]
                )
                return row_format, columns
        raise BadRowError(self._unknown_format(names, row))

    def _unknown_format(self, names: tuple[str, ...], row: Fields) -> str:
        if self.is_header(list(row)):
            return f"the column {next(name for name in row if name not in names)!r} is null"
        known = "; ".join(" + ".join(sorted(needed)) for _, needed in self._formats)
        texts = [name for name in names if isinstance(row[name], str)] or ["..."]
        keys = {"text": ["text"], "preference": ["prompt", "chosen", "rejected"], "pretokenized": ["input_ids"]}
        wanted = keys.get(self._formats[0][0]) if self._source.dataset_type else None
        wanted = wanted or (["prompt", "completion"] if len(texts) > 1 else ["text"])
        mapping = ", ".join(f"{key} = {name!r}" for key, name in zip(wanted, texts, strict=False))
        return (
            f"the columns {excerpt(list(names), 300)} make no known format ({known}). "
            f"Say which holds what, as in columns = {{{mapping}}}"
        )

    def _chat(self, row_format: str, fields: Fields) -> Conversation:
        if row_format == "messages":
            return self._conversation(fields, [], self._messages.read(fields["messages"], "'messages'"))
        reply = "output" if row_format == "alpaca" and "output" in fields else "completion"
        prompt = self._instruction(fields) if row_format == "alpaca" else self._turns(fields, "prompt", "user")
        if row_format != "alpaca" and (extra := _optional_text(fields, "input")):
            prompt[-1]["content"] += f"\n\n{extra}"
        history = _history(fields) if row_format == "alpaca" else []
        return self._conversation(fields, [], history + prompt + self._turns(fields, reply, "assistant"), prompt)

    def _pair(self, fields: Fields) -> Example:
        chosen, rejected = (self._turns(fields, side, "assistant") for side in ("chosen", "rejected"))
        if chosen[0]["role"] != "assistant":
            prompt = []
        elif "messages" in fields:
            prompt = self._messages.read(fields["messages"], "'messages'")
        elif key := next((key for key in ("prompt", "question") if key in fields), None):
            prompt = self._turns(fields, key, "user")
        elif "instruction" in fields or "input" in fields:
            prompt = _history(fields) + self._instruction(fields)
        else:
            return _pair_of_texts(chosen[0]["content"], rejected[0]["content"])
        if not prompt and chosen[0] != rejected[0] and chosen[0]["role"] == rejected[0]["role"]:
            raise BadRowError("'chosen' and 'rejected' must begin with the same prompt")
        if not prompt and rejected[0]["role"] == "assistant":
            rejected = chosen[:-1] + rejected
        shared = common_length(chosen[:-1], rejected[:-1])
        return tuple(self._conversation(fields, prompt + side[:shared], side[shared:]) for side in (chosen, rejected))

    def _turns(self, fields: Fields, key: str, role: str) -> list[Message]:
        what = repr(self._source.columns.get(key, key))
        if self._messages.holds_messages(fields[key]):
            return self._messages.read(fields[key], what)
        return [{"role": role, "content": as_text(fields[key], what)}]

    def _instruction(self, fields: Fields) -> list[Message]:
        parts = (_optional_text(fields, key) for key in ("instruction", "input", "context"))
        return [{"role": "user", "content": "\n\n".join(filter(None, parts))}]

    def _conversation(
        self, fields: Fields, context: list[Message], turns: list[Message], prompt: Sequence[Message] = ()
    ) -> Conversation:
        """Replies in `context` and in `prompt`, which is a part of `turns`, are given and not trained."""
        system = _optional_text(fields, "system")
        if system and (context + turns)[0]["role"] != "system":
            context = [{"role": "system", "content": system}, *context]
        replies = [
            index
            for index, turn in enumerate(turns, start=len(context))
            if turn["role"] == "assistant" and not any(turn is given for given in prompt)
        ]
        messages = context + turns
        if not replies and self._source.train_on != "all":
            raise BadRowError("the conversation has no reply from the assistant")
        trained = [index for index in replies if messages[index].get("weight") != 0]
        last_only = self._source.train_on == "last"
        return Conversation(messages, read_tools(fields.get("tools")), tuple(trained[-1:] if last_only else trained))


def _plain(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").split())


def _optional_text(fields: Fields, key: str) -> str:
    value = fields.get(key)
    text = "" if value is None or value != value else as_text(value, repr(key))  # pandas writes NaN for an empty cell
    return text if text.strip() else ""


def _history(fields: Fields) -> list[Message]:
    history = from_json(fields.get("history"), "'history'") or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise BadRowError(f"'history' must be a list of [instruction, reply] pairs, and is {excerpt(history)}")
    return [
        {"role": role, "content": as_text(text, "'history'")}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _alpaca_completion(fields: Fields) -> Completion:
    given = _optional_text(fields, "input")
    prompt = _ALPACA_PROMPT.format(
        pairing=", paired with an input that provides further context" if given else "",
        instruction=as_text(fields["instruction"], "'instruction'"),
        input=f"### Input:\n{given}\n\n" if given else "",
    )
    return Completion(prompt, as_text(fields.get("output", fields.get("completion")), "'output'"))


def _pair_of_texts(chosen: str, rejected: str) -> Example:
    """Two whole transcripts: the prompt is the words that they begin with in common."""
    shared = chosen[: common_length(chosen, rejected)]
    prompt = shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)]
    if not prompt.strip():
        raise BadRowError("the pair has no prompt; name its column, as in columns = {prompt = '...'}")
    return tuple(Completion(prompt, text[len(prompt) :]) for text in (chosen, rejected))


def _tokens(fields: Fields, side: str) -> Tokens:
    input_ids = _integers(fields, f"{side}input_ids")
    columns = {
        key: _integers(fields, key)
        for key in (f"{side}labels", f"{side}attention_mask", "completion_mask", "assistant_masks")
        if key in fields and key.startswith(side)
    }
    for key, values in columns.items():
        if len(values) != len(input_ids):
            raise BadRowError(f"'{key}' has {len(values)} entries and '{side}input_ids' {len(input_ids)}")
    labels = columns.get(f"{side}labels", input_ids)
    for key in columns.keys() & {"completion_mask", "assistant_masks"}:
        labels = np.where(columns[key], labels, IGNORED)
    if (mask := columns.get(f"{side}attention_mask")) is not None:
        input_ids, labels = input_ids[mask != 0], labels[mask != 0]
    if not len(input_ids):
        raise BadRowError(f"'{side}input_ids' holds no tokens")
    return Tokens(input_ids, labels)


def _integers(fields: Fields, key: str) -> NDArray[np.int64]:
    value = from_json(fields[key], repr(key))
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    is_whole = array.dtype.kind in "ib" or (array.dtype.kind == "f" and ((abs(array) < 2**53) & (array % 1 == 0)).all())
    if array.ndim != 1 or not is_whole:
        raise BadRowError(f"'{key}' must be a list of whole numbers, and is {excerpt(value)}")
    return array.astype(np.int64)
