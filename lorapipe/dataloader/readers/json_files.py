"""JSON Lines, JSON arrays, runs of indented objects and `{"data": [...]}`, told apart by content."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import IO, Any

from lorapipe.dataloader.examples import BadRowError
from lorapipe.dataloader.readers.files import open_text
from lorapipe.dataloader.readers.json_rows import parse_json
from lorapipe.dataloader.readers.json_stream import BLANK, JsonStream
from lorapipe.dataloader.readers.limits import MAX_ROW_CHARACTERS, TOO_LONG
from lorapipe.dataloader.readers.record import IsHeader, Record, Unread
from lorapipe.errors import UserError

_BLOCK = 2**20
_MOST_WRAPPER_KEYS = 1000
# Keys of a row that hold lists of objects, which are never the rows themselves.
_PARTS_OF_A_ROW = frozenset(
    (
        *("messages", "conversations", "conversation", "contents", "content", "parts", "dialog", "dialogue", "turns"),
        *("chat", "utterances", "history", "input", "output", "prompt", "completion", "response", "chosen"),
        *("rejected", "preferred_output", "non_preferred_output", "system", "tools", "functions", "tool_calls"),
    )
)
# Keys that hold the rows even if their columns are unknown, so that the message can name those.
_ROWS = ("data", "rows", "examples", "records", "items", "instances", "samples", "dataset", "train")
_FOR_EVERY_ROW = ("system", "system_prompt", "system_instruction", "systeminstruction", "instruction", "tools")
_SPEAKER_KEYS = ("role", "from", "speaker", "author", "sender")
_SPEAKERS = ("system", "developer", "user", "human", "prompter", "assistant", "gpt", "model", "bot", "ai")


@dataclass
class _Outline:
    """The object that a file begins with."""

    keys: list[str] = field(default_factory=list)
    lists_of_rows: list[str] = field(default_factory=list)
    lists_named_as_rows: list[str] = field(default_factory=list)


def read_json(path: Path, is_header: IsHeader, ignored: Collection[str], unread: Unread) -> Iterator[Record]:
    """The keys beside a list of rows go into `unread`, unless they are `ignored`."""
    ignored = {name.casefold() for name in ignored}
    with open_text(path) as file:
        has_one_row_a_line = _has_one_row_a_line(file)
    with open_text(path) as file:
        wrapper = _outline_wrapper(JsonStream(path, file), is_header)
    with open_text(path) as file:
        if wrapper is None:
            yield from _read_lines(path, file) if has_one_row_a_line else JsonStream(path, file).records()
            return
        lists = wrapper.lists_of_rows or wrapper.lists_named_as_rows
        lists = [key for key in lists if key.casefold() not in ignored] or lists
        if len(lists) > 1:
            raise UserError(
                f"{path}: it holds several lists of rows, {lists}. Give each a file of its own, "
                "or name those to leave out in ignore_columns."
            )
        others = {key for key in wrapper.keys if key != lists[0] and key.casefold() not in ignored}
        if shared := sorted(key for key in others if key.casefold() in _FOR_EVERY_ROW):
            raise UserError(
                f"{path}: {shared[0]!r} stands beside the rows in {lists[0]!r}, and would not be trained. "
                "Put it in each row, or name it in ignore_columns."
            )
        unread.keys.update(others)
        stream = JsonStream(path, file)
        stream.peek()
        for key in stream.keys():  # noqa: SIM118
            if key == lists[0] and stream.peek() == "[":
                yield from stream.list_records()
                return
            stream.skip()


def _outline_wrapper(stream: JsonStream, is_header: IsHeader) -> _Outline | None:
    """None unless the whole file is one object around rows. A key after the list may still show it to be a row."""
    if stream.peek() != "{":
        return None
    outline = _Outline()
    try:
        for key in stream.keys():  # noqa: SIM118
            outline.keys.append(key)
            if is_header(outline.keys) or len(outline.keys) > _MOST_WRAPPER_KEYS:
                return None
            if stream.peek() != "[" or key.casefold() in _PARTS_OF_A_ROW:
                stream.skip()
                continue
            for number, _ in enumerate(stream.items()):
                item = stream.value()
                if number == 0 and not _is_message(item):
                    if isinstance(item, dict) and is_header(list(item)):
                        outline.lists_of_rows.append(key)
                    elif key.casefold() in _ROWS:
                        outline.lists_named_as_rows.append(key)
    except UserError:
        if outline.lists_of_rows:
            raise
        return None  # A broken first row, which is named, or skipped, when it is read as one.
    return outline if (outline.lists_of_rows or outline.lists_named_as_rows) and not stream.peek() else None


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and any(
        key.casefold() in _SPEAKER_KEYS and isinstance(value, str) and value.casefold() in _SPEAKERS
        for key, value in item.items()
    )


def _has_one_row_a_line(file: IO[str]) -> bool:
    lines = (line.strip(BLANK) for line in iter(lambda: file.readline(_BLOCK), ""))
    first, second = [*islice(filter(None, lines), 2), "", ""][:2]
    if first.startswith("["):
        return first.endswith("]") and second.startswith("[") and second.endswith("]")
    is_open = first.endswith(("{", "[", ",")) and not first.endswith("},")
    return not is_open or (second.startswith("{") and second.endswith("}") and not first.endswith("["))


def _read_lines(path: Path, file: IO[str]) -> Iterator[Record]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 2), ""), start=1):
        place = f"{path}, line {number}"
        if len(line) - line.endswith("\n") > MAX_ROW_CHARACTERS:
            yield Record(place, BadRowError(TOO_LONG))
            while line and not line.endswith("\n"):
                line = file.readline(_BLOCK)
        elif text := line.strip(BLANK).removesuffix(","):
            try:
                value = parse_json(text)
            except BadRowError as error:
                value = error
            yield Record(place, value, len(text))
