"""Calling the tokenizer, never on more text at once than is needed: it takes over 100 bytes for each character."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lorapipe.dataloader.examples import common_length
from lorapipe.dataloader.readers.text import PIECE_CHARACTERS, first_boundary

# Tokenizers may treat the start of a text specially, so a later piece is given a word to follow.
_LEAD_IN = "a"
# Cutting a text changes only the tokens next to the cut.
_SPARE_TOKENS = 1024
_LONGEST_WHOLE_TEXT = 4 * PIECE_CHARACTERS


class Tokenized:
    """A text's tokens, and where they stand in it."""

    def __init__(self, tokenizer: Any, text: str, ids: list[int], encoding: Any) -> None:
        self._tokenizer, self._text, self.ids, self._encoding = tokenizer, text, ids, encoding

    def covering(self, start: int, end: int) -> slice:
        """The tokens that hold any of these characters."""
        if self._encoding is None:
            return slice(self._count_before(start), self._count_before(end))
        tokens, offsets = range(len(self.ids)), self._encoding.token_to_chars
        first = bisect_right(tokens, start, key=lambda token: offsets(token)[1])
        return slice(first, bisect_left(tokens, end, key=lambda token: offsets(token)[0]))

    def belonging_to(self, start: int, end: int) -> slice:
        """The same, less a token at either end that has only white space there, as the next word has its space."""
        tokens = self.covering(start, end)
        first, stop = tokens.start, tokens.stop
        if self._encoding is not None and first < stop:
            (before, first_end), (last_start, after) = map(self._encoding.token_to_chars, (first, stop - 1))
            first += before < start and not self._text[start : min(first_end, end)].strip()
            stop -= after > end and not self._text[max(last_start, start) : end].strip()
        return slice(first, stop)

    def _count_before(self, at: int) -> int:
        return common_length(_call(self._tokenizer, [self._text[:at]])[0].ids, self.ids)


def tokenize(tokenizer: Any, texts: Sequence[str], length: int) -> list[Tokenized]:
    """A very long text is tokenized only so far that it is known to have more than `length` tokens."""
    starts = _call(tokenizer, [text[:PIECE_CHARACTERS] for text in texts])
    for number, text in enumerate(texts):
        size = PIECE_CHARACTERS
        while size < len(text) and len(starts[number].ids) <= length + _SPARE_TOKENS:
            size *= 2
            (starts[number],) = _call(tokenizer, [text[:size]])
    return starts


def tokenize_in_pieces(tokenizer: Any, texts: Sequence[tuple[str, bool]]) -> Iterator[NDArray[np.int64]]:
    """All the ids of each running text, which is given with whether it begins a document."""
    pieces = [_pieces(text, begins) for text, begins in texts]
    lead_in = len(_call(tokenizer, [_LEAD_IN])[0].ids) if texts else 0
    for (_, begins), first, rest in zip(texts, _call(tokenizer, [*map(next, pieces)]), pieces, strict=True):
        ids = [np.array(first.ids[0 if begins else lead_in :], np.int64)]
        ids += [np.array(_call(tokenizer, [piece])[0].ids[lead_in:], np.int64) for piece in rest]
        yield np.concatenate(ids)


def _pieces(text: str, begins: bool) -> Iterator[str]:
    start, lead_in = 0, "" if begins else _LEAD_IN
    while len(text) - start > _LONGEST_WHOLE_TEXT:
        end = start + PIECE_CHARACTERS
        end += first_boundary(text[end : end + PIECE_CHARACTERS])
        yield lead_in + text[start:end]
        start, lead_in = end, _LEAD_IN
    yield lead_in + text[start:]


def _call(tokenizer: Any, texts: list[str]) -> list[Tokenized]:
    if not texts:
        return []
    batch = tokenizer(
        texts, add_special_tokens=False, return_attention_mask=False, return_token_type_ids=False, verbose=False
    )
    results = zip(texts, batch["input_ids"], batch.encodings or [None] * len(texts), strict=True)
    return [Tokenized(tokenizer, *result) for result in results]
