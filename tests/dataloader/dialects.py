"""One conversation, written as each trainer and hosted service writes it."""

import json
from dataclasses import dataclass

SCHEMA = {"type": "object", "properties": {"query": {"type": "string"}}}
TOOLS = [{"name": name, "description": "Looks it up.", "parameters": SCHEMA} for name in ("atlas", "almanac")]


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: dict
    result: str


@dataclass(frozen=True)
class Round:
    question: str
    calls: tuple[Call, ...]
    reasoning: str
    answer: str
    trained: bool


@dataclass(frozen=True)
class Talk:
    system: str
    rounds: tuple[Round, ...]

    @property
    def tools(self):
        return TOOLS if any(each.calls for each in self.rounds) else []


def _system(talk):
    return [{"role": "system", "content": talk.system}] if talk.system else []


def _openai_call(call, encode):
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": encode(call.arguments)}}


def openai(talk):
    messages = _system(talk)
    for each in talk.rounds:
        flag = {"role": "assistant", "weight": int(each.trained)}
        messages.append({"role": "user", "content": each.question})
        if each.calls:
            messages.append({**flag, "tool_calls": [_openai_call(call, json.dumps) for call in each.calls]})
            messages += [{"role": "tool", "tool_call_id": call.id, "content": call.result} for call in each.calls]
        messages.append({**flag, "content": each.answer, "reasoning_content": each.reasoning})
    return {"messages": messages, "tools": [{"type": "function", "function": tool} for tool in talk.tools]}


def agent_log(talk):
    """A message for each call, results as they arrived, and everything encoded once too often."""
    messages = _system(talk)
    for each in talk.rounds:
        flag = {"role": "assistant", "masked": not each.trained}
        calls = [_openai_call(call, lambda value: json.dumps(json.dumps(value))) for call in each.calls]
        messages.append({"role": "user", "content": each.question})
        messages += [{**flag, "content": None, "tool_calls": [call]} for call in calls]
        messages += [{"role": "tool", "tool_call_id": call.id, "content": call.result} for call in each.calls[::-1]]
        messages.append({**flag, "content": each.answer, "thinking": each.reasoning})
    return {"messages": json.dumps(messages), "tools": json.dumps(json.dumps(talk.tools))}


def sharegpt(talk):
    turns = []
    for each in talk.rounds:
        calls = [{"name": call.name, "arguments": call.arguments} for call in each.calls]
        thought = f"<think>\n{each.reasoning}\n</think>\n\n" if each.reasoning else ""
        turns.append({"from": "human", "value": each.question})
        turns += [{"from": "function_call", "value": json.dumps(call), "loss": each.trained} for call in calls]
        turns += [{"from": "observation", "value": call.result} for call in each.calls]
        turns.append({"from": "gpt", "value": thought + each.answer, "loss": each.trained})
    return {"conversations": turns, "system": talk.system, "tools": json.dumps(talk.tools)}


def parts_with_value(talk):
    def message(role, weight, *parts):
        content = [{"type": kind, "value": value} for kind, value in parts if value]
        return {"role": role, "content": content, "loss_weight": float(weight)}

    messages = _system(talk)
    for each in talk.rounds:
        messages.append(message("user", 0, ("text", each.question)))
        if calls := [("tool_call", json.dumps({"name": c.name, "arguments": c.arguments})) for c in each.calls]:
            messages.append(message("assistant", each.trained, *calls))
            messages += [message("tool", 0, ("text", call.result)) for call in each.calls]
        messages.append(message("assistant", each.trained, ("reasoning", each.reasoning), ("text", each.answer)))
    return {"messages": messages, "tools": talk.tools}


def _in_parts(talk, key, model, text, thought, call, result):
    messages = []
    for each in talk.rounds:
        flag = {"role": model, "train": each.trained}
        messages.append({"role": "user", key: [text(each.question)]})
        if each.calls:
            messages.append({**flag, key: [*map(call, each.calls)]})
            messages.append({"role": "user", key: [*map(result, each.calls[::-1])]})
        messages.append({**flag, key: [thought(each.reasoning)] * bool(each.reasoning) + [text(each.answer)]})
    return messages


def anthropic(talk):
    messages = _in_parts(
        talk,
        "content",
        "assistant",
        lambda text: {"type": "text", "text": text},
        lambda text: {"type": "thinking", "thinking": text},
        lambda call: {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments},
        lambda call: {
            "type": "tool_result",
            "tool_use_id": call.id,
            "content": [{"type": "text", "text": call.result}],
        },
    )
    tools = [{"name": tool["name"], "description": tool["description"], "input_schema": SCHEMA} for tool in talk.tools]
    return {"system": talk.system, "messages": messages, "tools": tools}


def gemini(talk):
    contents = _in_parts(
        talk,
        "parts",
        "model",
        lambda text: {"text": text},
        lambda text: {"text": text, "thought": True},
        lambda call: {"functionCall": {"id": call.id, "name": call.name, "args": call.arguments}},
        lambda call: {"functionResponse": {"id": call.id, "name": call.name, "response": {"output": call.result}}},
    )
    schema = {"type": "OBJECT", "properties": {"query": {"type": "STRING"}}}
    tools = [{"functionDeclarations": [{**tool, "parameters": schema} for tool in talk.tools]}]
    return {"systemInstruction": {"parts": [{"text": talk.system}]}, "contents": contents, "tools": tools}


def bedrock(talk):
    messages = _in_parts(
        talk,
        "content",
        "assistant",
        lambda text: {"text": text},
        lambda text: {"reasoningContent": {"reasoningText": {"text": text}}},
        lambda call: {"toolUse": {"toolUseId": call.id, "name": call.name, "input": call.arguments}},
        lambda call: {"toolResult": {"toolUseId": call.id, "content": [{"text": call.result}]}},
    )
    specs = [{"name": t["name"], "description": t["description"], "inputSchema": {"json": SCHEMA}} for t in talk.tools]
    tools = [{"toolSpec": spec} for spec in specs]
    return {"system": [{"text": talk.system}], "messages": messages, "toolConfig": {"tools": tools}}


def responses(talk):
    items = []
    for each in talk.rounds:
        flag = {"weight": int(each.trained)}
        items.append({"type": "message", "role": "user", "content": [{"type": "input_text", "text": each.question}]})
        for call in each.calls:
            arguments = json.dumps(call.arguments)
            items.append(
                {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": arguments, **flag}
            )
        items += [{"type": "function_call_output", "call_id": call.id, "output": call.result} for call in each.calls]
        if each.reasoning:
            items.append({"type": "reasoning", "content": [{"type": "reasoning_text", "text": each.reasoning}], **flag})
        items.append({"role": "assistant", "content": [{"type": "output_text", "text": each.answer}], **flag})
    return {"instructions": talk.system, "input": items, "tools": [{"type": "function", **tool} for tool in talk.tools]}


DIALECTS = (openai, agent_log, sharegpt, parts_with_value, anthropic, gemini, bedrock, responses)
