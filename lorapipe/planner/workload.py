"""What the planner knows of the data: the sizes of all of an epoch's micro-batches, and none of their tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lorapipe.core.batch import IGNORED, MIN_SHARED_PREFIX, MicroBatch, Row, TokenSequence
from lorapipe.core.prompt import Prompt
from lorapipe.dataloader import PipelineDataLoader

KNOWN_SIZES = 256
"""More than any stage holds at once."""


@dataclass(frozen=True)
class BatchShape:
    """The measures of a micro-batch that its cost depends on."""

    tokens: int
    """Computed: with padding, and with a shared prefix once."""
    sequences: int
    longest: int
    trained: int
    shared: int = 0
    """The tokens that sequences take from another's prefix, and attend to without computing them."""

    @classmethod
    def of_rows(cls, sequences: int, length: int) -> "BatchShape":
        return cls(sequences * length, sequences, length, sequences * (length - 1))

    def micro_batch(self) -> MicroBatch:
        """Made-up rows of these measures: the longest, and the rest of equal length."""
        rest = self.tokens - self.longest
        others = min(max(self.sequences - 1, -(-rest // self.longest)), rest)
        prefix = min(self.shared // others, self.longest - 1) if others else 0
        prefix *= prefix >= MIN_SHARED_PREFIX
        lengths = [self.longest, *(prefix + (rest + index) // others for index in range(others))]
        rows, to_train = [], self.trained
        for index, length in enumerate(lengths):
            ids, labels = np.full(length, index), np.full(length, IGNORED)
            ids[:prefix] = 0
            trained = min(to_train, length - 1)
            labels[length - trained :] = 0
            to_train -= trained
            rows.append(Row("", index, (TokenSequence(ids, labels),)))
        return MicroBatch(tuple(rows))


@dataclass(frozen=True)
class Workload:
    largest: BatchShape
    """No micro-batch exceeds it in any measure, though none may reach it in all."""
    typical: BatchShape
    top_sizes: tuple[float, ...]
    """The largest micro-batches, in falling order, as shares of `largest`."""
    sample_sizes: tuple[float, ...]
    """Some consecutive micro-batches, as multiples of `typical`."""
    micro_batches: int
    """In an epoch."""
    largest_eval: BatchShape | None = None
    prompts: Sequence[Prompt] = ()
    """Those that are answered during training."""

    @classmethod
    def of(cls, loader: PipelineDataLoader, evals: list[PipelineDataLoader], prompts: Sequence[Prompt]) -> "Workload":
        sizes = _Sizes(loader)
        largest, typical = sizes.largest(), sizes.typical()
        # An epoch begins with its largest micro-batch, which is no fair sample.
        sample = sizes.tokens[-KNOWN_SIZES:]
        return cls(
            largest,
            typical,
            top_sizes=tuple((np.sort(sizes.tokens)[::-1][:KNOWN_SIZES] / largest.tokens).tolist()),
            sample_sizes=tuple((sample[::-1] / typical.tokens).tolist()),
            micro_batches=len(sizes.tokens),
            largest_eval=max((_Sizes(one).largest() for one in evals), key=lambda shape: shape.tokens, default=None),
            prompts=prompts,
        )

    def with_all(self, shape: BatchShape) -> "Workload":
        """As if every micro-batch had this shape."""
        ones = (1.0,) * KNOWN_SIZES
        return replace(self, largest=shape, typical=shape, top_sizes=ones, sample_sizes=ones, largest_eval=None)


class _Sizes:
    """Each measure of each micro-batch of the first epoch."""

    def __init__(self, loader: PipelineDataLoader) -> None:
        lengths = loader.micro_batch_lengths()
        self._is_packed = loader.budget.packed
        self._sequences, self._longest = (np.array([measure(own) for own in lengths]) for measure in (len, max))
        computed = np.array([sum(own) for own in lengths])
        self._squares = sum(length * length for own in lengths for length in own)
        self.tokens = computed if self._is_packed else self._sequences * self._longest
        self._trained = loader.micro_batch_sums(loader.rows.facts("trained").astype(np.int64))
        self._shared = loader.micro_batch_sums(loader.rows.lengths.sum(axis=1)) - computed

    def largest(self) -> BatchShape:
        tokens, trained = int(self.tokens.max()), int(self._trained.max())
        if not self._is_packed:
            width = int(self._longest[self.tokens == tokens].max())
            return BatchShape(tokens, tokens // width, width, trained)
        return BatchShape(
            tokens, int(self._sequences.max()), int(self._longest.max()), trained, int(self._shared.max())
        )

    def typical(self) -> BatchShape:
        """Its rows are as long as the row of the average token, which is what attention costs."""
        tokens = round(self.tokens.mean())
        sequences = min(tokens, max(1, round(tokens * self.tokens.sum() / self._squares)))
        length = -(-tokens // sequences)
        return BatchShape(sequences * length, sequences, length, round(self._trained.mean()))
