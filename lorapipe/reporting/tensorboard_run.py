"""TensorBoard."""

import tempfile
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING

from lorapipe.core.escaping import printable
from lorapipe.core.state import Metrics, Sample

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

# For the Custom Scalars tab. The main one sorts by name, which puts the loss behind pages of quantiles.
_OVERVIEW = {
    "Loss": r"^(train|eval/.*)/loss$",
    "Top-1 accuracy": r".*/top1_accuracy$",
    "Gradient norm": r"^train/grad_norm$",
    "Learning rate": r"^train/lr$",
    "Tokens a second": r"^train/tokens_per_second$",
    "Peak memory by stage, GiB": r".*/peak_memory_gib$",
    "Idle share by stage": r".*/idle_share$",
}
_PREFIX = "events.out.tfevents"


class TensorBoardRun:
    """Each write is flushed, so that no checkpoint is ever ahead of it.

    A full disk ends a `SummaryWriter` for good. Once there is room, a new one takes over and writes what was missed.
    """

    def __init__(self, folder: Path, start_step: int) -> None:
        self._folder = folder
        # A run that starts over repeats the eval at step 0.
        self._purge_step = start_step + 1 if start_step else 0
        self._recent: list[tuple[int, Metrics]] = []
        """What a new writer must write: all from `_purge_step` on."""
        self._writer: SummaryWriter | None = None
        with suppress(OSError):
            self._writer = self._open()

    def write(self, step: int, metrics: Metrics) -> None:
        self._recent.append((step, metrics))
        writer, self._writer = self._writer, None
        if writer:
            _add(writer, step, metrics)
        self._writer = writer or self._open()
        self._purge_step = step
        self._recent = [entry for entry in self._recent if entry[0] == step]

    def close(self, failed: bool) -> None:
        (self._writer or self._open()).close()

    def _open(self) -> "SummaryWriter":
        from torch.utils.tensorboard import SummaryWriter  # Only rank 0 pays for this import.

        # Each writer that met a full disk would leave an empty file and print a traceback.
        with tempfile.TemporaryFile(dir=self._folder) as probe:
            probe.write(bytes(2**16))
        _sort_before_now(self._folder)
        writer = SummaryWriter(self._folder, purge_step=self._purge_step)
        if self._purge_step == 0:
            writer.add_custom_scalars({"Overview": {title: ["Multiline", [tags]] for title, tags in _OVERVIEW.items()}})
        for step, metrics in self._recent:
            _add(writer, step, metrics)
        return writer


def _add(writer: "SummaryWriter", step: int, metrics: Metrics) -> None:
    from tensorboard.compat.proto.summary_pb2 import Summary

    # As one event: `add_scalar` opens the file again for each of some 75 tags.
    scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in metrics.scalars.items()]
    writer.file_writer.add_summary(Summary(value=scalars), step)  # type: ignore[attr-defined]
    for tag, histogram in metrics.histograms.items():
        edges, counts = histogram.edges, histogram.counts
        bins = [((low + high) / 2, count) for (low, high), count in zip(pairwise(edges), counts, strict=True)]
        total, squares = (sum(count * middle**power for middle, count in bins) for power in (1, 2))
        writer.add_histogram_raw(tag, edges[0], edges[-1], sum(counts), total, squares, edges[1:], counts, step)
    for kind, samples in metrics.samples.items():
        for sample in samples:
            writer.add_text(f"{kind}/{sample.number}", _as_markdown(sample), step)
    writer.flush()


def _as_markdown(sample: Sample) -> str:
    """The text tab shows only an indented block as it is."""
    parts = {"Prompt": sample.prompt, "Reply": sample.row["completion"], "Rewards": sample.row.get("rewards")}
    blocks = ((title, indent(printable(str(text)), "    ", bool)) for title, text in parts.items() if text is not None)
    return "\n\n".join(f"{title}:\n\n{block}" for title, block in blocks)


def _sort_before_now(folder: Path) -> None:
    """TensorBoard reads files in the order of the times in their names, and the last machine's clock may be ahead."""
    earlier = sorted(folder.glob(f"{_PREFIX}.*.*"))
    if earlier and earlier[-1].name > f"{_PREFIX}.{int(time.time()):010d}":
        for number, path in enumerate(earlier):
            path.rename(folder / f"{_PREFIX}.{number:010d}.{path.name.split('.', 4)[4]}")
