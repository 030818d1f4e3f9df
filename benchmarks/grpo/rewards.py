"""The benchmarks' reward functions."""

from typing import Any


def token_sum(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """It means nothing, and always has spread."""
    return [sum(ids) % 1000 / 1000 for ids in completion_ids]


def one_short_sentence(completions: list[str], **_: Any) -> list[float]:
    """Of 4 to 12 words, with its only full stop at its end."""
    texts = (completion.strip() for completion in completions)
    return [float(4 <= len(text.split()) <= 12 and text.endswith(".") and text.count(".") == 1) for text in texts]
