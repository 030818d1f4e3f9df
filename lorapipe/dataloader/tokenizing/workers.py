"""Running an encoder in forked processes, one a core."""

import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from itertools import chain, cycle, islice
from multiprocessing.process import BaseProcess
from typing import IO, NamedTuple

from lorapipe.dataloader.readers.record import Record
from lorapipe.dataloader.tokenizing.encoder import Encoded, Encoder
from lorapipe.errors import LorapipeError

Task = tuple[int, list[Record]]
"""The index of the first record, and the records."""

_BATCHES_WORTH_WORKERS = 8
_MAX_WORKERS = 32
_CHARACTERS_IN_FLIGHT = 2**26


class _Running(NamedTuple):
    done: Future[None]
    outbox: IO[bytes]
    size: int

    def result(self) -> Encoded:
        self.done.result()
        self.outbox.seek(0)
        return pickle.loads(self.outbox.read())


def encode_all(encoder: Encoder, tasks: Iterator[Task]) -> Iterator[Encoded]:
    """In order, and with few batches in flight, so that memory does not grow with the file."""
    workers = worker_count()
    for task in islice(tasks, _BATCHES_WORTH_WORKERS if workers > 1 else None):
        yield encoder.encode(*task)
    if (following := next(tasks, None)) is None:
        return
    try:
        yield from _encode_in_pool(encoder, chain([following], tasks), workers)
    except BrokenProcessPool:
        raise LorapipeError(
            f"{encoder.source.path}: a process that was tokenizing it was killed, most likely for want of memory. "
            "Nothing was cached. Free some memory, or use fewer cores, as with `taskset -c 0-3 lorapipe ...`."
        ) from None


def _encode_in_pool(encoder: Encoder, tasks: Iterator[Task], workers: int) -> Iterator[Encoded]:
    with ExitStack() as stack:
        # Results come back in files. The pool would wait for ever on a worker that was killed while it sent one.
        outboxes: list[IO[bytes]] = [
            stack.enter_context(tempfile.TemporaryFile(buffering=0)) for _ in range(2 * workers + 1)
        ]
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (encoder, outboxes))
        stack.callback(pool.shutdown, cancel_futures=True)
        running: deque[_Running] = deque()
        for task, number in zip(tasks, cycle(range(len(outboxes)))):
            size = sum(record.size for record in task[1])
            running.append(_Running(pool.submit(_encode_in_worker, task, number), outboxes[number], size))
            while len(running) == len(outboxes) or sum(each.size for each in running) > _CHARACTERS_IN_FLIGHT:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def worker_count() -> int:
    if multiprocessing.current_process().daemon:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MAX_WORKERS)


_worker_encoder: Encoder
_worker_outboxes: list[IO[bytes]]


def _start_worker(encoder: Encoder, outboxes: list[IO[bytes]]) -> None:
    global _worker_encoder, _worker_outboxes
    _worker_encoder, _worker_outboxes = encoder, outboxes
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, args=(multiprocessing.parent_process(),), daemon=True).start()


def _end_with_parent(parent: BaseProcess) -> None:
    """A worker that outlived a killed run would wait for ever, and hold the cache's lock."""
    parent.join()
    os._exit(1)


def _encode_in_worker(task: Task, number: int) -> None:
    result = pickle.dumps(_worker_encoder.encode(*task))
    with open(_worker_outboxes[number].fileno(), "wb", closefd=False) as outbox:
        outbox.seek(0)
        outbox.write(result)
        outbox.truncate()
