"""A conversation's turns in the order and grouping in which the model would meet them."""

from itertools import groupby
from typing import NamedTuple

from lorapipe.dataloader.examples import BadRowError, Message, Span
from lorapipe.dataloader.formats.tools import match_results


class Turn(NamedTuple):
    message: Message
    flag: bool | None = None
    """Whether the data says that it is trained."""
    masked: tuple[Span, ...] = ()
    """The parts of its text that the data says are not."""
    is_given: bool = False
    """It is part of a prompt."""

    @property
    def role(self) -> str:
        return self.message["role"]


def said(role: str, text: str) -> Turn:
    return Turn({"role": role, "content": text})


def as_prompt(turns: list[Turn]) -> list[Turn]:
    return [turn._replace(is_given=True) if turn.role == "assistant" else turn for turn in turns]


def arranged(turns: list[Turn]) -> list[Turn]:
    """A reply that is spread over several messages becomes one, and results follow the order of their calls."""
    if all(len(turn.message) == 2 for turn in turns):
        return turns
    result: list[Turn] = []
    for is_result, run in groupby(turns, key=lambda turn: turn.role == "tool"):
        if is_result:
            result += _in_call_order(list(run), result[-1].message if result else {})
            continue
        for turn in run:
            if result and _continues(result[-1], turn):
                result[-1] = _joined(result[-1], turn)
            else:
                result.append(turn)
    return result


def _continues(first: Turn, second: Turn) -> bool:
    if not (first.role == second.role == "assistant" and first.is_given == second.is_given):
        return False
    only_thinks = "reasoning_content" in first.message and not first.message["content"]
    return "tool_calls" in second.message or (only_thinks and "tool_calls" not in first.message)


def _joined(first: Turn, second: Turn) -> Turn:
    if (first.flag is False) != (second.flag is False):
        raise BadRowError("the messages of one reply are flagged differently; a reply is trained whole or not at all")
    message = {**first.message, **second.message}
    for key in message.keys() & {"content", "reasoning_content"}:
        message[key] = "\n\n".join(filter(None, (turn.message.get(key) for turn in (first, second))))
    if calls := first.message.get("tool_calls"):
        message["tool_calls"] = calls + second.message["tool_calls"]
    shift = len(message["content"]) - len(second.message["content"])
    masked = first.masked + tuple((start + shift, end + shift) for start, end in second.masked)
    return first._replace(message=message, masked=masked)


def _in_call_order(results: list[Turn], reply: Message) -> list[Turn]:
    """Most templates write no ids, so a result's place is all that ties it to its call."""
    calls = reply.get("tool_calls", [])
    places = match_results(calls, [turn.message for turn in results])
    if places is None:
        return results
    if skipped := set(range(max(places))) - set(places):
        raise BadRowError(f"call {min(skipped) + 1} of a reply has no result, though a later one has")
    answers = dict(zip(places, results, strict=True))
    return [
        answers[place]._replace(message={"name": calls[place]["function"]["name"], **answers[place].message})
        for place in sorted(answers)
    ]
