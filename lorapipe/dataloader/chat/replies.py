"""Finding the replies in a rendered conversation.

The conversation is rendered twice: as it is, and with a tag at each end of every message's text. If the second, less
its tags, equals the first, then the tags say exactly where each message lies, whatever the messages quote. A reply
begins where the generation prompt would end, and runs through the first stop marker after its text.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from lorapipe.dataloader.chat.grammar import USE_A_TOOL_TEMPLATE, Grammar
from lorapipe.dataloader.examples import BadRowError, Conversation, Message
from lorapipe.errors import UserError

# Letters and digits pass through trimming and JSON escaping unchanged.
_TAG = re.compile(r"Zq7x(\d+)([be])x7qZ")
# Templates test how some messages begin and end, so the second try sets its tags further in.
_INSETS = (0, 24)


@dataclass(frozen=True)
class Reply:
    start: int
    end: int
    stop: str
    """The token that ends it; empty when the template has none."""


@dataclass
class Rendered:
    text: str
    replies: list[Reply]
    """Those to train."""
    notes: list[str] = field(default_factory=list)


def render_conversation(grammar: Grammar, conversation: Conversation) -> Rendered:
    messages, tools = conversation.messages, conversation.tools
    if any("tool_calls" in message for message in messages):
        messages = grammar.adapt_calls(messages)
    text = grammar.render(messages, tools)
    if tools and not grammar.writes_tools and not _describes(messages[0], tools):
        raise UserError(f"the row defines tools, and the chat template leaves them out. {USE_A_TOOL_TEMPLATE}")
    return _Layout(grammar, messages, tools, text).find(conversation.trained)


def _describes(message: Message, tools: list[dict[str, Any]]) -> bool:
    return message["role"] == "system" and all(str(tool["function"]["name"]) in message["content"] for tool in tools)


class _Layout:
    def __init__(self, grammar: Grammar, messages: list[Message], tools: list[Any] | None, text: str) -> None:
        self.grammar, self.messages, self.tools, self.text = grammar, messages, tools, text
        self.begins: dict[int, int] = {}
        self.ends: dict[int, int] = {}
        self.notes: list[str] = []
        if not any(self._locate_messages(inset) for inset in _INSETS):
            raise _unsure("it rewrites the messages' text")
        for index, message in enumerate(messages):
            if index in self.ends or "tool_calls" in message or not message["content"].strip():
                continue
            if message["role"] != "system":
                raise BadRowError(f"the chat template leaves out or cuts message {index + 1} ({message['role']})")
            self.notes.append("system messages that the template leaves out")
        if any(message["role"] == "user" and not message["content"].strip() for message in messages):
            self.notes.append("rows with an empty question")
        if any(marker in message["content"] for message in messages for marker in grammar.turn_markers):
            self.notes.append("rows whose text holds the template's own markers")

    def find(self, trained: tuple[int, ...]) -> Rendered:
        replies, floor = [], 0
        for index, message in enumerate(self.messages[: max(trained, default=-1) + 1]):
            if message["role"] != "assistant":
                floor = max(floor, self.ends.get(index, 0))
            elif self.ends.get(index, floor) >= floor:  # Otherwise the template has joined it to the reply before.
                start = self._start(index, floor)
                floor, stop = self._end(index, start)
                if index in trained:
                    self._check_whole(index, start, floor)
                    replies.append(Reply(start, floor, stop if stop in self.grammar.markers else ""))
        return Rendered(self.text, replies, self.notes)

    def _locate_messages(self, inset: int) -> bool:
        tagged = [_tagged(index, message, inset) for index, message in enumerate(self.messages)]
        parts = _TAG.split(self.grammar.render([message for message, _ in tagged], self.tools))
        if "".join(parts[::3]) != self.text:
            return False
        at = 0
        for before, number, side in zip(parts[::3], parts[1::3], parts[2::3], strict=False):
            at += len(before)
            index = int(number)
            edge = tagged[index][1]
            if side == "b":
                self.begins.setdefault(index, at - len(edge))
            elif self.text.startswith(edge, at):
                self.ends[index] = at + len(edge)
        return True

    def _start(self, index: int, floor: int) -> int:
        before = self.messages[index - 1] if index else None
        if before is None or before["role"] not in ("user", "tool"):
            header = self.text.find(self.grammar.header, floor, self.ends.get(index, self._limit(index)))
            if header < 0 or not (self.grammar.header or (before and before["role"] == "assistant")):
                raise _unsure(f"message {index + 1} follows no question, and has no header")
            return header + len(self.grammar.header)
        if index - 1 not in self.ends:
            raise _unsure(f"it leaves out message {index}")

        opening = self.grammar.after_user if before["role"] == "user" else self.grammar.after_tool
        content, anchor = before["content"], self.ends[index - 1]
        for at in (anchor + len(content) - len(content.rstrip()), anchor):  # The template may trim the content.
            if not self.text[anchor:at].strip() and self.text.startswith(opening.certain, at):
                given = self.grammar.shared(opening.prompted, self.text, at)
                if given < len(opening.prompted) and self.text.startswith(opening.earlier, at):
                    # No model goes on from a prompt that it was not given: this is the template's text, not a reply's.
                    given = max(given, len(opening.earlier))
                return at + given

        # The opening depends on this conversation, so ask for this very prompt.
        asked = [*self.messages[: index - 1], _tagged(index - 1, before, 0)[0]]
        prompted = _TAG.split(self.grammar.render(asked, self.tools, prompt=True))[-1]
        shared = self.grammar.shared(prompted, self.text, anchor)
        if len(prompted) - shared > len(opening.prompted) - len(opening.certain):
            raise _unsure(f"the prompt for message {index + 1} is not what it writes before that reply")
        return anchor + shared

    def _end(self, index: int, start: int) -> tuple[int, str]:
        has_calls = "tool_calls" in self.messages[index]
        closing = self.grammar.call_closing if has_calls else self.grammar.text_closing
        is_last = index == len(self.messages) - 1
        if is_last and closing.unwritten:
            self.text += closing.unwritten
            return len(self.text), closing.stops[-1]

        limit = self._limit(index)
        after_text = self.ends[index] if start <= self.ends.get(index, -1) <= limit else start
        # Arguments hold no tag and may quote a stop marker, but the template's own is the last before the result.
        if has_calls and (is_last or index + 1 in self.begins):
            found = [(self.text.rfind(stop, after_text, limit), stop) for stop in closing.stops]
        else:
            found = [(self.text.find(stop, after_text, limit), stop) for stop in closing.stops]
        if found := [(at, stop) for at, stop in found if at >= 0]:
            at, stop = min(found)
            return at + len(stop), stop
        if has_calls:
            raise _unsure(f"nothing marks the end of the tool call in message {index + 1}")
        return after_text, ""

    def _limit(self, index: int) -> int:
        following = range(index + 1, len(self.messages))
        others = (later for later in following if later in self.begins and self.messages[later]["role"] != "system")
        return next((self.begins[later] for later in others), len(self.text))

    def _check_whole(self, index: int, start: int, end: int) -> None:
        message, written = self.messages[index], self.text[start:end]
        for call in message.get("tool_calls", ()):
            if call["function"]["name"] not in written:
                raise BadRowError(f"the chat template leaves out a tool call of message {index + 1}")
        if index in self.ends and not start <= self.ends[index] <= end:
            advice = "; it has no place for text beside a tool call" if "tool_calls" in message else ""
            raise _unsure(f"it writes the text of message {index + 1} apart from the rest of that reply{advice}")
        if index not in self.ends and message["content"].strip():
            self.notes.append("replies whose text beside a tool call the template leaves out")
        elif not message["content"].strip() and "tool_calls" not in message:
            self.notes.append("empty replies")
        thought, is_inline, _ = message["content"].partition("</think>")
        reasoning = message.get("reasoning_content") or (thought.rpartition("<think>")[2] if is_inline else "")
        if reasoning.strip() not in written:
            self.notes.append("replies whose reasoning the template leaves out")
        elif is_inline and written.count("</think>") > message["content"].count("</think>"):
            self.notes.append("replies with a second thought in their text, which belongs in reasoning_content")


def _tagged(index: int, message: Message, inset: int) -> tuple[Message, str]:
    """The message with its tags, and the part of its text that comes after the last one."""
    content = message["content"]
    core = content.strip()
    if not core and message["role"] in ("system", "assistant"):
        return message, ""
    start = len(content) - len(content.lstrip()) if core else 0
    inset = min(inset, len(core) // 2)
    first, last = start + inset, start + len(core) - inset
    # Templates cut reasoning off the front of a reply, and would cut a tag off with it.
    begin = "" if message["role"] == "assistant" else f"Zq7x{index}bx7qZ"
    tagged = f"{content[:first]}{begin}{content[first:last]}Zq7x{index}ex7qZ{content[last:]}"
    return {**message, "content": tagged}, content[last : last + inset]


def _unsure(reason: str) -> BadRowError:
    return BadRowError(f"the replies cannot be found for certain with this chat template: {reason}")
