"""TensorBoard's event files.

TensorBoard's own writer works from a thread, which loses the last steps to a kill and dies for good on a full disk.
"""

import io
import os
import struct
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from lorapipe.core.state import Histogram, Metrics
from lorapipe.reporting import overview
from lorapipe.reporting.record_file import RecordFile

_NAME = "events.out.tfevents.{}.lorapipe"
_RECORD_HEAD = struct.Struct("<Q4x")
_RECORD_TAIL_BYTES = 4


class EventFile:
    def __init__(self, folder: Path, start_step: int) -> None:
        earlier = sorted(folder.glob(_NAME.format("[0-9]" * 10)))
        self._start_step = start_step
        self._tags_at_start = {tag for path in earlier for tag in _cut_after(path, start_step)}
        # TensorBoard reads the files in the order of their names, and the clock may have gone back.
        stamp = max([int(time.time()), *(int(path.suffixes[-2][1:]) + 1 for path in earlier)])
        self._file = RecordFile(folder / _NAME.format(f"{stamp:010d}"))
        # A TensorBoard that is already running has read the dropped steps. This tells it to forget them.
        restart = Event(step=start_step + 1, session_log=SessionLog(status=SessionLog.START))
        self._opening = _record(Event(file_version="brain.Event:2")) + _record(restart)
        if start_step == 0 and overview.TAG not in self._tags_at_start:
            self._opening += _record(Event(summary=overview.summary()))

    def write(self, step: int, metrics: Metrics) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in metrics.scalars.items()]
        values += [Summary.Value(tag=tag, histo=_histogram(value)) for tag, value in metrics.histograms.items()]
        if step == self._start_step:
            values = [value for value in values if value.tag not in self._tags_at_start]
        opening, self._opening = self._opening, b""
        self._file.append(opening + _record(Event(step=step, summary=Summary(value=values))))

    def close(self, failed: bool) -> None:
        self._file.flush()


def _record(event: Event) -> bytes:
    event.wall_time = time.time()
    buffer = io.BytesIO()
    RecordWriter(buffer).write(event.SerializeToString())
    return buffer.getvalue()


def _histogram(histogram: Histogram) -> HistogramProto:
    edges, counts = histogram.edges, histogram.counts
    middles = [(low + high) / 2 for low, high in pairwise(edges)]
    return HistogramProto(
        min=edges[0],
        max=edges[-1],
        num=sum(counts),
        sum=sum(count * middle for count, middle in zip(counts, middles, strict=True)),
        sum_squares=sum(count * middle * middle for count, middle in zip(counts, middles, strict=True)),
        bucket_limit=edges[1:],
        bucket=counts,
    )


def _cut_after(path: Path, step: int) -> set[str]:
    """Drop the events after `step`, and a torn one. Returns the tags that `step` itself has."""
    size, tags = 0, set[str]()
    for event, end in _events(path):
        if event.step > step and event.HasField("summary"):
            break
        if event.step == step:
            tags.update(value.tag for value in event.summary.value)
        # A restart mark counts only once a kept summary follows it.
        if not event.HasField("session_log"):
            size = end
    os.truncate(path, size)
    return tags


def _events(path: Path) -> Iterator[tuple[Event, int]]:
    """Each whole event, with the offset at which it ends."""
    file_size = path.stat().st_size
    with path.open("rb") as file:
        while len(head := file.read(_RECORD_HEAD.size)) == _RECORD_HEAD.size:
            (length,) = _RECORD_HEAD.unpack(head)
            end = file.tell() + length + _RECORD_TAIL_BYTES
            if length == 0 or end > file_size:
                return
            try:
                yield Event.FromString(file.read(length)), end
            except DecodeError:
                return
            file.seek(end)
