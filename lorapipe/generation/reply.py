"""A reply while it is being written, and when it ends."""

from typing import Any, NamedTuple

from lorapipe.core.prompt import Prompt
from lorapipe.core.seeds import derive_seed

_LONGEST_STOP_TOKENS = 32


class Draw(NamedTuple):
    token: int
    log_prob: float
    """At the sampling temperature, before any filter."""


class Reply:
    def __init__(self, prompt: Prompt, tokenizer: Any, *, seed: int, row: int, sample: int = 0, step: int = 0) -> None:
        """A token's random numbers depend only on `seed`, `row`, `sample`, `step` and its position."""
        self.prompt, self.row = prompt, row
        self.tokens = list(prompt.ids)
        self.log_probs: list[float] = []
        self.has_stopped = False
        """At a stop token, and not for its length."""
        self._tokenizer, self._identity = tokenizer, (seed, row, sample, step)

    @property
    def ids(self) -> list[int]:
        """With the stop token."""
        return self.tokens[len(self.prompt.ids) :]

    @property
    def is_finished(self) -> bool:
        return self.has_stopped or len(self.tokens) >= self.prompt.total_tokens

    @property
    def next_seed(self) -> int:
        return derive_seed("sample", *self._identity, len(self.tokens))

    @property
    def prompt_text(self) -> str:
        return self._tokenizer.decode(self.prompt.ids)

    @property
    def text(self) -> str:
        """Without its stop marker or any special token."""
        ids = self.ids
        if ids and ids[-1] in self.prompt.stop_ids:
            ids.pop()
        text = self._tokenizer.decode(ids, skip_special_tokens=True)
        return min((text.partition(stop)[0] for stop in self.prompt.stop_texts), key=len, default=text)

    @property
    def settled_text(self) -> str:
        """The start of `text` that no later token can change: not half a character, nor half a stop marker."""
        text = self.text
        if self.is_finished:
            return text
        begun = (stop[:length] for stop in self.prompt.stop_texts for length in range(len(stop)))
        return min(map(text.removesuffix, begun), key=len, default=text).rstrip("\ufffd")

    def append(self, token: int, log_prob: float = 0.0) -> None:
        self.tokens.append(token)
        self.log_probs.append(log_prob)
        self.has_stopped = token in self.prompt.stop_ids
        if self.prompt.stop_texts and not self.has_stopped:
            ending = self._tokenizer.decode(self.ids[-_LONGEST_STOP_TOKENS:])
            self.has_stopped = any(stop in ending for stop in self.prompt.stop_texts)

    def as_row(self) -> dict[str, Any]:
        return {**self.prompt.row, "completion": self.text, "completion_ids": self.ids}
