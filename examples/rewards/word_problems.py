"""Rewards for word problems whose `answer` column ends in a number, as GSM8K's does."""

import re
from fractions import Fraction
from typing import Any

NUMBER = r"-?\d[\d,]*(?:\.\d+)?"


def numeric_answer(completions: list[Any], answer: list[Any], **_: Any) -> list[float | None]:
    """1 if the reply's last number is the answer's. None for a row that has no number to compare with."""
    pairs = (
        (_last_number(_text(reply)), _last_number(str(right))) for reply, right in zip(completions, answer, strict=True)
    )
    return [None if right is None else float(given == right) for given, right in pairs]


def ends_with_answer_line(completions: list[Any], **_: Any) -> list[float]:
    """1 if some reasoning is followed by a last line such as `#### 42`."""
    return [float(bool(re.fullmatch(rf"(?s).*\S\s*\n#### {NUMBER}\s*", _text(reply)))) for reply in completions]


def _text(completion: Any) -> str:
    """Where the prompts are lists of messages, so are the completions."""
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _last_number(text: str) -> Fraction | None:
    numbers = re.findall(NUMBER, text)
    return Fraction(numbers[-1].replace(",", "")[:100]) if numbers else None
