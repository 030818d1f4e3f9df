"""Writing a dataset's store: its records are read in order here, and tokenized by worker processes."""

import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lorapipe.dataloader.encoder import Encoded, Encoder, RowRules, outside_vocabulary
from lorapipe.dataloader.examples import Document
from lorapipe.dataloader.readers import Reader
from lorapipe.dataloader.readers.megatron import IndexedDataset
from lorapipe.dataloader.readers.record import Record
from lorapipe.dataloader.report import Report
from lorapipe.dataloader.store import Block, BlockBuilder, StoreWriter
from lorapipe.errors import UserError

Advance = Callable[[int], None]
Task = tuple[int, list[Record]]

BATCH_ROWS = 256
_BATCHES_WORTH_WORKERS = 8
_MAX_WORKERS = 32
_SCAN_TOKENS = 2**22


def build_rows(readers: Sequence[Reader], rules: RowRules, tokenizer: Any, folder: Path, advance: Advance) -> None:
    writer, report = StoreWriter(folder, rules.limits.vocabulary), Report()
    first_block, numbered = None, 0
    for reader in readers:
        encoder = Encoder(reader.source, rules, tokenizer)
        cutter = _TextCutter(reader.source.path, encoder.text_prefix, rules.length)
        rows_before, kinds = writer.rows, set()
        left = None if rules.max_rows is None else max(rules.max_rows - report.read, 0)
        tasks = _tasks(islice(reader.records(encoder.shapes.is_header), left), numbered)
        read_before = report.read
        for encoded in chain(_encode_all(encoder, tasks), [None]):
            if encoded is None:
                blocks = cutter.cut([], numbered, ends=True)
            else:
                report.add(encoded.report)
                advance(report.read)
                kinds |= {"text"} if encoded.documents else set()
                kinds |= {"rows"} if encoded.blocks else set()
                apart = reader.source.dataset_type == "completion"
                blocks = encoded.blocks + cutter.cut(encoded.documents, numbered, ends=apart)
            if len(kinds) > 1:
                raise UserError(f"{reader.source.path}: it mixes plain text with other rows. Give each its own entry.")
            for block in blocks:
                first_block = first_block or block
                _check_same_kind(first_block, block)
                writer.append(block)
        numbered += max(report.read - read_before, writer.rows - rows_before)
    if not writer.rows:
        raise UserError(_why_empty(readers[0].source.path, report))
    writer.finish(report, list(tokenizer.get_added_vocab().values()))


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


class _TextCutter:
    """Joins documents and cuts them into rows of one length, each after the tokenizer's BOS if it adds one."""

    def __init__(self, place: str, prefix: list[int], length: int) -> None:
        self._place, self._prefix = place, np.array(prefix, np.int32)
        self._room = max(length - len(prefix), 1)
        self._pending = self._previous = np.empty(0, np.int32)
        self._rows = 0

    def cut(self, documents: list[NDArray[np.int32]], first_index: int, ends: bool) -> list[Block]:
        """With `ends`, no row goes on past the end of a document."""
        rows = []
        for run in [[document] for document in documents] or [[]] if ends else [documents]:
            tokens = np.concatenate([self._pending, *run])
            whole = len(tokens) if ends else len(tokens) - len(tokens) % self._room
            rows += [self._row(tokens[start : start + self._room]) for start in range(0, whole, self._room)]
            self._pending = tokens[whole:]
        builder = BlockBuilder(self._place)
        for index, row in enumerate(rows, start=first_index + self._rows):
            builder.add(index, [(row, row)])
        self._rows += len(rows)
        return [builder.build()] if rows else []

    def _row(self, tokens: NDArray[np.int32]) -> NDArray[np.int32]:
        # A lone last token needs one before it to be trained.
        before = self._previous[-1:] if len(tokens) + len(self._prefix) == 1 < self._room else self._prefix
        self._previous = tokens
        return np.concatenate([before, tokens])


def _tasks(records: Iterable[Record], first_index: int) -> Iterator[Task]:
    batch: list[Record] = []
    for record in records:
        batch.append(record)
        if len(batch) == BATCH_ROWS or (isinstance(record.value, Document) and len(record.value.text) > 2**16):
            yield first_index, batch
            first_index, batch = first_index + len(batch), []
    if batch:
        yield first_index, batch


def _encode_all(encoder: Encoder, tasks: Iterator[Task]) -> Iterator[Encoded]:
    """In order, and with few batches in flight, so that memory does not grow with the file."""
    workers = worker_count()
    for task in islice(tasks, _BATCHES_WORTH_WORKERS if workers > 1 else None):
        yield encoder.encode(*task)
    if (following := next(tasks, None)) is None:
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (encoder,))
    try:
        running: deque[Future[Encoded]] = deque()
        for task in chain([following], tasks):
            running.append(pool.submit(_encode_in_worker, task))
            if len(running) > 2 * workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def worker_count() -> int:
    if multiprocessing.current_process().daemon:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MAX_WORKERS)


_worker_encoder: Encoder


def _start_worker(encoder: Encoder) -> None:
    global _worker_encoder
    _worker_encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()


def _end_with_parent(parent: int) -> None:
    """A worker that outlived a killed run would wait for ever, and hold the cache's lock."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _encode_in_worker(task: Task) -> Encoded:
    return _worker_encoder.encode(*task)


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
