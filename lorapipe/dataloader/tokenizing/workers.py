"""Running an encoder in forked processes, one a core."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import chain, islice
from multiprocessing.process import BaseProcess

from lorapipe.dataloader.readers.record import Record
from lorapipe.dataloader.tokenizing.encoder import Encoded, Encoder

Task = tuple[int, list[Record]]
"""The index of the first record, and the records."""

_BATCHES_WORTH_WORKERS = 8
_MAX_WORKERS = 32


def encode_all(encoder: Encoder, tasks: Iterator[Task]) -> Iterator[Encoded]:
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
    threading.Thread(target=_end_with_parent, args=(multiprocessing.parent_process(),), daemon=True).start()


def _end_with_parent(parent: BaseProcess) -> None:
    """A worker that outlived a killed run would wait for ever, and hold the cache's lock."""
    parent.join()
    os._exit(1)


def _encode_in_worker(task: Task) -> Encoded:
    return _worker_encoder.encode(*task)
