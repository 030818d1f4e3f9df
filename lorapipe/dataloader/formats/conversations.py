"""The conversation, or the preference pair, that a row's columns hold."""

from typing import Any

from lorapipe.dataloader.examples import BadRowError, Completion, Conversation, Example, common_length, excerpt
from lorapipe.dataloader.formats.fields import Fields, as_text, from_json, is_blank
from lorapipe.dataloader.formats.messages import MessageReader
from lorapipe.dataloader.formats.parts import read_content
from lorapipe.dataloader.formats.table import PROMPT_NAMES, REPLY_NAMES
from lorapipe.dataloader.formats.tools import read_tools
from lorapipe.dataloader.formats.turns import Turn, arranged, as_prompt, said

# A `reasoning` column with one of these says how the reply was made, and is not its reasoning.
_REASONING_MODES = ("on", "off", "true", "false", "none", "low", "medium", "high")
# A shorter input may stand in its prompt by chance.
_SHORTEST_QUOTED_INPUT = 20
_SETTINGS = frozenset({"system", "tools", "tool_config", "chat_template_kwargs", "enable_thinking"})


class ConversationReader:
    def __init__(self, messages: MessageReader, train_on: str) -> None:
        self._messages, self._train_on = messages, train_on

    def take_messages(self, fields: Fields) -> Conversation:
        turns = self._take_turns(fields, "messages")
        # Some files end the messages with the question, and keep its reply in a column.
        if turns[-1].role != "assistant" and (key := next((key for key in REPLY_NAMES if key in fields), None)):
            turns += [] if is_blank(fields.peek(key)) else self._take_reply(fields, key)
        return self._conversations(fields, turns)[0]

    def take_exchange(self, fields: Fields, prompt_key: str, reply_key: str) -> Conversation:
        history, prompt = self._take_history(fields), self._take_prompt(fields, prompt_key)
        return self._conversations(fields, history + as_prompt(prompt) + self._take_reply(fields, reply_key))[0]

    def take_question(self, fields: Fields, key: str) -> Conversation:
        return self._conversations(fields, self._take_history(fields) + self._take_prompt(fields, key))[0]

    def take_pair(self, fields: Fields) -> Example:
        if isinstance(request := fields.peek("input"), dict) and "messages" in request:  # OpenAI's preference files
            fields.unwrap("input")
        rejected = self._take_turns(fields, "rejected", "assistant")
        chosen = self._take_turns(fields, "chosen", "assistant") if "chosen" in fields else []
        return self._pair(fields, chosen or self._take_turns(fields, "messages"), rejected)

    def take_scored_pair(self, fields: Fields) -> Example:
        """Gemini's preference files."""
        match from_json(fields.take("completions"), "'completions'"):
            case [{"score": 1, "completion": chosen}, {"score": 0, "completion": rejected}] | [
                {"score": 0, "completion": rejected},
                {"score": 1, "completion": chosen},
            ]:
                return self._pair(fields, *(self._messages.read(side, "'completions'") for side in (chosen, rejected)))
            case other:
                raise BadRowError(f"'completions' must hold one with score 1 and one with 0, and is {excerpt(other)}")

    def _pair(self, fields: Fields, chosen: list[Turn], rejected: list[Turn]) -> Example:
        if chosen[0].role != "assistant":
            prompt = []
            if any(turn.message["content"] == fields.peek("prompt") for turn in chosen):
                fields.take("prompt")
            if rejected[0].role == "assistant":
                rejected = chosen[:-1] + rejected
            elif chosen[0].role == rejected[0].role and chosen[0].message != rejected[0].message:
                raise BadRowError("'chosen' and 'rejected' must begin with the same prompt")
        elif "messages" in fields:
            prompt = self._take_turns(fields, "messages")
            prompt = prompt[:-1] if prompt[-1].message in (chosen[0].message, rejected[0].message) else prompt
        elif key := next((key for key in ("prompt", "question", *PROMPT_NAMES) if key in fields), None):
            prompt = self._take_history(fields) + self._take_prompt(fields, key)
        elif "history" in fields or "context" in fields:
            prompt = self._take_history(fields) + self._take_prompt(fields, "context")
        else:
            return _pair_of_texts(chosen[0].message["content"], rejected[0].message["content"])
        sides = [arranged(side) for side in (chosen, rejected)]
        shared = common_length(*([turn.message for turn in side[:-1]] for side in sides))
        # What both sides share is their prompt, whatever its flags say.
        prompt = [turn._replace(flag=turn.flag and None) for turn in as_prompt(prompt + sides[0][:shared])]
        return self._conversations(fields, *(prompt + side[shared:] for side in sides))

    def _take_turns(self, fields: Fields, key: str, role_of_text: str | None = None) -> list[Turn]:
        what, value = repr(fields.left[key]), fields.take(key)
        if role_of_text is None or self._messages.holds_messages(value):
            return self._messages.read(value, what, has_exchanges=role_of_text is None)
        return [said(role_of_text, as_text(value, what))]

    def _take_prompt(self, fields: Fields, key: str) -> list[Turn]:
        """With the input and the context, which follow the question."""
        has_question = key == "prompt" or not is_blank(fields.peek(key))
        *earlier, last = self._take_turns(fields, key, "user") if has_question else [said("user", "")]
        fields.take(key)
        question = last.message["content"]
        extras = [text for name in ("input", "context") if name in fields and (text := _take_input(fields, name))]
        if extras and key != "instruction":  # A prompt has often been put together from the other columns.
            quoted = [text for text in extras if len(text) >= _SHORTEST_QUOTED_INPUT and text in question]
            extras = [text for text in extras if text != question and text not in quoted]
        if extras:
            if last.role != "user":
                raise BadRowError("the row has an input, and its prompt does not end with a question to add it to")
            last = last._replace(message={**last.message, "content": "\n\n".join(filter(None, (question, *extras)))})
        return [*earlier, last]

    def _take_reply(self, fields: Fields, key: str) -> list[Turn]:
        first, *later = self._take_turns(fields, key, "assistant")
        reasoning = fields.peek("reasoning")
        is_reasoning = isinstance(reasoning, str) and reasoning.strip().casefold() not in _REASONING_MODES
        if is_reasoning and first.role == "assistant" and "reasoning_content" not in first.message:
            reasoning = fields.take_text("reasoning")
            if reasoning.strip() not in first.message["content"]:
                first = first._replace(message={**first.message, "reasoning_content": reasoning})
        return [first, *later]

    def _take_history(self, fields: Fields) -> list[Turn]:
        history = fields.take("history")
        history = None if is_blank(history) else from_json(history, "'history'")
        return self._messages.read(history, "'history'", has_exchanges=True) if history else []

    def _conversations(self, fields: Fields, *sides: list[Turn]) -> tuple[Conversation, ...]:
        if _SETTINGS.isdisjoint(fields.left):
            return tuple([self._conversation(turns, None, {}) for turns in sides])
        system = _take_system(fields, sides[0][0])
        tools = fields.take("tools")
        if isinstance(config := fields.peek("tool_config"), dict) and "tools" in config:  # Bedrock
            tools = fields.take("tool_config")
        definitions, variables = None if is_blank(tools) else read_tools(tools), _take_variables(fields)
        return tuple(self._conversation(system + turns, definitions, variables) for turns in sides)

    def _conversation(self, turns: list[Turn], tools: list[Any] | None, variables: dict[str, Any]) -> Conversation:
        turns = arranged(turns)
        replies = [index for index, turn in enumerate(turns) if turn.role == "assistant" and not turn.is_given]
        if not replies and self._train_on != "all":
            raise BadRowError("the conversation has no reply from the assistant")
        trained = [index for index in replies if turns[index].flag is not False]
        if self._train_on == "last":
            trained = trained[-1:]
        messages = [turn.message for turn in turns]
        if all(turn.flag is None for turn in turns):
            return Conversation(messages, tools, tuple(trained), variables=variables)
        if self._train_on != "last":
            trained = sorted({*trained, *(index for index, turn in enumerate(turns) if turn.flag)})
        return Conversation(
            messages,
            tools,
            tuple(trained),
            tuple(index for index, turn in enumerate(turns) if turn.flag is False and self._train_on == "all"),
            {index: turn.masked for index, turn in enumerate(turns) if turn.masked and turn.flag},
            variables,
        )


def _take_input(fields: Fields, key: str) -> str:
    value = fields.peek(key)
    if isinstance(value, list) and all(isinstance(passage, str) for passage in value):
        return "\n\n".join(fields.take(key))
    return fields.take_text(key)


def _take_system(fields: Fields, first: Turn) -> list[Turn]:
    """A conversation's own system message wins. The column then counts as read only if it says the same."""
    value = fields.peek("system")
    if isinstance(value, dict):
        value = value.get("parts", value.get("content", value))
    text = "" if is_blank(value) else read_content(value, fields).text
    if first.role != "system" or text in ("", first.message["content"]):
        fields.take("system")
    return [said("system", text)] if text.strip() and first.role != "system" else []


def _take_variables(fields: Fields) -> dict[str, Any]:
    value = fields.take("chat_template_kwargs")
    variables = (None if is_blank(value) else from_json(value, "'chat_template_kwargs'")) or {}
    if not isinstance(variables, dict):
        raise BadRowError(f"'chat_template_kwargs' must be an object, and is {excerpt(variables)}")
    if isinstance(fields.peek("enable_thinking"), bool):
        variables = {"enable_thinking": fields.take("enable_thinking"), **variables}
    return variables


def _pair_of_texts(chosen: str, rejected: str) -> Example:
    """Two whole transcripts: the prompt is the words that they begin with in common."""
    shared = chosen[: common_length(chosen, rejected)]
    prompt = shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)]
    if not prompt.strip():
        raise BadRowError("the pair has no prompt; name its column, as in columns = {prompt = '...'}")
    return tuple(Completion(prompt, text[len(prompt) :]) for text in (chosen, rejected))
