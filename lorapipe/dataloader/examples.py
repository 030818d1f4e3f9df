"""What a row of a file holds, whatever its format and columns were."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Message = dict[str, Any]
Span = tuple[int, int]
"""The first character, and the one after the last."""


class BadRowError(Exception):
    """Why one row cannot be used. The caller knows where the row is, and whether to stop or skip it."""


@dataclass(frozen=True)
class Document:
    """Running text. A long file comes in several pieces."""

    text: str
    begins: bool = True
    ends: bool = True


@dataclass(frozen=True)
class Completion:
    """Text that goes through no chat template. Only what follows the prompt is trained."""

    prompt: str
    completion: str


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    trained: tuple[int, ...]
    """The places in `messages` of those to train: replies, and any other that the data flags."""
    excluded: tuple[int, ...] = ()
    """Those that the data flags as not to be trained, where every token would be."""
    masked: Mapping[int, Sequence[Span]] = field(default_factory=dict)
    """By a message's place, the parts of its text that are not trained."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the chat template, such as `enable_thinking`."""


@dataclass(frozen=True)
class Tokens:
    input_ids: NDArray[np.int64]
    labels: NDArray[np.int64]


Example = tuple[Document | Completion | Conversation | Tokens, ...]
"""One part, or the chosen and the rejected part of a preference pair."""


def fault_at(place: str, error: Exception) -> str:
    """A row's fault as a whole sentence, after the place where the row stands."""
    return f"{place}: {error}" + ("" if str(error).endswith((".", "?")) else ".")


def excerpt(value: Any, limit: int = 60) -> str:
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many items the two begin with in common."""
    differing = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))
