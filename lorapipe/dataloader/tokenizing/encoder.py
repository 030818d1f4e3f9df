"""From records to token ids and labels, a batch at a time. This is the part that worker processes run."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import Any, TypeGuard

import numpy as np
import xxhash
from numpy.typing import NDArray

from lorapipe.core.batch import IGNORED
from lorapipe.core.escaping import printable
from lorapipe.dataloader.chat.grammar import SET_A_TEMPLATE, Grammar
from lorapipe.dataloader.chat.rendered import Rendered, Reply
from lorapipe.dataloader.chat.replies import render_conversation
from lorapipe.dataloader.examples import BadRowError, Completion, Conversation, Document, Example, Tokens, fault_at
from lorapipe.dataloader.formats import RowFormatReader
from lorapipe.dataloader.readers.record import Record, is_unicode
from lorapipe.dataloader.source import Source
from lorapipe.dataloader.tokenizing.pieces import Tokenized, tokenize, tokenize_in_pieces
from lorapipe.dataloader.tokenizing.store import Block, BlockBuilder, Report
from lorapipe.dataloader.tokenizing.tokenizer import ModelLimits
from lorapipe.errors import UserError
from lorapipe.objectives import RowKind

Ids = NDArray[np.int32]

DEFAULT_SEQUENCE_LEN = 4096
_MOST_GRAMMARS = 64


@dataclass(frozen=True)
class RowRules:
    """The settings of a dataset that decide which tokens its rows have."""

    limits: ModelLimits
    sequence_len: int | None
    overlong: str | None
    skip_bad_rows: bool
    max_rows: int | None
    template_date: date | None = None

    @property
    def length(self) -> int:
        return self.sequence_len or min(DEFAULT_SEQUENCE_LEN, self.limits.context or DEFAULT_SEQUENCE_LEN)


@dataclass
class Encoded:
    report: Report
    blocks: list[Block]
    documents: list[Ids]
    """Running text, still to be cut into rows."""


@dataclass
class _Sequence:
    input_ids: Ids
    labels: Ids
    replies: list[tuple[int, int, str]] = field(default_factory=list)
    """The first token, the token after the last, and the stop token."""
    has_other_labels: bool = False


class Encoder:
    def __init__(self, source: Source, rules: RowRules, tokenizer: Any) -> None:
        self.source, self.rules, self.tokenizer = source, rules, tokenizer
        self.formats = RowFormatReader(source)
        self._day = rules.template_date or date.today()
        self._grammars: dict[str, Grammar] = {}

    @cached_property
    def text_prefix(self) -> list[int]:
        """What the tokenizer puts before any text, as it will when the model is used: BOS, or nothing."""
        own, full = (self.tokenizer("a", add_special_tokens=added)["input_ids"] for added in (False, True))
        return full[: full.index(own[0])] if own and own[0] in full else []

    def encode(self, first_index: int, records: Sequence[Record]) -> Encoded:
        report = Report(read=sum(not isinstance(value, Document) or value.begins for _, value, _ in records))
        rows, by_index = [], dict[int, dict[str, Any]]()
        for index, (place, value, _) in enumerate(records, start=first_index):
            with self._reading(place, report):
                if isinstance(value, BadRowError):
                    raise value
                values = by_index.setdefault(index, {}) if self.source.rows == RowKind.LABELLED else None
                row_format, example = self.formats.read(value, values)
                if example:
                    rows.append((index, place, row_format, example, [self._render(part) for part in example]))
                else:
                    report.dropped["flagged as not to be trained"] += 1

        texts = [part.text for *_, example, parts in rows for part in parts if part and not _is_text(example)]
        tokenized = iter(tokenize(self.tokenizer, texts, self.rules.length))
        pieces = [(part.text, example[0].begins) for *_, example, (part, *_) in rows if part and _is_text(example)]
        running_text = iter(tokenize_in_pieces(self.tokenizer, pieces))
        builders: dict[int, BlockBuilder] = {}
        documents = []
        for index, place, row_format, example, parts in rows:
            with self._reading(place, report):
                if isinstance(example[0], Document):
                    documents += self._document(example[0], next(running_text), report)
                    report.notes.update(note for part in parts if part for note in part.notes)
                else:
                    tokens = [next(tokenized) if part else None for part in parts]
                    sequences = [self._label(*each) for each in zip(example, parts, tokens, strict=True)]
                    if self._fit(sequences, row_format == "pretokenized", report):
                        report.notes.update(note for part in parts if part for note in part.notes)
                        builder = builders.get(len(example)) or builders.setdefault(len(example), BlockBuilder(place))
                        pairs = [(each.input_ids, each.labels) for each in sequences]
                        builder.add(index, pairs, _identity(example), by_index.get(index))
                report.shapes[row_format] += 1
        grammar = next(iter(self._grammars.values()), None)
        self._note_template_date(report)
        report.stop_texts = (
            [stop for stop in grammar.text_closing.stops if stop not in grammar.markers] if grammar else []
        )
        report.unused_columns = self.formats.unread(grammar.reads if grammar else lambda name: False)
        return Encoded(report, [builder.build() for builder in builders.values()], documents)

    def _note_template_date(self, report: Report) -> None:
        if any(grammar.writes_date for grammar in self._grammars.values()):
            report.template_date = self._day.isoformat()

    @contextmanager
    def _reading(self, place: str, report: Report) -> Iterator[None]:
        try:
            yield
        except (BadRowError, UserError) as error:
            message = printable(fault_at(place, error))
            if isinstance(error, UserError):
                raise UserError(message) from None
            if not self.rules.skip_bad_rows:
                raise UserError(f"{message}\nTo leave out such rows instead, set on_bad_row = 'skip'.") from None
            report.dropped["bad rows, skipped"] += 1
            report.skipped.append(message)

    def grammar(self, variables: Mapping[str, Any]) -> Grammar:
        """A variable such as `enable_thinking` changes what the template writes around a reply."""
        key = json.dumps(variables, default=str) if variables else ""
        if key not in self._grammars:
            if len(self._grammars) == _MOST_GRAMMARS:
                self._grammars.popitem()
            self._grammars[key] = self._learn_grammar(variables)
        return self._grammars[key]

    def _learn_grammar(self, variables: Mapping[str, Any]) -> Grammar:
        if not (self.source.chat_template or self.tokenizer.chat_template):
            raise UserError(
                "the row is a conversation, and the tokenizer has no chat template, as is usual for a base model. "
                + SET_A_TEMPLATE
            )
        ends = [end for end in self.rules.limits.end_token_ids if 0 <= end < len(self.tokenizer)]
        end_tokens = frozenset(self.tokenizer.convert_ids_to_tokens(ends))
        return Grammar(self.tokenizer, self.source.chat_template, end_tokens, self._day, variables)

    def _render(self, part: Document | Completion | Conversation | Tokens) -> Rendered | None:
        match part:
            case Conversation():
                rendered = render_conversation(self.grammar(part.variables), part)
            case Completion(prompt, completion):
                stop = self.tokenizer.eos_token or ""
                text = prompt + completion.removesuffix(stop) + stop
                rendered = Rendered(text, [Reply(len(prompt), len(text), stop)])
            case Document(text, _, ends):
                stop = self.tokenizer.eos_token
                text = text.rstrip() if ends and stop and text.rstrip().endswith(stop) else text
                rendered = Rendered(text, [])
            case _:
                return None
        refuse_surrogates(rendered.text)
        if "\0" in rendered.text or "\x1b" in rendered.text:
            rendered.notes.append("rows with NUL characters or terminal escape codes")
        return rendered

    def _document(self, document: Document, ids: NDArray[np.int64], report: Report) -> list[Ids]:
        if document.begins and document.ends and not document.text.strip():
            report.dropped["empty documents"] += 1
            return []
        if document.begins and ids[: len(self.text_prefix)].tolist() == self.text_prefix:
            ids = ids[len(self.text_prefix) :]
        if document.ends and (stop := self.tokenizer.eos_token_id) is not None and ids[-1:].tolist() != [stop]:
            ids = np.append(ids, stop)
        return [self.known(ids, "the token id")]

    def _label(self, part: Any, rendered: Rendered | None, tokens: Tokenized | None) -> _Sequence:
        if rendered is None or tokens is None:
            given_ids = self.known(part.input_ids, "the token id")
            if part.labels is part.input_ids:
                return _Sequence(given_ids, given_ids)
            # A label that equals its id is known to be in the vocabulary.
            differing = part.labels[(part.labels != IGNORED) & (part.labels != part.input_ids)]
            self.known(differing, "the label")
            return _Sequence(given_ids, part.labels.astype(np.int32), has_other_labels=bool(len(differing)))
        prefix = self.text_prefix if isinstance(part, Completion) else []
        prefix = [] if tokens.ids[: len(prefix)] == prefix else prefix
        input_ids = self.known(np.array(prefix + tokens.ids, np.int64), "the token id")
        labels = input_ids.copy() if self.source.train_on == "all" else np.full_like(input_ids, IGNORED)
        own_ids, own_labels = input_ids[len(prefix) :], labels[len(prefix) :]
        replies = [(tokens.covering(reply.start, reply.end), reply.stop) for reply in rendered.replies]
        for trained in [where for where, _ in replies] + [tokens.covering(*span) for span in rendered.flagged]:
            own_labels[trained] = own_ids[trained]
        for span in rendered.masked:
            own_labels[tokens.belonging_to(*span)] = IGNORED
        shift = len(prefix)
        return _Sequence(input_ids, labels, [(at.start + shift, at.stop + shift, stop) for at, stop in replies])

    def known(self, ids: NDArray[np.int64], what: str) -> Ids:
        """The ids as they are stored. Raises `BadRowError` if one is outside the vocabulary."""
        vocabulary = self.rules.limits.vocabulary
        if len(ids) and ids.view(np.uint64).max() >= vocabulary:
            raise BadRowError(outside_vocabulary(what, ids[(ids < 0) | (ids >= vocabulary)][0], vocabulary))
        return ids.astype(np.int32)

    def _fit(self, sequences: list[_Sequence], pretokenized: bool, report: Report) -> bool:
        """Cut the row to length, and say whether it is kept."""
        longest = max(len(sequence.input_ids) for sequence in sequences)
        limit = (self.rules.sequence_len or longest) if pretokenized else self.rules.length
        if longest > limit:
            if (self.rules.overlong or ("drop" if pretokenized else "truncate")) == "drop":
                report.dropped[f"longer than sequence_len = {limit}"] += 1
                return False
            for sequence in sequences:
                sequence.input_ids, sequence.labels = sequence.input_ids[:limit], sequence.labels[:limit]
        if not all(sequence.labels[1:].max(initial=IGNORED) >= 0 for sequence in sequences):
            if longest > limit or not pretokenized:
                where = f" within sequence_len = {limit}" if longest > limit else ""
                report.dropped[f"no trained token{where}"] += 1
                return False
            report.notes["rows with no trained token"] += 1
        if sequences[0].has_other_labels or sequences[-1].has_other_labels:
            report.notes["rows whose labels differ from their ids, as if they were already shifted"] += 1
        report.truncated += longest > limit
        if len(sequences) == 2 and np.array_equal(sequences[0].input_ids, sequences[1].input_ids):
            report.notes["pairs whose chosen and rejected tokens are the same"] += 1
        for first, end, stop in (reply for sequence in sequences for reply in sequence.replies):
            if stop and end <= limit:
                report.stop_tokens[stop] += 1
            elif first < limit:
                report.replies_without_stop += 1
        return True


def refuse_surrogates(text: str) -> None:
    if not is_unicode(text):
        raise BadRowError("the text holds half of a surrogate pair, which is no character")


def outside_vocabulary(what: str, token: Any, vocabulary: int) -> str:
    return f"{what} {token} is outside the model's vocabulary of {vocabulary}; is the tokenizer the model's own?"


def _is_text(example: Example) -> TypeGuard[tuple[Document]]:
    return isinstance(example[0], Document)


def _identity(example: Example) -> int | None:
    """A hash of what the row says, so that the eval split is the same for every tokenizer."""
    if isinstance(example[0], Tokens):
        return None
    said = [
        "".join(message["content"] for message in part.messages) if isinstance(part, Conversation) else repr(part)
        for part in example
    ]
    return xxhash.xxh3_64_intdigest("".join(said).encode(errors="replace"))
