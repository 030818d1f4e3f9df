"""The contract between the data, the layers and the engine: rows, micro-batches and steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

IGNORED = -100
"""The label of a token that is not trained."""

DEFAULT_ADAPTER = "default"
"""PEFT's name for the adapter of a model that has only one."""

MIN_SHARED_PREFIX = 16
"""Sequences of one micro-batch that begin with this many equal tokens, or more, compute them once."""


def shared_prefix_length(first: NDArray[np.integer], second: NDArray[np.integer]) -> int:
    """How many tokens the two begin with in common, or 0 if those are too few to share."""
    shorter = min(len(first), len(second))
    differences = np.flatnonzero(first[:shorter] != second[:shorter])
    common = int(differences[0]) if len(differences) else shorter
    return common if common >= MIN_SHARED_PREFIX else 0


@dataclass(frozen=True)
class TokenSequence:
    input_ids: NDArray[np.integer]
    labels: NDArray[np.integer]
    """Unshifted: `labels[t]` is predicted from the tokens before `t`, so `labels[0]` never counts."""

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def trained_tokens(self) -> int:
        return int(np.count_nonzero(self.labels[1:] != IGNORED))

    @property
    def prompt_length(self) -> int:
        """The tokens before the first trained one."""
        return 1 + int(np.argmax(np.append(self.labels[1:] != IGNORED, True)))

    def continued(self, length: int, reply: Sequence[int]) -> "TokenSequence":
        """So many of its tokens as a prompt, and then the reply, which alone is trained."""
        ids = np.array(reply, np.int64)
        return TokenSequence(np.append(self.input_ids[:length], ids), np.append(np.full(length, IGNORED), ids))

    def with_reply_of(self, other: "TokenSequence", longest: int) -> "TokenSequence":
        prompt, reply = slice(self.prompt_length), slice(other.prompt_length, None)
        ids, labels = (
            np.append(self.input_ids[prompt], other.input_ids[reply]),
            np.append(self.labels[prompt], other.labels[reply]),
        )
        return TokenSequence(ids[:longest], labels[:longest])


@dataclass(frozen=True)
class Row:
    dataset: str
    index: int
    """With `dataset`, identifies the row in every epoch of a run. Repeats of a row share it."""
    sequences: tuple[TokenSequence, ...]
    """One sequence, or the chosen and the rejected one of a preference pair."""
    values: Mapping[str, Any] = field(default_factory=dict)
    """What else the objective knows of it: from the data, such as a label, or from its own samples."""

    @property
    def name(self) -> str:
        return f"{self.dataset} row {self.index + 1}"

    def with_values(self, **values: Any) -> "Row":
        return replace(self, values={**self.values, **values})


@dataclass(frozen=True)
class MicroBatch:
    rows: tuple[Row, ...] = ()
    """Empty in the fillers of a short step, which keep all ranks making the same calls."""
    place: tuple[int, int] = (0, 0)
    """The epoch, and the index in that epoch's plan. It seeds dropout."""
    adapter: str = DEFAULT_ADAPTER
    """The adapter that the layers apply. A layer that has none of this name applies its frozen weights alone."""
    window: int | None = None
    """An attention window that overrides the model's."""
    wants_statistics: bool = False
    """Whether the head also takes each token's entropy and rank, for the metrics."""

    @property
    def sequences(self) -> list[TokenSequence]:
        return [sequence for row in self.rows for sequence in row.sequences]

    @property
    def tokens(self) -> int:
        """The rows' own tokens, never padding."""
        return sum(map(len, self.sequences))


def regrouped(rows: Sequence[Row], like: Sequence[MicroBatch]) -> list[MicroBatch]:
    """The micro-batches with these rows in place of their own, for a pass that takes no statistics."""
    remaining = iter(rows)
    return [replace(each, rows=tuple(islice(remaining, len(each.rows))), wants_statistics=False) for each in like]


@dataclass(frozen=True)
class Position:
    """How far a run has come. The batch sampler is a pure function, so this is all that resuming needs."""

    step: int = 0
    """Steps done."""
    epoch: int = 0
    """Epochs done."""
    offset: int = 0
    """Micro-batches done in the current epoch, over all replicas."""


@dataclass(frozen=True)
class Step:
    micro_batches: tuple[MicroBatch, ...]
    """Those of all replicas, in plan order and without fillers. The engine assigns them to the replicas."""
    end: Position
    """The run's position once this step is done."""
    epochs_done: float
    """The same in epochs, with the fraction."""
    is_last: bool

    @property
    def number(self) -> int:
        return self.end.step

    @property
    def ends_epoch(self) -> bool:
        return self.end.offset == 0

    @property
    def rows(self) -> list[Row]:
        return [row for micro_batch in self.micro_batches for row in micro_batch.rows]

    @property
    def tokens(self) -> int:
        return sum(micro_batch.tokens for micro_batch in self.micro_batches)
