"""What the planner knows of the data: the sizes of all of an epoch's micro-batches, and none of their tokens."""

from dataclasses import dataclass, replace

import numpy as np

from lorapipe.config import Config
from lorapipe.core.batch import IGNORED, MIN_SHARED_PREFIX, MicroBatch, Row, TokenSequence
from lorapipe.dataloader import PipelineDataLoader, PreparedData
from lorapipe.objectives import RowKind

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
class SamplingLoad:
    """The most that one replica is asked to write at once, for `sample_prompts` or for the objective."""

    rows: int
    longest_prompt: int
    longest_row: int

    @classmethod
    def of(cls, config: Config, data: PreparedData) -> "SamplingLoad | None":
        loads = [(len(data.sample_prompts), len(prompt.ids), prompt.total_tokens) for prompt in data.sample_prompts]
        if samples := config.objective.samples_per_row:
            shortest, longest = int(data.train.lengths[:, 0].min()), max(int(rows.lengths.max()) for rows in data.sets)
            rows = (
                config.batch_size_tokens // shortest + 1
                if config.batch_size_tokens
                else config.micro_batch_size_per_gpu
            )
            in_step = samples * min(len(data.train), rows * config.micro_batches_per_step(replicas=1))
            loads.append((max([in_step, *map(len, data.evals.values())]), longest, data.longest_sequence))
        return cls(*map(max, zip(*loads, strict=True))) if loads else None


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
    sampling: SamplingLoad | None = None

    @classmethod
    def of(
        cls, config: Config, loader: PipelineDataLoader, evals: list[PipelineDataLoader], sampling: SamplingLoad | None
    ) -> "Workload":
        sizes = _Sizes(config, loader)
        # An eval of prompts only samples.
        evals = [] if config.objective.rows == RowKind.PROMPTS else evals
        largest, typical = sizes.largest(), sizes.typical()
        # An epoch begins with its largest micro-batch, which is no fair sample.
        sample = sizes.tokens[-KNOWN_SIZES:]
        return cls(
            largest,
            typical,
            top_sizes=tuple((np.sort(sizes.tokens)[::-1][:KNOWN_SIZES] / largest.tokens).tolist()),
            sample_sizes=tuple((sample[::-1] / typical.tokens).tolist()),
            micro_batches=len(sizes.tokens),
            largest_eval=max(
                (_Sizes(config, one).largest() for one in evals), key=lambda shape: shape.tokens, default=None
            ),
            sampling=sampling,
        )

    def with_all(self, shape: BatchShape) -> "Workload":
        """As if every micro-batch had this shape."""
        ones = (1.0,) * KNOWN_SIZES
        return replace(self, largest=shape, typical=shape, top_sizes=ones, sample_sizes=ones, largest_eval=None)


class _Sizes:
    """Each measure of each micro-batch of the first epoch."""

    def __init__(self, config: Config, loader: PipelineDataLoader) -> None:
        lengths = loader.micro_batch_lengths()
        whole = loader.micro_batch_sums(loader.rows.lengths.sum(axis=1))
        self._trained = loader.micro_batch_sums(loader.rows.facts("trained").astype(np.int64))
        if samples := config.objective.samples_per_row:
            # Each sample is taken to be as long as it may be, and its prompt as long as its row.
            added = samples * config.sampled_tokens * loader.micro_batch_sums((loader.rows.lengths > 0).sum(axis=1))
            shares, has_own_reply = loader.budget.shares_prefixes, config.objective.rows != RowKind.PROMPTS
            whole, self._trained = whole * (samples + has_own_reply) + added, self._trained + added
            lengths = (_with_samples(own, samples, config.sampled_tokens, shares, has_own_reply) for own in lengths)
        self._is_packed = loader.budget.packed
        measures = ((len(own), max(own), sum(own), sum(length * length for length in own)) for own in lengths)
        self._sequences, self._longest, computed, squares = np.fromiter(measures, (np.int64, 4), len(whole)).T
        self._squares = int(squares.sum())
        self.tokens = computed if self._is_packed else self._sequences * self._longest
        self._shared = whole - computed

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


def _with_samples(lengths: list[int], samples: int, new_tokens: int, shares: bool, has_own_reply: bool) -> list[int]:
    """The tokens that each sequence computes."""
    if has_own_reply:
        return [*lengths, *[length + new_tokens for length in lengths] * samples]
    later = [new_tokens + length * (not shares or length < MIN_SHARED_PREFIX) for length in lengths]
    return [*(length + new_tokens for length in lengths), *later * (samples - 1)]
