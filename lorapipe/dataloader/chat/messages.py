"""Messages as people write them, brought to the one form that chat templates expect."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from lorapipe.dataloader.examples import BadRowError, Message, excerpt
from lorapipe.dataloader.readers.json_rows import WrittenFloat, parse_json

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_TRAINED = ("weight", "train", "training")
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_TEXT_FIELD = re.compile(r"""["'](\w+)["']\s*:\s*["'](\w+)["']""")


def as_text(value: Any, what: str) -> str:
    """A number or a truth value counts as the text that it was written as."""
    if isinstance(value, str):
        return value
    if isinstance(value, WrittenFloat):
        return value.text
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return json.dumps(value)
    raise BadRowError(f"{what} must be text, and is {'missing' if value is None else excerpt(value)}")


def from_json(value: Any, what: str) -> Any:
    """Lists and objects are often stored as JSON text, and in a CSV always."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value) if value.strip() else None
    except BadRowError as error:
        raise BadRowError(f"{what} holds {excerpt(value)}, which is {error}") from None


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = from_json(value, "'tools'")
    if not tools:
        return None
    schemas = []
    for tool in tools if isinstance(tools, list) else [tools]:
        tool = from_json(tool, "a tool")
        if isinstance(tool, dict) and "function" not in tool:
            tool = {"type": "function", "function": {key: item for key, item in tool.items() if key != "type"}}
        if not (isinstance(tool, dict) and isinstance(tool["function"], dict) and tool["function"].get("name")):
            raise BadRowError(f"a tool must be an object with a name, and is {excerpt(tool)}")
        if isinstance(parameters := tool["function"].get("parameters"), str):
            tool = {**tool, "function": {**tool["function"], "parameters": from_json(parameters, "'parameters'")}}
        schemas.append(tool)
    return schemas


class MessageReader:
    def __init__(self, columns: Mapping[str, str], roles: Mapping[str, str]) -> None:
        self._role_keys = (columns["role"].casefold(),) if "role" in columns else ("role", "from")
        self._content_keys = (columns["content"].casefold(),) if "content" in columns else ("content", "value")
        self._roles = {**ROLES, **roles}

    def read(self, value: Any, what: str) -> list[Message]:
        """A reply that the data marks as not to be trained carries `weight` 0."""
        turns = from_json(value, what)
        turns = [turns] if isinstance(turns, dict) else turns
        if not isinstance(turns, list) or not turns:
            raise BadRowError(f"{what} must be a list of messages, and is {excerpt(turns)}")
        messages = []
        for number, turn in enumerate(turns, start=1):
            try:
                messages.append(self._message(turn))
            except BadRowError as error:
                raise BadRowError(f"message {number} of {what}: {error}") from None
        return messages

    def holds_messages(self, value: Any) -> bool:
        """A reply may well be JSON itself, so text counts only if it names a speaker."""
        if isinstance(value, str):
            fields = _TEXT_FIELD.findall(value.casefold()) if _LIST_OF_OBJECTS.match(value) else ()
            return any(key in self._role_keys and role in self._roles for key, role in fields)
        return isinstance(value, list | dict)

    def _message(self, turn: Any) -> Message:
        if not isinstance(turn, dict):
            raise BadRowError(f"it must be an object with a role and a content, and is {excerpt(turn)}")
        fields = {key.casefold(): value for key, value in turn.items() if value is not None}
        name, content = _take(fields, self._role_keys), _take(fields, self._content_keys)
        if name is None:
            raise BadRowError(f"it has no role, only {list(turn)}; name the fields as in columns = {{role = '...'}}")
        role = self._roles.get(str(name).strip().casefold())
        if role is None:
            raise BadRowError(f"the role {excerpt(name)} is unknown; use system, user, assistant or tool")

        calls = from_json(_take(fields, ("tool_calls", "function_call")), "'tool_calls'")
        if role == "call":
            role, calls, content = "assistant", from_json(content, "the call"), None
        if content is None and not calls and not any(key in fields for key in _REASONING):
            raise BadRowError(f"it has no content, only {[key for key, value in turn.items() if value is not None]}")
        reasoning, weight = _take(fields, _REASONING), _take(fields, _TRAINED)
        message = {"role": role, "content": _content(content, role), **fields}
        if calls:
            message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
        if reasoning:
            message["reasoning_content"] = as_text(reasoning, "the reasoning")
        if weight not in (None, 0, 1):
            raise BadRowError(f"its weight must be 0 or 1, and is {excerpt(weight)}")
        if weight == 0:
            message["weight"] = 0
        return message


def _take(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields.pop(key) for key in keys if key in fields), None)


def _content(content: Any, role: str) -> str:
    if content is None:
        return ""
    is_text = isinstance(content, list) and content and all(map(_is_text_part, content))
    if role == "tool" and isinstance(content, list | dict) and not is_text:
        return json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(content, list):
        return "".join(_part_text(part) for part in content)
    return as_text(content, "its content")


def _is_text_part(part: Any) -> bool:
    is_text = isinstance(part, dict) and part.get("type") in ("text", "input_text", "output_text")
    return is_text and isinstance(part.get("text"), str)


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    if _is_text_part(part):
        return part["text"]
    raise BadRowError(f"only text can be trained on, and a part of its content is {excerpt(part)}")


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRowError(f"a tool call must be an object with a name, and is {excerpt(call)}")
    arguments = from_json(function.get("arguments", function.get("parameters")), "a tool call's 'arguments'") or {}
    if not isinstance(arguments, dict):
        raise BadRowError(f"a tool call's arguments must be an object, and are {excerpt(arguments)}")
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
