"""Tool definitions, calls and results, from each service's spelling to the one that chat templates expect."""

import json
from typing import Any

from lorapipe.dataloader.examples import BadRowError, Message, excerpt
from lorapipe.dataloader.formats.fields import Fields, as_list, from_json, plain
from lorapipe.dataloader.formats.flags import refuse_unsafe, take_flag

CALL_IDS = ("call_id", "tool_call_id", "tool_use_id", "id")
_SCHEMA_NAMES = ("parameters", "input_schema", "parameters_json_schema")
_GEMINI_TYPES = ("OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "NULL")


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    return [definition for tool in as_list(from_json(value, "'tools'") or None) for definition in _tools(tool)] or None


def _tools(tool: Any) -> list[dict[str, Any]]:
    tool = from_json(tool, "a tool")
    if isinstance(tool, dict):
        for key, item in tool.items():
            if plain(key) in ("function_declarations", "tool_spec", "tools"):  # Gemini's and Bedrock's wrappers
                return read_tools(item) or []
        if "function" not in tool:
            tool = {"type": "function", "function": {key: item for key, item in tool.items() if key != "type"}}
    if not (isinstance(tool, dict) and isinstance(tool["function"], dict) and tool["function"].get("name")):
        raise BadRowError(f"a tool must be an object with a name, and is {excerpt(tool)}")
    function = dict(
        ("parameters", _schema(item)) if plain(key) in _SCHEMA_NAMES else (key, item)
        for key, item in tool["function"].items()
    )
    return [{**tool, "function": function}]


def _schema(value: Any) -> Any:
    match schema := from_json(value, "'parameters'"):
        case {"json": {"type": str()} | str() as inner} if len(schema) == 1:  # Bedrock
            return _schema(inner)
        case {"type": "OBJECT"}:
            return _in_lower_case(schema)
    return schema


def _in_lower_case(schema: Any) -> Any:
    if isinstance(schema, dict):
        return {
            key: item.lower() if key == "type" and item in _GEMINI_TYPES else _in_lower_case(item)
            for key, item in schema.items()
        }
    return [*map(_in_lower_case, schema)] if isinstance(schema, list) else schema


def read_call(call: Any, message: Fields) -> dict[str, Any]:
    if not isinstance(call := from_json(call, "a tool call"), dict):
        raise BadRowError(f"a tool call must be an object with a name, and is {excerpt(call)}")
    fields = message.inner(call, "tool_calls[]")
    result = take_call(fields)
    if take_flag(fields) is False:
        raise BadRowError("a tool call is flagged as not to be trained; only its whole message can be")
    refuse_unsafe(fields)
    fields.report_unread()
    return result


def take_call(fields: Fields) -> dict[str, Any]:
    identity = fields.take(*CALL_IDS)
    for numbering in ("type", "index"):
        fields.take(numbering)
    function = fields
    if isinstance(nested := from_json(fields.take("function"), "a tool call"), dict):
        function = fields.inner(nested, "function")
    if not isinstance(name := function.take("name", "tool_name"), str):
        raise BadRowError(f"a tool call must be an object with a name, and has only {list(function.left.values())}")
    arguments = function.take("arguments", "parameters", "input", "args", "tool_input")
    arguments = from_json(arguments, "a tool call's 'arguments'") or {}
    if not isinstance(arguments, dict):
        raise BadRowError(f"a tool call's arguments must be an object, and are {excerpt(arguments)}")
    if function is not fields:
        function.report_unread()
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return call if identity is None else {"id": identity, **call}


def result_text(value: Any) -> str:
    """A result may be any JSON, or a list of parts that hold text."""
    match value:
        case str():
            return value
        case [_, *_] if None not in (texts := [*map(_result_part, value)]):
            return "".join(filter(None, texts))
    return "" if value is None else json.dumps(value, ensure_ascii=False, default=str)


def _result_part(part: Any) -> str | None:
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "text", "value": str(text)} if len(part) == 2:
            return text
        case {"type": "image" | "image_url" | "input_image"} if part.keys() & {"source", "image_url", "data"}:
            raise BadRowError(f"only text can be trained on, and a part of a tool's result is {excerpt(part)}")
    return None


def match_results(calls: list[dict[str, Any]], results: list[Message]) -> list[int] | None:
    """The place of the call that each result answers, by id or else by name. None where only their order tells."""
    ids, names = [call.get("id") for call in calls], [call["function"]["name"] for call in calls]
    for key, unanswered in (("tool_call_id", ids), ("name", names)):
        if None in unanswered or not any(key in result for result in results):
            continue
        places: list[int | None] = []
        for result in results:
            places.append(unanswered.index(result[key]) if key in result and result[key] in unanswered else None)
            if places[-1] is not None:
                unanswered[places[-1]] = None
            elif key == "tool_call_id" and key in result and len(calls) > 1:
                raise BadRowError(f"the result with the id {excerpt(result[key])} answers no open call before it")
        if len(results) <= len(calls):
            others = (place for place in range(len(calls)) if place not in places)
            return [next(others) if place is None else place for place in places]
    return None
