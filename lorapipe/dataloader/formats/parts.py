"""A message's content, which may be a list of parts: text, reasoning, tool calls and their results."""

from dataclasses import dataclass, field
from typing import Any

from lorapipe.dataloader.examples import BadRowError, Message, Span, excerpt
from lorapipe.dataloader.formats.fields import Fields, as_list, as_text, from_json
from lorapipe.dataloader.formats.flags import refuse_unsafe, take_flag
from lorapipe.dataloader.formats.tools import CALL_IDS, read_call, result_text, take_call

KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal"), "text"),
    **dict.fromkeys(("thinking", "reasoning", "reasoning_content"), "reasoning"),
    **dict.fromkeys(("tool_use", "tool_call", "function_call"), "call"),
    **dict.fromkeys(("tool_result", "function_response", "function_call_output"), "result"),
}
"""By a part's `type`, or else by the key under which Gemini and Bedrock put it."""


@dataclass
class Content:
    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    flags: list[tuple[Span, bool | None]] = field(default_factory=list)
    """For each part of the text."""


def read_content(value: Any, message: Fields) -> Content:
    if not (isinstance(value, list) or (isinstance(value, dict) and ("type" in value or len(value) == 1))):
        return Content("" if value is None else as_text(value, "its content"))
    content = Content()
    for part in as_list(value):
        if not isinstance(part, str | dict):
            raise _not_text(part)
        fields = message.inner({"text": part} if isinstance(part, str) else part, "content[]")
        kind, flag, start = _kind(fields, part), take_flag(fields), len(content.text)
        if kind == "text":
            content.text += _take_text(fields)
            content.flags.append(((start, len(content.text)), flag))
        elif flag is False and kind != "result":
            raise BadRowError(f"its {kind} is flagged as not to be trained; only text or a whole message can be")
        else:
            take_part(kind, fields, content)
        refuse_unsafe(fields)
        fields.report_unread()
    return content


def take_part(kind: str, fields: Fields, content: Content) -> None:
    """Any part but text. OpenAI's Responses API puts these among the messages."""
    if kind == "reasoning":
        content.reasoning += _take_text(fields)
    elif kind == "call":
        nested = fields.take("tool_use", "function_call", "tool_call", "value")
        content.calls.append(take_call(fields) if nested is None else read_call(nested, fields))
    elif isinstance(nested := from_json(fields.take("tool_result", "function_response"), "a result"), dict):
        inner = fields.inner(nested, "tool_result")
        take_part(kind, inner, content)
        inner.report_unread()
    else:
        names = {"name": fields.take("name"), "tool_call_id": fields.take(*CALL_IDS)}
        value = fields.take("content", "output", "value", "result")
        if value is None and isinstance(value := fields.take("response"), dict) and list(value) == ["output"]:
            value = value["output"]  # Gemini's way to return what is not an object
        given = {key: name for key, name in names.items() if name is not None}
        content.results.append({"role": "tool", "content": result_text(_typed(value)), **given})


def _typed(result: Any) -> Any:
    """Bedrock's parts of a result name no type."""
    if isinstance(result, list) and all(isinstance(part, dict) and [*part] in (["text"], ["json"]) for part in result):
        return "".join(result_text(value) for part in result for value in part.values())
    return result


def _kind(fields: Fields, part: Any) -> str:
    name = fields.take("type") or next((key for key in fields.left if key in KINDS), None)
    if not isinstance(name, str) or name.casefold() not in KINDS:
        raise _not_text(part)
    return "reasoning" if fields.take("thought") is True else KINDS[name.casefold()]


def _take_text(fields: Fields) -> str:
    keys = ("text", "value", "content", "refusal", "thinking", "reasoning", "reasoning_content", "summary")
    match value := fields.take(*keys):
        case {"reasoningText": {"text": str(text)}} | {"value": str(text)}:  # Bedrock, and OpenAI's threads
            return text
        case list():
            inner = read_content(value, fields)
            return inner.reasoning + inner.text
    return as_text(value, "a part of its content")


def _not_text(part: Any) -> BadRowError:
    return BadRowError(f"only text can be trained on, and a part of its content is {excerpt(part)}")
