"""Messages as people and services write them, brought to the one form that chat templates expect."""

import re
from collections.abc import Mapping
from typing import Any

from lorapipe.dataloader.examples import BadRowError, Message, Span, excerpt
from lorapipe.dataloader.formats import flags
from lorapipe.dataloader.formats.fields import Fields, Ledger, as_list, as_text, from_json, plain
from lorapipe.dataloader.formats.parts import KINDS, Content, read_content, take_part
from lorapipe.dataloader.formats.table import PROMPT_NAMES, REASONING_NAMES, REPLY_NAMES
from lorapipe.dataloader.formats.tools import CALL_IDS, read_call, result_text
from lorapipe.dataloader.formats.turns import Turn, said

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
PREFIX = "messages[]."

# Templates give these a meaning, so one that was not read as such must not reach them.
_STANDARD_FIELDS = frozenset({"role", "content", "tool_calls", *REASONING_NAMES})
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_TEXT_FIELD = re.compile(r"""["'](\w+)["']\s*:\s*["'](\w+)["']""")


class MessageReader:
    def __init__(self, columns: Mapping[str, str], roles: Mapping[str, str], ledger: Ledger) -> None:
        self._role_keys = (plain(columns["role"]),) if "role" in columns else ("role", "from", "author", "speaker")
        self._content_keys = (
            (plain(columns["content"]),) if "content" in columns else ("content", "value", "parts", "text", "refusal")
        )
        self._roles, self._ledger = {**ROLES, **roles}, ledger
        self.passed_on: set[str] = set()
        """The fields that only a chat template could read."""

    def read(self, value: Any, what: str, *, has_exchanges: bool = False) -> list[Turn]:
        """With `has_exchanges`, an item may be a question together with its reply."""
        items = from_json(value, what)
        if not (items and isinstance(items, list | dict)):
            raise BadRowError(f"{what} must be a list of messages, and is {excerpt(items)}")
        turns = []
        for number, item in enumerate(as_list(items), start=1):
            try:
                turns += self._turns(item, has_exchanges)
            except BadRowError as error:
                raise BadRowError(f"message {number} of {what}: {error}") from None
        return turns

    def holds_messages(self, value: Any) -> bool:
        """A reply may well be JSON itself, so text counts only if it names a speaker."""
        if isinstance(value, str):
            fields = _TEXT_FIELD.findall(value.casefold()) if _LIST_OF_OBJECTS.match(value) else ()
            return any(key in self._role_keys[:2] and role in self._roles for key, role in fields)
        return isinstance(value, list | dict)

    def _turns(self, item: Any, has_exchanges: bool) -> list[Turn]:
        if type(item) is dict and len(item) == 2:  # Nearly all are, and speed matters.
            name, text = item.get(self._role_keys[0]), item.get(self._content_keys[0])
            if type(name) is type(text) is str and self._roles.get(name, "call") != "call":
                return [said(self._roles[name], text)]
        match item:
            case [question, answer] if has_exchanges and not isinstance(question, list | dict):
                return [
                    said("user", as_text(question, "its question")),
                    said("assistant", as_text(answer, "its reply")),
                ]
            case dict():
                fields = self._ledger.open(item, PREFIX)
            case _:
                raise BadRowError(f"it must be an object with a role and a content, and is {excerpt(item)}")
        name, kind = fields.take(*self._role_keys), fields.peek("type")
        if kind == "message" or (name is None and isinstance(kind, str) and kind in {*self._roles, *KINDS}):
            fields.take("type")
            name = kind if name is None else name
        if name is None:
            if has_exchanges and (exchange := self._exchange(fields)):
                return exchange
            raise BadRowError(f"it has no role, only {list(item)}; name the fields as in columns = {{role = '...'}}")
        if name is kind and KINDS.get(kind, "text") != "text":
            content = Content()
            take_part(KINDS[kind], fields, content)
            return self._message("tool" if content.results else "assistant", content, fields)
        role = self._roles.get(str(name).strip().casefold())
        if role is None:
            raise BadRowError(f"the role {excerpt(name)} is unknown; use system, user, assistant or tool")
        value = fields.take(*self._content_keys)
        if isinstance(value, str) and not fields.left and role != "call":
            return [said(role, value)]
        content = self._content(role, value, fields)
        if value is None and not (content.calls or content.reasoning):
            raise BadRowError(f"it has no content, only {[key for key, value in item.items() if value is not None]}")
        return self._message("assistant" if role == "call" else role, content, fields)

    def _exchange(self, fields: Fields) -> list[Turn]:
        """A question and its reply in one object. Its flags are the reply's."""
        question, answer = fields.take(*PROMPT_NAMES), fields.take(*REPLY_NAMES)
        if question is None or answer is None:
            return []
        system, given = fields.take_text("system"), fields.take_text("input")
        prompt = "\n\n".join(filter(None, (as_text(question, "its question"), given)))
        reply = self._message("assistant", self._content("assistant", answer, fields), fields)
        return [*([said("system", system)] if system else []), said("user", prompt), *reply]

    def _content(self, role: str, value: Any, fields: Fields) -> Content:
        if role == "call":
            content = Content(calls=[read_call(call, fields) for call in as_list(from_json(value, "the call"))])
        elif role == "tool" and not _holds_results(value):
            content = Content(result_text(value) if isinstance(value, list | dict) else as_text(value, "its content"))
        else:
            content = read_content(value, fields)
        for key in ("tool_calls", "function_call", "function_calls"):
            if key in fields.left:
                calls = from_json(fields.take(key), repr(key))
                content.calls += [read_call(call, fields) for call in as_list(calls or [])]
        for key in REASONING_NAMES if role in ("assistant", "call") else ():
            if key in fields.left and not isinstance(fields.peek(key), bool):
                content.reasoning = content.reasoning or fields.take_text(key)
        if fields.peek("channel") == "analysis" and not content.calls:  # OpenAI's Harmony
            content.text, content.reasoning = "", content.text
        if fields.peek("channel") in ("analysis", "final"):
            fields.take("channel")
        return content

    def _message(self, role: str, content: Content, fields: Fields) -> list[Turn]:
        """After the results that it carries, as Anthropic's and Gemini's user messages do."""
        if role != "assistant" and (content.calls or content.reasoning):
            raise BadRowError(f"only the assistant calls tools or reasons, and its role is {role}")
        message: Message = {"role": role, "content": content.text}
        if content.calls:
            message["tool_calls"] = content.calls
        if content.reasoning:
            message["reasoning_content"] = content.reasoning
        if role == "tool":
            names = {"name": fields.take("name", "tool_name"), "tool_call_id": fields.take(*CALL_IDS[:-1])}
            message.update({key: name for key, name in names.items() if name is not None})
        flag, masked = _flags(role, content, fields)
        if role == "assistant" and flag is not False:
            flags.refuse_bad_verdict(fields, content.text)
        flags.refuse_unsafe(fields)
        for key, name in list(fields.left.items()):
            if key not in _STANDARD_FIELDS:
                message[name.casefold()] = fields.take(key)
                self.passed_on.add(name)
        fields.report_unread()
        results = [Turn(result, flag) for result in content.results]
        return results if results and not content.text else [*results, Turn(message, flag, masked)]


def _flags(role: str, content: Content, fields: Fields) -> tuple[bool | None, tuple[Span, ...]]:
    """A part's own flag wins over its message's."""
    is_asked_for = role == "assistant" or not flags.FACTORS.intersection(fields.left)
    flag = flags.take_flag(fields)
    flag = None if flag and not is_asked_for else flag
    masked = flags.take_masked_spans(fields, content.text)
    if masked is None and any(own is not None for _, own in content.flags):
        by_default = role == "assistant" if flag is None else flag
        masked = [span for span, own in content.flags if not (by_default if own is None else own)]
    if masked is None:
        return flag, ()
    has_text_left = sum(end - start for start, end in masked) < len(content.text)
    return has_text_left or bool(flag is not False and (content.calls or content.reasoning)), tuple(masked)


def _holds_results(value: Any) -> bool:
    parts = [part for part in as_list(value) if isinstance(part, dict)]
    return any(KINDS.get(plain(str(name))) == "result" for part in parts for name in (part.get("type"), *part))
