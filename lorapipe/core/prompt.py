"""What the model is asked to continue, and where its reply ends."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Prompt:
    ids: tuple[int, ...]
    max_new_tokens: int
    """No more than the context has room for."""
    stop_ids: frozenset[int]
    stop_texts: tuple[str, ...] = ()
    """The template's stop markers that the tokenizer spells in pieces."""
    row: Mapping[str, Any] = field(default_factory=dict)
    """As it was given, in JSON values, with its own last reply as `reference`."""

    @property
    def total_tokens(self) -> int:
        return len(self.ids) + self.max_new_tokens
