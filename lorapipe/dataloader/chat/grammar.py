"""What a chat template writes around a reply, learned by rendering small conversations with it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from itertools import count
from typing import Any

from lorapipe.dataloader.chat.reasoning import ThoughtMarks
from lorapipe.dataloader.examples import BadRowError, Message
from lorapipe.errors import UserError

_ASKED, _REPLIED, _FOLLOWED, _ENDED, _TOOL = "Qz1asked", "Qz2replied", "Qz3followed", "Qz4ended", "qz5tool"
_THOUGHT = "Qz6thought"
_USER: Message = {"role": "user", "content": _ASKED}
_REPLY = {"role": "assistant", "content": _REPLIED}
_LAST_REPLY: Message = {"role": "assistant", "content": _ENDED}
_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "look_up", "arguments": {"word": _REPLIED}}}],
}
_TWO_CALLS = {**_CALL, "tool_calls": _CALL["tool_calls"] * 2}
_RESULT: Message = {"role": "tool", "content": _FOLLOWED}
_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "A."}}, "required": ["word"]}
_TOOLS = [{"type": "function", "function": {"name": "look_up", "description": _TOOL, "parameters": _PARAMETERS}}]

_CLOCK = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")

SET_A_TEMPLATE = "Set chat_template to 'chatml', 'llama3', 'tulu', 'alpaca' or a .jinja file."
USE_A_TOOL_TEMPLATE = "Set chat_template = 'chatml' or 'llama3', which write them, or give a .jinja file that does"


@dataclass(frozen=True)
class Opening:
    """The text between a message's content and the reply to it."""

    prompted: str
    """All that the model is given when it generates."""
    certain: str
    """The start of that which every reply has. Earlier replies may lack the rest, such as an opened thought."""
    earlier: str
    """All that stands before the text of a plain reply in the middle of a conversation."""


@dataclass(frozen=True)
class Closing:
    stops: tuple[str, ...]
    """The markers that end a reply, inside a conversation or at its end."""
    unwritten: str = ""
    """What a conversation's last reply lacks, where the template ends a turn with the next role's marker."""


@dataclass(frozen=True)
class _CallStyle:
    arguments_as_text: bool
    id_form: str
    """For calls that have no id. Some templates want nine characters, and some write the id in place of the name."""


_CALL_STYLES = [
    _CallStyle(as_text, id_form)
    for as_text in (False, True)
    for id_form in ("", "c{count:08}", "functions.{name}:{count}")
]


class Grammar:
    def __init__(
        self, tokenizer: Any, template: str | None, end_tokens: frozenset[str], day: date, variables: Mapping[str, Any]
    ) -> None:
        self._tokenizer = tokenizer
        # A tokenizer may hold a second template for rows with tools.
        plain, for_tools = (tokenizer.get_chat_template(template, tools) for tools in (None, _TOOLS))
        self._plain_template, self._tools_template = _on_day(plain, day), _on_day(for_tools, day)
        self.writes_date = bool(_CLOCK.search(plain + for_tools))
        self._words = frozenset(re.findall(r"\w+", plain + for_tools))
        self._variables = {name: value for name, value in variables.items() if self.reads(name)}
        added = sorted((token for token in tokenizer.get_added_vocab() if token.strip()), key=len, reverse=True)
        self.markers = frozenset(added)
        self._units = re.compile("|".join([*map(re.escape, added), r"<[^<>\s]+>", r"\w+", r"(?s:.)"]))
        self._split: dict[str, list[str]] = {}
        self._wants_parts = not self._writes(_USER) and self._writes(_in_parts(_USER))
        try:
            asked = _after(self.render([_USER]), _ASKED)
            self._end_tokens = end_tokens
            self._enders = end_tokens | set(self._markers_in(asked)[:1])
            self._openers = set(self._markers_in(asked)) - self._enders
            self.after_user = self._opening([_USER], _ASKED, None)
            self.header = self.after_user.certain[self.shared(asked, self.after_user.certain) :].lstrip()
            self.text_closing = self._text_closing()
            self.turn_markers = {*self._markers_in(self.header)[:1], *self.text_closing.stops}
        except BadRowError as error:
            raise UserError(
                f"The replies cannot be found in what this chat template writes: {error}. {SET_A_TEMPLATE}"
            ) from None

    def render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        return self.render_each([messages], tools, prompt)[0]

    def render_each(
        self, conversations: list[list[Message]], tools: list[Any] | None, prompt: bool = False
    ) -> list[str]:
        if self._wants_parts:
            conversations = [[*map(_in_parts, messages)] for messages in conversations]
        return self._apply(conversations, tools, prompt)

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

    def reads(self, name: str) -> bool:
        """Whether the template has a use for this variable, or this field of a message."""
        return name in self._words

    def without_stop(self, reply: str) -> str:
        """Some data ends its replies with the stop token, which the template writes too."""
        while (trimmed := reply.rstrip()).endswith(self._endings):
            reply = trimmed.removesuffix(next(filter(trimmed.endswith, self._endings)))
        return reply

    def adapt_calls(self, messages: list[Message]) -> list[Message]:
        return _styled(messages, self._call_style)

    @cached_property
    def bos(self) -> str:
        """Empty unless the template writes it."""
        token = self._tokenizer.bos_token or ""
        is_written = token not in self.turn_markers and self.render([_USER]).startswith(token)
        return token if is_written else ""

    @cached_property
    def reply_ending(self) -> str:
        """What follows the text of a last reply, through its stop token."""
        final = _after(self.render([_USER, _REPLY]), _REPLIED) + self.text_closing.unwritten
        return final[
            : min((final.index(stop) + len(stop) for stop in self.text_closing.stops if stop in final), default=0)
        ]

    @cached_property
    def thought_marks(self) -> ThoughtMarks:
        """Some templates write reasoning only before a tool call. Without any way of their own, it is `<think>`."""
        for reply, tools in ((_REPLY, None), (_CALL, _TOOLS)):
            try:
                plain, reasoned = (
                    _after(self.render([_USER, {**reply, **more}], tools), _ASKED + self.after_user.certain)
                    for more in ({}, {"reasoning_content": _THOUGHT})
                )
            except BadRowError:
                continue
            if _THOUGHT in reasoned and "</think>" not in reasoned and reasoned.endswith(plain):
                return ThoughtMarks(*reasoned.removesuffix(plain).split(_THOUGHT, 1))
        return ThoughtMarks()

    @cached_property
    def reads_inline_reasoning(self) -> bool:
        written = _after(self.render([_USER, {**_REPLY, "content": f"<think>{_THOUGHT}</think>{_REPLIED}"}]), _ASKED)
        return written.count("</think>") < 2 and self.thought_marks == ThoughtMarks()

    @cached_property
    def _endings(self) -> tuple[str, ...]:
        endings = {*self.text_closing.stops, *self._markers_in(self.reply_ending), self._tokenizer.eos_token}
        return tuple(sorted(endings & self.markers))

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
        """The plainest style in which the template writes calls and results. It must tell results apart, if it can."""
        for probe in ([_TWO_CALLS, _RESULT, _RESULT, _CALL, _RESULT], [_CALL, _RESULT]):
            for style in _CALL_STYLES:
                try:
                    text = self.render(_styled([_USER, *probe, _LAST_REPLY], style), _TOOLS).rpartition(_ASKED)[2]
                except BadRowError:
                    continue
                has_calls = "look_up" in text and _REPLIED in text and f"'word': '{_REPLIED}'" not in text
                if has_calls and text.count(_FOLLOWED) >= probe.count(_RESULT):
                    return style
        raise UserError(f"the row has tool calls, and the chat template leaves them out. {USE_A_TOOL_TEMPLATE}")

    def _apply(self, conversations: list[list[Message]], tools: list[Any] | None, prompt: bool) -> list[str]:
        try:
            return self._tokenizer.apply_chat_template(
                conversations,
                tools=tools,
                chat_template=self._tools_template if tools else self._plain_template,
                add_generation_prompt=prompt,
                tokenize=False,
                **self._variables,
            )
        except Exception as error:  # A template is a program, and fails in any way that one can.
            raise BadRowError(f"the chat template fails with: {error}") from None

    def _writes(self, question: Message) -> bool:
        try:
            return _ASKED in self._apply([[question]], None, False)[0]
        except BadRowError:
            return False

    def _opening(self, before: list[Message], anchor: str, tools: list[Any] | None) -> Opening:
        unprompted = _after(self.render(before, tools), anchor)
        prompted = _after(self.render(before, tools, prompt=True), anchor)
        more = [{"role": "user", "content": "More"}, {"role": "assistant", "content": "Yes"}]
        inner, *others = (
            _after(self.render(before + rest, tools), anchor).partition(_ENDED)[0]
            for rest in ([_LAST_REPLY, *more], [_LAST_REPLY], [{**_LAST_REPLY, "reasoning_content": _THOUGHT}])
        )
        if prompted == unprompted and inner[self.shared(prompted, inner) :].strip():
            # The template has no generation prompt, so all that comes before an earlier reply is its header.
            prompted = inner.rstrip(" ")
        header_start = self.shared(unprompted, prompted)
        if not prompted[header_start : self.shared(prompted, inner)].strip():
            prompted = self._spaced_as(inner, prompted)
        certain = prompted[: min(self.shared(prompted, text) for text in (inner, *others))]
        if not certain[header_start:].strip() and prompted[header_start:].strip() and inner != certain:
            raise BadRowError(f"it prompts for a reply with {prompted!r}, but begins one with {inner!r}")
        return Opening(prompted, certain, inner)

    def _spaced_as(self, written: str, prompted: str) -> str:
        """Sloppy templates put other white space around a header in the prompt than in a conversation."""
        units = [re.escape(unit) for unit in self._units.findall(prompted) if unit.strip()]
        match = re.match("".join(rf"\s*{unit}" for unit in units), written)
        if not match or written.startswith(prompted.rstrip()):
            return prompted
        return match.group() + prompted[len(prompted.rstrip()) :]

    def _text_closing(self) -> Closing:
        final, inner = self._closings([_USER, _REPLY, {"role": "user", "content": _FOLLOWED}], None)
        own = final[: self.shared(final, inner)].rstrip()
        if own and not self._markers_in(own) and self._stop_in(inner) not in self._enders:
            return Closing((own.lstrip(),))  # A marker that this tokenizer spells in pieces.
        if self.header and (markers := self._markers_in(own)):
            # Without a header of its own, the template may be ending every conversation with a generation prompt.
            markers = [marker for marker in markers if marker not in self._openers] or markers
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


def _on_day(template: str, day: date) -> str:
    """With its clock stopped, so that a row's tokens do not depend on when it is read."""
    return _CLOCK.sub(lambda call: f"{call[1]}{day.strftime(call[2])}{call[1]}", template)


def _in_parts(message: Message) -> Message:
    """Some templates of models that also see images read only this form."""
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def _after(text: str, word: str) -> str:
    if word not in text:
        raise BadRowError("it leaves out the text of a message")
    return text.rpartition(word)[2]


def _styled(messages: list[Message], style: _CallStyle) -> list[Message]:
    """Calls as the template needs them. Results answer the calls before them in order, unless they say otherwise."""
    styled: list[Message] = []
    unanswered: list[dict[str, Any]] = []
    counter = count()
    for message in messages:
        if "tool_calls" in message:
            calls = [dict(call) for call in message["tool_calls"]]
            for call in calls:
                if style.id_form:
                    call.setdefault("id", style.id_form.format(name=call["function"]["name"], count=next(counter)))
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
