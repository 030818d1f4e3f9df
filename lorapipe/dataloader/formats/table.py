"""The row formats, the names that their columns go by, and which format a row's columns make."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lorapipe.dataloader.examples import BadRowError, excerpt
from lorapipe.dataloader.formats.fields import plain
from lorapipe.dataloader.source import Source
from lorapipe.errors import did_you_mean
from lorapipe.objectives import RowKind

PROMPT_NAMES = (
    *("prompt", "instruction", "instructions", "question", "query", "problem", "human", "user"),
    *("input_text", "text_input", "inputs", "input"),
)
REPLY_NAMES = (
    *("completion", "response", "output", "answer", "solution", "assistant", "gpt", "bot", "reply"),
    *("output_text", "outputs", "target", "targets"),
)
REASONING_NAMES = ("reasoning_content", "reasoning", "thinking", "thought")
_CONVERSATION_NAMES = ("contents", "dialog", "dialogue", "chat", "turns")
_PROMPT_MATERIAL = ("choices", "options", "passage", "article", "document", "documents", "schema", "table")
_SYNONYMS = {
    **dict.fromkeys(("conversations", "conversation"), "messages"),
    **dict.fromkeys(("system_prompt", "system_message", "system_instruction"), "system"),
    **dict.fromkeys(("functions", "available_tools"), "tools"),
    **dict.fromkeys(("reasoning_content", "thinking"), "reasoning"),
    **{f"chosen_{key}": key for key in ("input_ids", "labels", "attention_mask")},
    "response": "completion",
}
_OPTIONAL = {"system", "tools", "input", "context", "history", "reasoning"}


@dataclass(frozen=True)
class Format:
    name: str
    needs: Mapping[str, Sequence[str]]
    """For each column that it must have, the names that will do."""


def _exactly(name: str, *keys: str) -> Format:
    return Format(name, {key: (key,) for key in keys})


# The first format whose columns are all there wins, so the looser names count only where nothing else fits.
_USUAL = (
    _exactly("pretokenized", "input_ids"),
    _exactly("preference", "chosen", "rejected"),
    _exactly("messages", "messages"),
    _exactly("prompt and completion", "prompt", "completion"),
    _exactly("alpaca", "instruction", "output"),
    _exactly("alpaca", "instruction", "completion"),
    _exactly("text", "text"),
)
_LOOSE = (
    Format(
        "preference",
        {
            "chosen": ("chosen", "preferred_output", "chosen_response", "response_chosen", "preferred", "completion"),
            "rejected": ("rejected", "non_preferred_output", "rejected_response", "response_rejected", "dispreferred"),
        },
    ),
    Format("preference", {"messages": ("messages",), "rejected": ("rejected_response",)}),
    Format("scored pair", {"messages": ("contents",), "completions": ("completions",)}),
    Format("messages", {"messages": _CONVERSATION_NAMES[:1]}),
    Format("prompt and completion", {"prompt": PROMPT_NAMES[:-1], "completion": REPLY_NAMES}),
    Format("prompt and completion", {"prompt": ("input",), "completion": REPLY_NAMES}),
    Format("messages", {"messages": _CONVERSATION_NAMES[1:]}),
)
_BARE = (_exactly("prompt", "prompt"), _exactly("instruction", "instruction"))
_LOOSE_BARE = (Format("prompt", {"prompt": PROMPT_NAMES[:-1]}), Format("prompt", {"prompt": ("input",)}))
_FORMATS_OF_TYPE = {
    "pretokenized": ("pretokenized",),
    "preference": ("preference", "scored pair"),
    "chat": ("messages", "prompt and completion", "alpaca"),
    "alpaca": ("alpaca",),
    **dict.fromkeys(("textfile", "doclist", "completion"), ("text",)),
}


class FormatTable:
    """The formats that one source allows, with the names that its `columns` gives."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._mapped = {plain(name): key for key, name in source.columns.items() if key not in ("role", "content")}
        self._ignored = {plain(name) for name in source.ignore_columns}
        allowed = _FORMATS_OF_TYPE.get(source.dataset_type or "")
        usual, loose = ([each for each in tier if not allowed or each.name in allowed] for tier in (_USUAL, _LOOSE))
        # What `columns` names comes first: a file may hold both `messages` and the `text` that was asked for.
        asked = set(self._mapped.values())
        self._usual = sorted(
            usual, key=lambda each: not (each.needs.keys() <= asked or asked & {*each.needs} - {"prompt"})
        )
        self._formats = self._usual + (loose if source.dataset_type != "alpaca" else [])
        if source.rows == RowKind.PROMPTS:
            self._usual = [*_BARE[:1], *self._usual]
            formats = [*self._formats, *_BARE, *_LOOSE_BARE]
            self._formats = sorted(formats, key=lambda each: each.name == "text" and "text" not in asked)

    def is_header(self, names: Sequence[str]) -> bool:
        present = {self._key(name) for name in names}
        return any(all(present.intersection(given) for given in each.needs.values()) for each in self._formats)

    def match(self, row: Mapping[str, Any]) -> tuple[str, dict[str, str]]:
        """The format's name, and the row's column for each key. Columns of no format are their own keys."""
        columns = self._columns(row)
        is_response = isinstance(row.get(columns.get("input", "")), list)  # OpenAI's Responses API
        if is_response and "instructions" in columns and "system" not in columns:
            columns["system"] = columns.pop("instructions")
        is_prompt = self._source.rows == RowKind.PROMPTS
        is_whole_prompt = is_prompt and "prompt" in columns
        for each in self._formats:
            found = {key: [name for name in names if name in columns] for key, names in each.needs.items()}
            if not all(found.values()):
                continue
            if is_prompt and each.name == "prompt and completion" and len(found["completion"]) > 1:
                continue  # A prompt needs no reply, so it does not matter which column is that.
            for key, names in found.items():
                if len(names) > 1 and key not in names:
                    candidates = " or ".join(repr(columns[name]) for name in names)
                    raise BadRowError(f"{candidates} could be the {key}. Say which, as in columns = {{{key} = '...'}}")
                columns[key] = columns.pop(key if key in names else names[0])
            material = [columns[key] for key in _PROMPT_MATERIAL if key in columns]
            if material and each in (*_LOOSE, *_LOOSE_BARE) and not is_whole_prompt:
                raise BadRowError(
                    f"the column {material[0]!r} may belong in the prompt. "
                    f"Set columns = {{input = {material[0]!r}}} if it does, or else ignore_columns = {material}"
                )
            return each.name, columns
        if is_response and self.is_header(["messages"]):
            columns["messages"] = columns.pop("input")
            return "messages", columns
        raise BadRowError(self._why_unknown(row))

    def _key(self, name: str) -> str:
        spelled = plain(name)
        if spelled in self._mapped:
            return self._mapped[spelled]
        key = _SYNONYMS.get(spelled, spelled)
        return f"unused {spelled}" if key in self._mapped.values() or spelled in self._ignored else key

    def _columns(self, row: Mapping[str, Any]) -> dict[str, str]:
        columns: dict[str, str] = {}
        given = [name for name, value in row.items() if value is not None]
        for name in sorted(given, key=lambda name: plain(name) in _SYNONYMS):
            if plain(name) in self._ignored and plain(name) not in self._mapped:
                continue
            key = self._key(name)
            key = f"unused {plain(name)}" if key in columns and plain(columns[key]) != plain(name) else key
            if columns.setdefault(key, name) != name:
                raise BadRowError(f"the columns {columns[key]!r} and {name!r} cannot be told apart")
        for key in set(self._mapped.values()) - columns.keys() - _OPTIONAL:
            name = self._source.columns[key]
            if any(plain(present) == plain(name) for present in row):
                raise BadRowError(f"the column {name!r} is null")
            raise BadRowError(f"there is no column {name!r}, only {excerpt(list(row), 300)}.{did_you_mean(name, row)}")
        return columns

    def _why_unknown(self, row: Mapping[str, Any]) -> str:
        if nulls := [name for name, value in row.items() if value is None and self.is_header(list(row))]:
            needed = (name for name in nulls if not self.is_header([other for other in row if other != name]))
            return f"the column {next(needed, nulls[0])!r} is null"
        known = "; ".join(" + ".join(sorted(each.needs)) for each in self._usual)
        keys = {"text": ["text"], "preference": ["prompt", "chosen", "rejected"], "pretokenized": ["input_ids"]}
        wanted = keys.get(self._usual[0].name) if self._source.dataset_type else None
        wanted = ["prompt"] if self._source.rows == RowKind.PROMPTS else wanted
        wanted = wanted or (["prompt", "completion"] if len(row) > 1 else ["text"])
        mapping = ", ".join(f"{key} = '...'" for key in wanted)
        return (
            f"the columns {excerpt(list(row), 300)} make no known format ({known}). "
            f"Say which holds what, as in columns = {{{mapping}}}"
        )
