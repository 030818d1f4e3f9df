"""Showing what will be trained: statistics for each dataset, and sample rows."""

import logging
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
from rich.text import Text

from lorapipe.core.batch import IGNORED, Row, TokenSequence
from lorapipe.core.console import console
from lorapipe.core.escaping import one_line, printable
from lorapipe.dataloader.batching.loader import PipelineDataLoader
from lorapipe.dataloader.batching.rows import Numbers, RowSet, Selection
from lorapipe.dataloader.prepare import PreparedData
from lorapipe.dataloader.readers.listing import Listing
from lorapipe.errors import first_few

logger = logging.getLogger(__name__)

_HISTOGRAM_BARS = 8
_BAR_WIDTH = 30
_SHOWN_RUN_CHARACTERS = 4000
_WARNED_COLUMNS = 20


def print_summary(data: PreparedData, loader: PipelineDataLoader) -> None:
    """A line for each dataset, and a warning for each fault."""
    for title, selection, faults in _selections(data):
        logger.info("%s: %s", one_line(title), _size(selection))
        if found := "; ".join(f"{what}: {count:,}" for what, count in faults.items() if count):
            logger.warning("%s: %s", one_line(selection.name), printable(found))
            for message in selection.store.report.skipped[:1]:
                logger.warning("The first that was skipped: %s", message)
        if faults:
            for warning in _warnings(selection):
                logger.warning("%s: %s", one_line(selection.name), one_line(warning))
    for warning in _label_warnings(data):
        logger.warning("%s", warning)
    for line in (*_dates(data), _batches(loader)):
        logger.info("%s", line)


def print_audit(data: PreparedData, loader: PipelineDataLoader) -> None:
    for title, selection, faults in _selections(data):
        console.print(Text.assemble((one_line(title), "bold"), f": {_size(selection)}"))
        if faults:
            report = selection.store.report
            for listing in selection.store.listings:
                _print_files(listing)
            console.print(f"  read: {report.read:,} ({', '.join(report.shapes)})")
            for what, count in faults.items():
                console.print(f"  {printable(what)}: {count:,}", style="yellow" if count else None)
            for message in report.skipped:
                console.print(f"    skipped {message}")
            if report.unused_columns:
                console.print(f"  not read: {one_line(', '.join(report.unused_columns))}", style="yellow")
            if report.stop_tokens:
                console.print(f"  stop tokens: {printable(' '.join(report.stop_tokens))}")
        for line in _histogram(selection.facts("lengths").max(axis=1)):
            console.print(f"  {line}")
        console.print()
    for warning in _label_warnings(data):
        console.print(f"warning: {warning}", style="yellow")
    for line in (*_dates(data), _batches(loader)):
        console.print(line)


def print_samples(data: PreparedData, tokenizer: Any, count: int) -> None:
    """The first rows of each training dataset, with the trained tokens coloured or in brackets."""
    coloured = console.is_terminal and not console.no_color and console.color_system is not None
    if count:
        console.print(f"\nTrained tokens are {'green' if coloured else 'in [[double brackets]]'}.")
    for selection in data.train.selections:
        rows = RowSet([selection])
        for place in range(min(count, len(rows))):
            _print_row(rows[place], tokenizer, coloured)


def _selections(data: PreparedData) -> Iterator[tuple[str, Selection, dict[str, int]]]:
    """With their faults. Those of rows held out for eval are counted with the dataset that they came from."""
    for selection in data.train.selections:
        yield selection.name, selection, _faults(selection, data.evals)
    for name, rows in data.evals.items():
        is_held_out = any(name == selection.name for selection in data.train.selections)
        yield f"{name} (eval)", rows.selections[0], {} if is_held_out else _faults(rows.selections[0], {})


def _warnings(selection: Selection) -> Iterator[str]:
    for listing in selection.store.listings:
        yield from listing.warnings
    if unread := selection.store.report.unused_columns:
        yield (
            f"not read: {first_few(unread, _WARNED_COLUMNS)}. If they say nothing about what to train, "
            "list them in the dataset's ignore_columns to silence this."
        )


def _print_files(listing: Listing) -> None:
    if listing.remote:
        console.print(f"  from: {one_line(listing.remote)}")
    for path in listing.read:
        console.print(f"  file: {one_line(str(path))}")
    for path, reason in listing.left_out.items():
        console.print(f"  left out: {one_line(str(path))} ({reason})")
    for warning in listing.warnings:
        console.print(f"  warning: {one_line(warning)}", style="yellow")


def _size(selection: Selection) -> str:
    lengths = selection.facts("lengths")
    tokens, distinct = int(lengths.sum(dtype=np.int64)), np.count_nonzero(np.bincount(selection.rows))
    rows = f"{len(selection):,} {'pair' if selection.store.holds_pairs else 'row'}{'s' * (len(selection) != 1)}"
    rows += f" ({distinct:,} before repeats)" if distinct < len(selection) else ""
    if labels := _labels(selection):
        rows += f" ({labels[True]:,} liked, {labels[False]:,} disliked)"
    if "prompt" in selection.store.values(0):
        return f"{rows} of prompts, {tokens:,} tokens, longest {lengths.max():,}"
    share = selection.facts("trained").sum(dtype=np.int64) / tokens
    return f"{rows}, {tokens:,} tokens, {share:.0%} trained, longest {lengths.max():,}"


def _labels(selection: Selection) -> Counter[bool]:
    rows = selection.rows.tolist() if "label" in selection.store.values(0) else []
    return Counter(selection.store.values(row)["label"] for row in rows)


def _label_warnings(data: PreparedData) -> Iterator[str]:
    if len(labels := sum(map(_labels, data.train.selections), Counter[bool]())) == 1:
        kind = "liked" if labels[True] else "disliked"
        yield f"Every training row is {kind}. Labels teach most where there are both kinds."


def _faults(selection: Selection, evals: dict[str, RowSet]) -> dict[str, int]:
    report = selection.store.report
    faults = {
        "truncated": report.truncated,
        **({f"dropped, {reason}": count for reason, count in report.dropped.items()} or {"dropped": 0}),
        "replies without a stop token": report.replies_without_stop,
        **report.notes,
    }
    for name, rows in evals.items():
        shared = np.isin(selection.facts("digest"), rows.facts("digest"))
        faults[f"rows shared with eval set {one_line(name)}"] = len(np.unique(selection.rows[shared]))
    return faults


def _dates(data: PreparedData) -> Iterator[str]:
    for day in sorted({selection.store.report.template_date for selection in data.train.selections} - {""}):
        yield f"The chat template writes a date. Without this cache, chat_template_date = {day} gives the same rows."


def _batches(loader: PipelineDataLoader) -> str:
    computed, room, micro_batches = loader.token_counts()
    line = (
        f"steps per epoch: {loader.steps_per_epoch:,} ({micro_batches:,} micro-batches, "
        f"{loader.micro_batches_per_step} a step), packing efficiency: {computed / room:.1%}"
    )
    if saved := int(loader.rows.lengths.sum()) - computed:
        line += f", tokens saved by shared prefixes: {saved / (saved + computed):.0%}"
    return line


def _histogram(lengths: Numbers) -> Iterator[str]:
    shortest = int(lengths.min())
    width = (int(lengths.max()) - shortest) // _HISTOGRAM_BARS + 1
    counts = np.bincount((lengths - shortest) // width).tolist()
    for number, count in enumerate(counts):
        start = shortest + number * width
        bar = "#" * -(-count * _BAR_WIDTH // max(counts))
        yield f"{start:>7,} - {min(start + width - 1, lengths.max()):<7,} tokens {count:>9,} {bar}".rstrip()


def _print_row(row: Row, tokenizer: Any, coloured: bool) -> None:
    sides = (", chosen", ", rejected") if len(row.sequences) == 2 else ("",)
    for side, sequence in zip(sides, row.sequences, strict=True):
        label = {True: ", liked", False: ", disliked", None: ""}[row.values.get("label")]
        title = f"{one_line(row.dataset)}, row {row.index + 1}{side}{label}"
        console.print(f"\n{title}: {len(sequence):,} tokens, {sequence.trained_tokens:,} trained", style="bold")
        text = Text()
        for run, is_trained in _runs(sequence, tokenizer):
            if coloured:
                text.append(run.replace("\n", "\\n\n") if is_trained else run, "green" if is_trained else "dim")
            else:
                text.append(f"[[{run}]]" if is_trained else run)
        console.print(text)


def _runs(sequence: TokenSequence, tokenizer: Any) -> Iterator[tuple[str, bool]]:
    trained = (sequence.labels != IGNORED).tolist()
    start = 0
    for is_trained, run in groupby(trained):
        end = start + len(list(run))
        # Decoded after the token before it, because some tokenizers drop the space that a text begins with.
        before, text = (
            tokenizer.decode(sequence.input_ids[max(start - 1, 0) : stop].tolist(), clean_up_tokenization_spaces=False)
            for stop in (start, end)
        )
        text = text.removeprefix(before)
        if (left_out := len(text) - _SHOWN_RUN_CHARACTERS) > 0:
            half = _SHOWN_RUN_CHARACTERS // 2
            text = f"{text[:half]} ... ({left_out:,} more characters) ... {text[-half:]}"
        yield printable(text), is_trained
        start = end
