"""What a chat template writes around a reply, learned by rendering small conversations with it."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lorapipe.dataloader.examples import BadRowError, Message
from lorapipe.errors import UserError

_ASKED, _REPLIED, _FOLLOWED, _ENDED, _TOOL = "Qz1asked", "Qz2replied", "Qz3followed", "Qz4ended", "qz5tool"
_USER = {"role": "user", "content": _ASKED}
_REPLY = {"role": "assistant", "content": _REPLIED}
_LAST_REPLY = {"role": "assistant", "content": _ENDED}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "look_up", "arguments": {"word": _REPLIED}}}],
}
_RESULT = {"role": "tool", "content": _FOLLOWED}
_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "A."}}, "required": ["word"]}
_TOOLS = [{"type": "function", "function": {"name": "look_up", "description": _TOOL, "parameters": _PARAMETERS}}]

USE_A_TOOL_TEMPLATE = "Set chat_template = 'chatml' or 'llama3', which write them, or give a .jinja file that does"


@dataclass(frozen=True)
class Opening:
    """The text between a message's content and the reply to it."""

    prompted: str
    """All that the model is given when it generates."""
    certain: str
    """The start of that which every reply has. Earlier replies may lack the rest, such as an opened thought."""


@dataclass(frozen=True)
class Closing:
    stops: tuple[str, ...]
    """The markers that end a reply, inside a conversation or at its end."""
    unwritten: str = ""
    """What a conversation's last reply lacks, where the template ends a turn with the next role's marker."""


@dataclass(frozen=True)
class _CallStyle:
    arguments_as_text: bool = False
    needs_ids: bool = False


class Grammar:
    def __init__(self, tokenizer: Any, template: str | None, end_tokens: frozenset[str]) -> None:
        self._tokenizer, self._template = tokenizer, template
        added = sorted((token for token in tokenizer.get_added_vocab() if token.strip()), key=len, reverse=True)
        self.markers = frozenset(added)
        self._units = re.compile("|".join([*map(re.escape, added), r"<[^<>\s]+>", r"\w+", r"(?s:.)"]))
        self._split: dict[str, list[str]] = {}
        try:
            asked = _after(self.render([_USER]), _ASKED)
            self._end_tokens = end_tokens
            self._enders = end_tokens | set(self._markers_in(asked)[:1])
            self.after_user = self._opening([_USER], _ASKED, None)
            self.header = self.after_user.certain[self.shared(asked, self.after_user.certain) :].lstrip()
            self.text_closing = self._text_closing()
            self.turn_markers = {*self._markers_in(self.header)[:1], *self.text_closing.stops}
        except BadRowError as error:
            raise UserError(
                f"The replies cannot be found in what this chat template writes: {error}. "
                "Set chat_template to 'chatml', 'llama3', 'tulu', 'alpaca' or a .jinja file."
            ) from None

    def render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=self._template, add_generation_prompt=prompt, tokenize=False
            )
        except Exception as error:  # A template is a program, and fails in any way that one can.
            raise BadRowError(f"the chat template fails with: {error}") from None

    def shared(self, expected: str, text: str, at: int = 0) -> int:
        """How much of `expected` stands in `text` at that place, never ending inside a marker or a word."""
        if text.startswith(expected, at):
            return len(expected)
        if expected not in self._split:
            self._split[expected] = self._units.findall(expected)
        length = 0
        for unit in self._split[expected]:
            if not text.startswith(unit, at + length):
                break
            length += len(unit)
        return length

    def adapt_calls(self, messages: list[Message]) -> list[Message]:
        return _styled(messages, self._call_style)

    @cached_property
    def writes_tools(self) -> bool:
        return _TOOL in self.render([_USER, _REPLY], _TOOLS)

    @cached_property
    def after_tool(self) -> Opening:
        return self._opening(self.adapt_calls([_USER, _CALL, _RESULT]), _FOLLOWED, _TOOLS)

    @cached_property
    def call_closing(self) -> Closing:
        final, inner = self._closings(self.adapt_calls([_USER, _CALL, _RESULT]), _TOOLS)
        if self.text_closing.unwritten:
            stops = self._markers_in(inner[self.shared(final, inner) :])[:1]
            return Closing(tuple(stops), "".join(stops))
        if not self.markers.intersection(self.text_closing.stops):
            return self.text_closing
        enders = self._end_tokens | set(self.text_closing.stops)
        last, within = ([marker for marker in self._markers_in(text) if marker in enders] for text in (final, inner))
        last = last[:1] or self._markers_in(final)[-1:]
        return Closing(tuple(last if last and last[0] in inner else last + within[:1]))

    @cached_property
    def _call_style(self) -> _CallStyle:
        for style in (_CallStyle(), _CallStyle(False, True), _CallStyle(True, False), _CallStyle(True, True)):
            try:
                text = self.render(_styled([_USER, _CALL, _RESULT, _LAST_REPLY], style), _TOOLS)
            except BadRowError:
                continue
            if _REPLIED in text and _FOLLOWED in text and f"'word': '{_REPLIED}'" not in text:
                return style
        raise UserError(f"the row has tool calls, and the chat template leaves them out. {USE_A_TOOL_TEMPLATE}")

    def _opening(self, before: list[Message], anchor: str, tools: list[Any] | None) -> Opening:
        unprompted = _after(self.render(before, tools), anchor)
        prompted = _after(self.render(before, tools, prompt=True), anchor)
        more = [{"role": "user", "content": "More"}, {"role": "assistant", "content": "Yes"}]
        inner, *others = (
            _after(self.render(before + rest, tools), anchor).partition(_ENDED)[0]
            for rest in ([_LAST_REPLY, *more], [_LAST_REPLY], [{**_LAST_REPLY, "reasoning_content": "Qz6thought"}])
        )
        if prompted == unprompted and inner[self.shared(prompted, inner) :].strip():
            # The template has no generation prompt, so all that comes before an earlier reply is its header.
            prompted = inner.rstrip(" ")
        certain = prompted[: min(self.shared(prompted, text) for text in (inner, *others))]
        if len(certain) <= self.shared(unprompted, prompted) < len(prompted.rstrip()) and inner != certain:
            raise BadRowError(f"it prompts for a reply with {prompted!r}, but begins one with {inner!r}")
        return Opening(prompted, certain)

    def _text_closing(self) -> Closing:
        final, inner = self._closings([_USER, _REPLY, {"role": "user", "content": _FOLLOWED}], None)
        own = final[: self.shared(final, inner)].rstrip()
        if own and not self._markers_in(own) and self._stop_in(inner) not in self._enders:
            return Closing((own.lstrip(),))  # A marker that this tokenizer spells in pieces.
        if self.header and (markers := self._markers_in(own)):
            # Without a header of its own, the template may be ending every conversation with a generation prompt.
            return Closing((next((marker for marker in markers if marker in self._end_tokens), markers[-1]),))
        last, within = self._stop_in(final), self._stop_in(inner)
        unwritten = inner[len(own) : inner.index(within) + len(within)] if within and not last else ""
        return Closing(tuple(dict.fromkeys(filter(None, (last, within)))), unwritten)

    def _closings(self, messages: list[Message], tools: list[Any] | None) -> tuple[str, str]:
        """What follows the second message's text when it ends the conversation, and when the third follows."""
        final = _after(self.render(messages[:2], tools), _REPLIED)
        inner = _after(self.render([*messages, _LAST_REPLY], tools), _REPLIED)
        if _FOLLOWED not in inner:
            raise BadRowError("it leaves out the turns after the first reply")
        return final, inner.partition(_FOLLOWED)[0]

    def _stop_in(self, text: str) -> str:
        markers = self._markers_in(text)
        return next((marker for marker in markers if marker in self._enders), markers[0] if markers else "")

    def _markers_in(self, text: str) -> list[str]:
        return [unit for unit in self._units.findall(text) if unit in self.markers]


def _after(text: str, word: str) -> str:
    if word not in text:
        raise BadRowError("it leaves out the text of a message")
    return text.rpartition(word)[2]


def _styled(messages: list[Message], style: _CallStyle) -> list[Message]:
    """Calls as the template needs them. Results answer the calls before them in order, unless they say otherwise."""
    styled: list[Message] = []
    unanswered: list[dict[str, Any]] = []
    for message in messages:
        if "tool_calls" in message:
            calls = [dict(call) for call in message["tool_calls"]]
            for number, call in enumerate(calls):
                if style.needs_ids:
                    call.setdefault("id", f"c{len(styled):05}{number:03}")
                if style.arguments_as_text:
                    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
                    call["function"] = {**call["function"], "arguments": arguments}
            message, unanswered = {**message, "tool_calls": calls}, list(calls)
        elif message["role"] == "tool" and unanswered and "tool_call_id" not in message:
            call = unanswered.pop(0)
            identity = {"tool_call_id": call["id"]} if "id" in call else {}
            message = {"name": call["function"]["name"], **identity, **message}
        styled.append(message)
    return styled
