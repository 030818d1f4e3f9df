"""Tokenized rows on disk: ids and labels end to end, and one entry of facts for each row. Read memory-mapped."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from pydantic import TypeAdapter

from lorapipe.core.batch import IGNORED, TokenSequence, shared_prefix_length
from lorapipe.dataloader.readers.listing import Listing
from lorapipe.dataloader.readers.megatron import IndexedDataset
from lorapipe.dataloader.tokenizing.prefixes import find_prefix_groups

FACTS = np.dtype(
    [
        ("index", "<i8"),  # The row's place in its source, from 0. Messages count from 1.
        ("lengths", "<i4", 2),  # The second is 0 unless the row is a preference pair.
        ("trained", "<i4"),
        ("pair_prefix", "<i4"),  # The beginning that a pair's two sequences compute once.
        ("digest", "<u8"),  # Of the ids, the labels and any values.
        ("identity", "<u8"),  # Of the text, where the row has one.
        ("file", "<i4"),
        ("start", "<i8"),
        ("group", "<u8"),  # Rows of one group begin with the same `group_prefix` tokens. 0 is no group.
        ("group_prefix", "<i4"),
    ]
)
_SKIPPED_EXAMPLES = 5


@dataclass
class Report:
    """What happened to a dataset's rows on their way to tokens. It is stored with them."""

    read: int = 0
    truncated: int = 0
    replies_without_stop: int = 0
    shapes: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    """Rows, by the reason."""
    notes: Counter[str] = field(default_factory=Counter)
    """Oddities of the rows that were kept."""
    stop_tokens: Counter[str] = field(default_factory=Counter)
    stop_texts: list[str] = field(default_factory=list)
    """The template's stop markers that the tokenizer spells in pieces."""
    unused_columns: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    """Those that prompts keep for the reward functions."""
    skipped: list[str] = field(default_factory=list)
    """The place and the cause of the first few bad rows."""
    template_date: str = ""
    """The date that the chat template writes, if it writes one."""

    def add(self, other: "Report") -> None:
        self.read += other.read
        self.truncated += other.truncated
        self.replies_without_stop += other.replies_without_stop
        self.shapes.update(other.shapes)
        self.dropped.update(other.dropped)
        self.notes.update(other.notes)
        self.stop_tokens.update(other.stop_tokens)
        self.unused_columns = sorted({*self.unused_columns, *other.unused_columns})
        self.stop_texts = sorted({*self.stop_texts, *other.stop_texts})
        self.columns = sorted({*self.columns, *other.columns})
        self.skipped = (self.skipped + other.skipped)[:_SKIPPED_EXAMPLES]
        self.template_date = self.template_date or other.template_date


@dataclass(frozen=True)
class Block:
    """Rows that follow each other, all with the same number of sequences."""

    place: str
    facts: NDArray[np.void]
    input_ids: NDArray[np.int32]
    labels: NDArray[np.int32]
    values: bytes = b""
    """A line of JSON for each row, if they have any."""


class BlockBuilder:
    def __init__(self, place: str) -> None:
        self._place = place
        self._facts: list[tuple[Any, ...]] = []
        self._sequences: list[tuple[NDArray[np.int32], NDArray[np.int32]]] = []
        self._values: list[bytes] = []
        self._tokens = 0

    def __len__(self) -> int:
        return len(self._facts)

    def add(
        self,
        index: int,
        sequences: Sequence[tuple[Any, Any]],
        identity: int | None = None,
        values: dict[str, Any] | None = None,
    ) -> None:
        lengths = [len(input_ids) for input_ids, _ in sequences]
        trained = sum(np.count_nonzero(labels[1:] != IGNORED) for _, labels in sequences)
        digest = xxhash.xxh3_64_intdigest(b"".join([part.tobytes() for pair in sequences for part in pair]))
        if values:
            self._values.append(f"{json.dumps(values)}\n".encode())
            identity, digest = identity or digest, xxhash.xxh3_64_intdigest(self._values[-1], seed=digest)
        shared = shared_prefix_length(sequences[0][0][:-1], sequences[1][0][:-1]) if len(sequences) == 2 else 0
        self._facts.append(
            (index, (*lengths, 0)[:2], trained, shared, digest, identity or digest, 0, self._tokens, 0, 0)
        )
        self._sequences += sequences
        self._tokens += sum(lengths)

    def build(self) -> Block:
        input_ids, labels = (np.concatenate(parts) for parts in zip(*self._sequences, strict=True))
        return Block(self._place, np.array(self._facts, FACTS), input_ids, labels, b"".join(self._values))


class StoreWriter:
    def __init__(self, folder: Path, vocabulary: int) -> None:
        self._folder = folder
        self._seen = np.zeros(vocabulary, bool)
        self._tokens = 0
        self.rows = 0
        for name in ("facts", "input_ids", "labels"):
            (folder / f"{name}.bin").touch()

    def append(self, block: Block) -> None:
        block.facts["start"] += self._tokens
        self._tokens += len(block.input_ids)
        self._write("input_ids", block.input_ids)
        self._write("labels", block.labels)
        if block.values:
            self._write("values", np.frombuffer(block.values, np.uint8))
        self.refer(block)

    def refer(self, block: Block) -> None:
        """Record rows whose tokens stay in the user's own file."""
        self._write("facts", block.facts)
        self._seen[block.input_ids] = True
        self.rows += len(block.facts)

    def finish(self, report: Report, added_token_ids: Sequence[int]) -> None:
        if self._tokens:
            facts = np.fromfile(self._folder / "facts.bin", FACTS)
            facts["group"], facts["group_prefix"] = find_prefix_groups(self._folder / "input_ids.bin", facts)
            facts.tofile(self._folder / "facts.bin")
        added = [token for token in sorted(added_token_ids) if token < len(self._seen) and self._seen[token]]
        (self._folder / "report.json").write_text(json.dumps({"report": vars(report), "added_token_ids": added}))

    def _write(self, name: str, array: NDArray[Any]) -> None:
        with (self._folder / f"{name}.bin").open("ab") as file:
            file.write(array.tobytes())


class Store:
    def __init__(self, folder: Path, megatron_files: Sequence[Path] = (), listings: Sequence[Listing] = ()) -> None:
        self._folder, self._megatron_files = folder, megatron_files
        self.listings = listings
        """Where the rows come from today. It is not stored, since the files may have moved."""
        self.facts = self._map("facts", FACTS)
        stored = json.loads((folder / "report.json").read_text())
        self.report = TypeAdapter(Report).validate_python(stored["report"])
        self.added_token_ids: list[int] = stored["added_token_ids"]
        # Mapped now: a run goes on even if its cache is deleted under it.
        self._tokens = None if megatron_files else (self._map("input_ids", "<i4"), self._map("labels", "<i4"))
        self._values = self._map("values", np.uint8) if (folder / "values.bin").exists() else None

    def __len__(self) -> int:
        return len(self.facts)

    @property
    def holds_pairs(self) -> bool:
        return bool(self.facts["lengths"][0, 1])

    def sequences(self, row: int) -> tuple[TokenSequence, ...]:
        facts = self.facts[row]
        input_ids, labels = self._tokens or (self._megatron[facts["file"]],) * 2
        start, (first, second) = int(facts["start"]), facts["lengths"].tolist()
        parts = [slice(start, start + first), slice(start + first, start + first + second)][: 2 if second else 1]
        return tuple(TokenSequence(input_ids[part].astype(np.int64), labels[part].astype(np.int64)) for part in parts)

    def values(self, row: int) -> dict[str, Any]:
        if self._values is None:
            return {}
        start, end = self._value_bounds[row : row + 2]
        return json.loads(self._values[start:end].tobytes())

    @cached_property
    def _value_bounds(self) -> NDArray[np.int64]:
        return np.append(0, 1 + np.flatnonzero(self._values == ord("\n")))

    @cached_property
    def _megatron(self) -> list[NDArray[np.integer]]:
        return [IndexedDataset.open(path).tokens for path in self._megatron_files]

    def _map(self, name: str, dtype: Any) -> NDArray[Any]:
        return np.asarray(np.memmap(self._folder / f"{name}.bin", dtype, "r"))
