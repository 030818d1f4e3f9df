"""The benchmarks' reward functions."""

import re
from typing import Any


def token_sum(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """It means nothing, and always has spread."""
    return [sum(ids) % 1000 / 1000 for ids in completion_ids]


def opens_with_a_short_sentence(completions: list[str], **_: Any) -> list[float]:
    """Of 3 to 12 words."""
    openings = (re.match(r"[^.!?]*[.!?]", completion) for completion in completions)
    return [float(bool(opening and 3 <= len(opening[0].split()) <= 12)) for opening in openings]
