"""Writing a dataset's store: its records are read in order here, and tokenized by worker processes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lorapipe.dataloader.readers import Reader
from lorapipe.dataloader.readers.megatron import IndexedDataset
from lorapipe.dataloader.readers.record import Record
from lorapipe.dataloader.tokenizing.encoder import Encoder, RowRules, outside_vocabulary
from lorapipe.dataloader.tokenizing.prompt_encoder import PromptRowEncoder
from lorapipe.dataloader.tokenizing.store import Block, BlockBuilder, Report, StoreWriter
from lorapipe.dataloader.tokenizing.workers import Task, encode_all
from lorapipe.errors import UserError
from lorapipe.objectives import RowKind

Advance = Callable[[int], None]

_BATCH_ROWS = 256
_BATCH_CHARACTERS = 2**18
_SCAN_TOKENS = 2**22


def build_rows(readers: Sequence[Reader], rules: RowRules, tokenizer: Any, folder: Path, advance: Advance) -> None:
    writer, report = StoreWriter(folder, rules.limits.vocabulary), Report()
    first_block, first_index = None, 0
    for reader in readers:
        kind = PromptRowEncoder if reader.source.rows == RowKind.PROMPTS else Encoder
        for block in _blocks(reader, kind(reader.source, rules, tokenizer), first_index, report, advance):
            first_block = first_block or block
            _check_same_kind(first_block, block)
            writer.append(block)
            first_index = int(block.facts["index"][-1]) + 1
        report.add(Report(read=reader.unread.blank_rows, unused_columns=sorted(reader.unread.keys)))
        if reader.unread.blank_rows:
            report.dropped["no prompt and no reply"] += reader.unread.blank_rows
    if not writer.rows:
        raise UserError(_why_empty(readers[0].source.path, report))
    writer.finish(report, list(tokenizer.get_added_vocab().values()))


def _blocks(reader: Reader, encoder: Encoder, first_index: int, report: Report, advance: Advance) -> Iterator[Block]:
    source, rules = reader.source, encoder.rules
    # A text file has no rows until it is cut, so there `max_rows` counts those.
    left = None if rules.max_rows is None else max(rules.max_rows - report.read, 0)
    max_records, max_cuts = (None, left) if reader.is_running_text else (left, None)
    cutter = TextCutter(source.path, encoder.text_prefix, rules.length, first_index, max_cuts)
    records = islice(reader.records(encoder.formats.is_header), max_records)
    has_text = has_rows = False
    for encoded in encode_all(encoder, _tasks(records, first_index)):
        report.add(encoded.report)
        advance(max(report.read, cutter.rows))
        has_text, has_rows = has_text or bool(encoded.documents), has_rows or bool(encoded.blocks)
        if has_text and has_rows:
            raise UserError(f"{source.path}: it mixes plain text with other rows. Give each kind an entry of its own.")
        yield from encoded.blocks
        for document in encoded.documents:
            cutter.add(document, ends_row=source.dataset_type == "completion")
        yield from cutter.take()
        if cutter.is_full:
            return
    cutter.add(np.empty(0, np.int32), ends_row=True)
    yield from cutter.take()


def build_megatron(files: Sequence[Path], rules: RowRules, tokenizer: Any, folder: Path, advance: Advance) -> None:
    """Only facts are stored; the rows are slices of the user's files."""
    vocabulary, length = rules.limits.vocabulary, rules.length
    writer, report = StoreWriter(folder, vocabulary), Report()
    for number, path in enumerate(files):
        dataset = IndexedDataset.open(path)
        tokens = dataset.tokens if rules.max_rows is None else dataset.tokens[: (rules.max_rows - writer.rows) * length]
        report.read += len(dataset.lengths)
        report.shapes["megatron"] += len(dataset.lengths)
        starts = np.arange(0, len(tokens), length)
        if len(starts) > 1 and starts[-1] == len(tokens) - 1:
            starts[-1] -= 1  # A lone last token needs one before it to be trained.
        for scanned in np.array_split(starts, len(tokens) // _SCAN_TOKENS + 1):
            if not len(scanned):
                continue
            builder = BlockBuilder(str(path))
            for index, start in enumerate(scanned.tolist(), start=writer.rows):
                ids = tokens[start : start + length]
                if ids.min() < 0 or ids.max() >= vocabulary:
                    at = start + int(np.argmax((ids < 0) | (ids.astype(np.int64) >= vocabulary)))
                    cause = outside_vocabulary("the token id", tokens[at], vocabulary)
                    raise UserError(f"{path.with_suffix('.bin')}, sequence {dataset.sequence_at(at) + 1}: {cause}")
                builder.add(index, [(ids.astype(np.int32),) * 2])
            block = builder.build()
            block.facts["file"], block.facts["start"] = number, scanned
            writer.refer(block)
            advance(writer.rows)
    writer.finish(report, list(tokenizer.get_added_vocab().values()))


class TextCutter:
    """Joins documents and cuts them into rows of one length, each after the tokenizer's BOS if it adds one."""

    def __init__(self, place: str, prefix: list[int], length: int, first_index: int, max_rows: int | None) -> None:
        self._place, self._prefix, self._first_index, self._max_rows = place, prefix, first_index, max_rows
        self._room = max(length - len(prefix), 1)
        self._pending = self._previous = np.empty(0, np.int32)
        self._builder = BlockBuilder(place)
        self._taken = self.rows = 0

    @property
    def is_full(self) -> bool:
        return self.rows == self._max_rows

    def add(self, document: NDArray[np.int32], ends_row: bool) -> None:
        tokens = np.concatenate([self._pending, document])
        whole = len(tokens) if ends_row else len(tokens) - len(tokens) % self._room
        self._pending = tokens[whole:]
        for start in range(0, whole, self._room):
            if self.is_full:
                return
            own = tokens[start : start + self._room]
            # A lone last token needs one before it to be trained.
            before = self._previous[-1:] if len(own) + len(self._prefix) == 1 < self._room else self._prefix
            row = np.concatenate([np.array(before, np.int32), own])
            self._builder.add(self._first_index + self.rows, [(row, row)])
            self._previous, self.rows = own, self.rows + 1

    def take(self) -> Iterator[Block]:
        if self.rows > self._taken:
            yield self._builder.build()
            self._builder, self._taken = BlockBuilder(self._place), self.rows


def _tasks(records: Iterable[Record], first_index: int) -> Iterator[Task]:
    batch: list[Record] = []
    size = 0
    for record in records:
        batch.append(record)
        size += record.size
        if len(batch) == _BATCH_ROWS or size >= _BATCH_CHARACTERS:
            yield first_index, batch
            first_index, batch, size = first_index + len(batch), [], 0
    if batch:
        yield first_index, batch


def _check_same_kind(first: Block, block: Block) -> None:
    if bool(first.facts["lengths"][0, 1]) != bool(block.facts["lengths"][0, 1]):
        pair, single = (first, block) if first.facts["lengths"][0, 1] else (block, first)
        raise UserError(f"{pair.place} is a preference pair, and {single.place} is not. A dataset holds one kind.")


def _why_empty(path: str, report: Report) -> str:
    if not report.read:
        return f"{path}: it holds no rows."
    reasons = "; ".join(f"{reason}: {count:,}" for reason, count in report.dropped.items())
    return "\n".join(
        [f"{path}: none of its {report.read:,} rows is left to train on ({reasons}).", *report.skipped[:1]]
    )
