"""The tokenizer never gets a very long text at once, and the ids are those of the whole text."""

import numpy as np
import pytest

from lorapipe.dataloader.readers.text import PIECE_CHARACTERS
from lorapipe.dataloader.tokenizing.pieces import tokenize, tokenize_in_pieces
from tests.dataloader.support import chat, report_of
from tests.support.tiny import byte_tokenizer

TEXT = "one two, three\n" * (PIECE_CHARACTERS // 3)


class Watched:
    def __init__(self):
        self.tokenizer, self.longest = byte_tokenizer(), 0
        self.tokenizer.add_tokens(["one", " two", " three"])

    def __call__(self, texts, **keys):
        self.longest = max(self.longest, *map(len, texts))
        return self.tokenizer(texts, **keys)


@pytest.fixture(scope="module")
def whole():
    return Watched()([TEXT], add_special_tokens=False)["input_ids"][0]


def test_a_document_is_tokenized_in_pieces(whole):
    watched = Watched()
    (ids,) = tokenize_in_pieces(watched, [(TEXT, True)])
    assert np.array_equal(ids, whole)
    assert watched.longest < len(TEXT)


def test_a_row_is_tokenized_as_far_as_it_is_kept(whole):
    watched, length = Watched(), PIECE_CHARACTERS // 2
    (start,) = tokenize(watched, [TEXT], length)
    assert start.ids[: length + 1] == whole[: length + 1]
    assert watched.longest == 2 * PIECE_CHARACTERS


def test_such_a_row_is_truncated_like_any_other(space):
    data = space.prepare([chat("Q", TEXT), chat(TEXT, "A")], sequence_len=35)
    assert space.trained(data.train) == [[TEXT[:15]]]
    report = report_of(data)
    assert (report.truncated, report.replies_without_stop, sum(report.dropped.values())) == (1, 1, 1)
