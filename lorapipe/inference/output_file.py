"""The replies on disk, such that no interruption loses a finished one.

The output holds whole rows in the prompts' order. Replies finish in another order, so each also goes into a journal
beside it at once. The same command reads that and goes on, and removes it at the end.
"""

import json
import logging
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import xxhash

from lorapipe.config import Config
from lorapipe.config.schema.model import ContextKeys, ModelKeys
from lorapipe.config.schema.sampling import NOT_DECIDING
from lorapipe.core.atomic import write_atomically, writing_to
from lorapipe.core.text import json_lines
from lorapipe.errors import UserError
from lorapipe.generation import Reply
from lorapipe.saver.resume_policy import weight_fingerprints

logger = logging.getLogger(__name__)

_STREAMS = ("/dev/std", "/dev/fd/", "/proc/self/fd/")
_DECIDING_KEYS = {*ModelKeys.model_fields, *ContextKeys.model_fields, "init_adapter", "seed", "sampling"}


class OutputFile:
    """Only rank 0 calls its methods."""

    def __init__(self, path: Path, config: Config, replies: Sequence[Reply]) -> None:
        self._path, self._config, self._replies = path, config, replies
        self._written = 0

    def recall(self) -> dict[int, list[int]]:
        """The replies of an earlier, interrupted run, by row. It also finds out whether the output can be written."""
        if self._journal is None:
            if not os.access(self._path, os.W_OK):
                raise UserError(f"--output {self._path} cannot be written by the ranks. Name a file, or /dev/stdout.")
            return {}
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._path.parent).close()
            if self._path.exists():
                self._path.open("ab").close()
            lines = self._journal.read_bytes().splitlines() if self._journal.exists() else []
        except OSError as error:
            raise UserError(f"--output {self._path} cannot be written: {error.strerror}.") from error
        if not lines:
            return {}
        if lines[0] != self._digest.encode():
            raise UserError(
                f"{self._journal} holds the unfinished replies to other prompts or settings. Name another --output, or "
                "delete that file to start again."
            )
        known = {}
        for line in lines[1:]:
            with suppress(ValueError):  # A line that the interruption cut off.
                row, ids = json.loads(line)
                known[row] = ids
        logger.info("Going on from the %d replies in %s.", len(known), self._journal)
        return known

    def begin(self) -> None:
        with writing_to(self._path):
            if self._journal:
                finished = [[reply.row, reply.ids] for reply in self._replies if reply.is_finished]
                write_atomically(self._journal, f"{self._digest}\n{json_lines(finished).decode()}")
            self._file = self._path.open("wb" if self._journal else "ab")
            self._write_ready()

    def add(self, reply: Reply) -> None:
        with writing_to(self._path):
            if self._journal:
                with self._journal.open("ab") as journal:
                    journal.write(json_lines([[reply.row, reply.ids]]))
            self._write_ready()

    def finish(self) -> None:
        self._file.close()
        if self._journal:
            self._journal.unlink(missing_ok=True)

    @cached_property
    def _journal(self) -> Path | None:
        """A pipe or a terminal has none."""
        is_stream = self._path.is_fifo() or self._path.is_char_device() or str(self._path).startswith(_STREAMS)
        return None if is_stream else self._path.with_name(f"{self._path.name}.partial")

    @cached_property
    def _digest(self) -> str:
        config = self._config
        settings = config.model_dump_json(include=_DECIDING_KEYS, exclude={"sampling": set(NOT_DECIDING)})
        digest = xxhash.xxh3_128(repr((settings, config.revision, weight_fingerprints(config))).encode())
        for reply in self._replies:
            digest.update(repr((reply.prompt.ids, sorted(reply.prompt.stop_ids), reply.prompt.stop_texts)).encode())
        return digest.hexdigest()

    def _write_ready(self) -> None:
        start = self._written
        while self._written < len(self._replies) and self._replies[self._written].is_finished:
            self._written += 1
        self._file.write(json_lines(reply.as_row() for reply in self._replies[start : self._written]))
        self._file.flush()
