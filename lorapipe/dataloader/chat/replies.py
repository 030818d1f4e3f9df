"""Finding the replies in a rendered conversation.

The conversation is rendered twice: as it is, and with a tag at each end of every message's text. If the second, less
its tags, equals the first, then the tags say exactly where each message lies, whatever the messages quote. A reply
begins where the generation prompt would end, and runs through the first stop marker after its text.
"""

import re
from collections import Counter
from typing import Any

from lorapipe.dataloader.chat.grammar import USE_A_TOOL_TEMPLATE, Grammar
from lorapipe.dataloader.chat.reasoning import split_reasoning, with_reasoning_apart
from lorapipe.dataloader.chat.rendered import Rendered, Reply
from lorapipe.dataloader.chat.templated import OPENS_A_CHAT, render_templated
from lorapipe.dataloader.examples import BadRowError, Conversation, Message, Span
from lorapipe.errors import UserError

# Letters and digits pass through trimming and JSON escaping unchanged.
_TAG = re.compile(r"Zq7x(\d+)([be])x7qZ")
# Templates test how some messages begin and end, so the second try sets its tags further in.
_INSETS = (0, 24)


def render_conversation(grammar: Grammar, conversation: Conversation) -> Rendered:
    if templated := render_templated(grammar, conversation):
        return templated
    return _Layout(grammar, _as_the_template_takes(grammar, conversation), conversation.tools).find(conversation)


def render_prompt(grammar: Grammar, conversation: Conversation) -> str:
    """All that the model is given before it writes the next reply."""
    answered = Conversation([*conversation.messages, {"role": "assistant", "content": ""}], conversation.tools, (1,))
    if templated := render_templated(grammar, answered):
        return templated.text[: templated.replies[0].start]
    return grammar.render(_as_the_template_takes(grammar, conversation), conversation.tools, prompt=True)


def _as_the_template_takes(grammar: Grammar, conversation: Conversation) -> list[Message]:
    messages, tools = list(conversation.messages), conversation.tools
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            if (content := grammar.without_stop(message["content"])) != message["content"]:
                messages[index] = {**message, "content": content}
            if "</think>" in content and index not in conversation.masked and not grammar.reads_inline_reasoning:
                messages[index] = with_reasoning_apart(messages[index])
    if any("tool_calls" in message for message in messages):
        messages = grammar.adapt_calls(messages)
    if tools and not grammar.writes_tools and not _describes(messages[0], tools):
        raise UserError(f"the row defines tools, and the chat template leaves them out. {USE_A_TOOL_TEMPLATE}")
    return messages


def _describes(message: Message, tools: list[dict[str, Any]]) -> bool:
    return message["role"] == "system" and all(str(tool["function"]["name"]) in message["content"] for tool in tools)


class _Layout:
    def __init__(self, grammar: Grammar, messages: list[Message], tools: list[Any] | None) -> None:
        self.grammar, self.messages, self.tools = grammar, messages, tools
        self.text = ""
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
        elif any(OPENS_A_CHAT.match(message["content"]) for message in messages):
            self.notes.append("rows whose text is already in another chat template")

    def find(self, conversation: Conversation) -> Rendered:
        trained, excluded = set(conversation.trained), set(conversation.excluded)
        last_reply = max((at for at, message in enumerate(self.messages) if message["role"] == "assistant"), default=-1)
        replies, flagged, masked, floor = [], [], [], 0
        for index, message in enumerate(self.messages[: max(trained | excluded, default=-1) + 1]):
            if message["role"] != "assistant":
                floor = max(floor, self.ends.get(index, 0))
                if index in trained:
                    self.notes.append("questions, results or system messages that the data flags to be trained")
                    flagged += self._place(index, (0, len(message["content"])))
                elif index in excluded:
                    masked += self._place(index, (0, len(message["content"])))
            elif self.ends.get(index, floor) >= floor:  # Otherwise the template has joined it to the reply before.
                start = self._start(index, floor)
                if index == last_reply and index in trained:
                    start = self._restore_reasoning(index, start)
                floor, stop = self._end(index, start)
                self._check_whole(index, start, floor, index in trained)
                if index in trained:
                    replies.append(Reply(start, floor, stop if stop in self.grammar.markers else ""))
                elif index in excluded:
                    masked.append((start, floor))
            elif (index in trained) != (index - 1 in trained):
                raise _unsure(
                    f"it joins message {index + 1} to the reply before, and only one of them is to be trained"
                )
        for index, spans in conversation.masked.items():
            masked += [placed for span in spans for placed in self._place(index, span)]
        return Rendered(self.text, replies, self.notes, flagged, masked)

    def _place(self, index: int, span: Span) -> list[Span]:
        """Where that part of a message's text stands, unless it is blank."""
        content = self.messages[index]["content"].rstrip()
        start, end = max(span[0], len(content) - len(content.lstrip())), min(span[1], len(content))
        if start >= end:
            return []
        shift = self.ends.get(index, 0) - len(content)
        if index not in self.ends or self.text[start + shift : end + shift] != content[start:end]:
            raise _unsure(f"it rewrites the flagged text of message {index + 1}")
        return [(start + shift, end + shift)]

    def _restore_reasoning(self, index: int, start: int) -> int:
        """Templates are written for a chat's history, in which reasoning is dropped. The model has to write it."""
        if not (reasoning := self._lost_reasoning(index, self.text[start : self._limit(index)])):
            return start
        after_tool = index and self.messages[index - 1]["role"] == "tool"
        prompted = (self.grammar.after_tool if after_tool else self.grammar.after_user).prompted
        text, new_start = self.grammar.thought_marks.restore(self.text, start, prompted, reasoning)
        for places in (self.begins, self.ends):
            places.update({at: place + len(text) - len(self.text) for at, place in places.items() if at >= index})
        self.text = text
        if not self.grammar.reads("think") and self.grammar.thought_marks.open.startswith("<think>"):
            self.notes.append("last replies whose reasoning is written in <think> tags, which the template lacks")
        return new_start

    def _lost_reasoning(self, index: int, written: str) -> str:
        reasoning, answer = split_reasoning(self.messages[index])
        return reasoning if reasoning and written.count(reasoning) <= answer.count(reasoning) else ""

    def _locate_messages(self, inset: int) -> bool:
        tagged = [_tagged(index, message, inset) for index, message in enumerate(self.messages)]
        self.text, with_tags = self.grammar.render_each([self.messages, [each for each, _ in tagged]], self.tools)
        parts = _TAG.split(with_tags)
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

    def _check_whole(self, index: int, start: int, end: int, is_trained: bool) -> None:
        """What the template drops from a reply is counted. A call that is to be trained must be there."""
        message, written = self.messages[index], self.text[start:end]
        if "tool_calls" in message:
            names = Counter(call["function"]["name"] for call in message["tool_calls"])
            if any(written.count(name) < count for name, count in names.items()):
                if is_trained:
                    raise BadRowError(f"the chat template leaves out a tool call of message {index + 1}")
                self.notes.append("untrained replies with a tool call that the template leaves out")
        if is_trained and index in self.ends and not start <= self.ends[index] <= end:
            advice = "; it has no place for text beside a tool call" if "tool_calls" in message else ""
            raise _unsure(f"it writes the text of message {index + 1} apart from the rest of that reply{advice}")
        if index not in self.ends and message["content"].strip():
            self.notes.append("replies whose text beside a tool call the template leaves out")
        elif is_trained and not message["content"].strip() and "tool_calls" not in message:
            self.notes.append("empty replies")
        if self._lost_reasoning(index, written):
            self.notes.append("replies whose reasoning the template leaves out")
        elif written.count("</think>") > message["content"].count("</think>") > 0:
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
