"""A micro-batch as tensors: packed end to end, or padded to a rectangle.

Every stage collates the micro-batch for itself. So only hidden states travel, and what the layers branch on is known
on the host, with no read from the device.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorapipe.core.batch import IGNORED, MicroBatch, TokenSequence, shared_prefix_length
from lorapipe.core.transfer import to_device

_FILLER = TokenSequence(input_ids=np.zeros(1, np.int64), labels=np.full(1, IGNORED))


class Spans(NamedTuple):
    """Who attends to whom. Each span is a run of consecutive tokens, and sees its shared prefix and itself."""

    host_bounds: Tensor
    """[2, spans + 1]: the next two on the host, so that reading them never waits for the device."""
    query_bounds: Tensor
    key_bounds: Tensor
    """[spans + 1]: the running sums of the lengths, from zero, as flash attention takes them."""
    key_index: Tensor
    """The tokens that make up all spans' keys. They outnumber the queries only if a prefix is shared."""

    @property
    def query_lengths(self) -> Tensor:
        return self.host_bounds[0].diff()

    @property
    def key_lengths(self) -> Tensor:
        return self.host_bounds[1].diff()


class Past(NamedTuple):
    """What a decoding pass knows of the tokens that earlier passes computed."""

    cache: Any
    """Transformers'. The pass adds its tokens to it."""
    mask: Tensor | None
    """[rows, tokens so far]: False at padding. Packed prompts have none."""
    is_prefill: bool
    has_padding: bool = True
    """If not, the model is left to number the tokens itself."""


class TokenBatch(NamedTuple):
    """All that a layer gets of a micro-batch: tensors, and the micro-batch's settings."""

    input_ids: Tensor
    """[1, tokens] when packed and [sequences, longest] when padded. On the host, where a frozen embedding is."""
    position_ids: Tensor
    spans: Spans
    span_lengths: Tensor
    """[spans], on the host: the real length of each span's sequence."""
    multiplicity: Tensor
    """In how many sequences each token stands: none for padding, several for a shared prefix."""
    predictors: Tensor
    """For each trained token, sequence by sequence, the flat index of the token before it."""
    targets: Tensor
    distinct_predictors: Tensor
    """The same tokens, each once; or the first token if there are none, so that no layer runs on nothing."""
    layer_arguments: tuple[dict[int | str, Any], ...]
    """For each decoder layer, those that depend on the batch alone, such as rotary tables. The model adds them."""
    place: tuple[int, int]
    adapter: str
    window: int | None
    wants_statistics: bool
    is_recomputed: bool = False
    """Whether the layer that is handed this batch runs again in the backward pass."""
    past: Past | None = None

    @property
    def device(self) -> torch.device:
        return self.position_ids.device


class _Placement(NamedTuple):
    """Where a sequence lies among the micro-batch's tokens."""

    path: NDArray[np.int64]
    """The flat index of each of its tokens, its padding included."""
    shared: int
    """How many of them an earlier sequence has laid down already."""


def collate(
    micro_batch: MicroBatch, device: torch.device, *, packed: bool = True, share_prefixes: bool = False
) -> TokenBatch:
    sequences = micro_batch.sequences or [_FILLER]
    placements = place_sequences(sequences, packed=packed, share_prefixes=share_prefixes)
    size = sum(len(path) - shared for path, shared in placements)

    input_ids, positions, multiplicity = np.zeros((3, size), np.int64)
    predictors, targets = [], []
    for sequence, (path, _) in zip(sequences, placements, strict=True):
        own = path[: len(sequence)]
        input_ids[own] = sequence.input_ids
        positions[own] = np.arange(len(own))
        multiplicity[own] += sequence is not _FILLER
        before_trained = np.flatnonzero(sequence.labels[1:] != IGNORED)
        predictors.append(own[before_trained])
        targets.append(sequence.labels[before_trained + 1])

    # A sequence that is wholly another's prefix has no span of its own.
    with_span = [index for index, (path, shared) in enumerate(placements) if shared < len(path)]
    with_span.sort(key=lambda index: placements[index].path[-1])
    distinct_predictors = np.unique(np.concatenate(predictors))
    shape = (1 if packed else len(sequences), -1)
    return TokenBatch(
        input_ids=torch.from_numpy(input_ids).view(shape),
        position_ids=_send(positions, device).view(shape),
        spans=_spans([placements[index] for index in with_span], device),
        span_lengths=torch.tensor([len(sequences[index]) for index in with_span]),
        multiplicity=_send(multiplicity, device),
        predictors=_send(np.concatenate(predictors), device),
        targets=_send(np.concatenate(targets), device),
        distinct_predictors=_send(distinct_predictors if len(distinct_predictors) else np.zeros(1, np.int64), device),
        layer_arguments=(),
        place=micro_batch.place,
        adapter=micro_batch.adapter,
        window=micro_batch.window,
        wants_statistics=micro_batch.wants_statistics,
    )


def place_sequences(sequences: Sequence[TokenSequence], *, packed: bool, share_prefixes: bool) -> list[_Placement]:
    return _pack(sequences, share_prefixes) if packed else _pad(sequences)


def as_single_tokens(batch: TokenBatch, count: int) -> TokenBatch:
    """So many rows of one token each, for the steps of a model in which tokens do not see each other."""
    return batch._replace(
        input_ids=torch.zeros(count, 1, dtype=torch.int64),
        position_ids=batch.position_ids.new_zeros(count, 1),
        spans=batch.spans._replace(host_bounds=torch.tensor([[0, count]] * 2)),
        span_lengths=torch.tensor([1]),
        past=None,
    )


def _pad(sequences: Sequence[TokenSequence]) -> list[_Placement]:
    """Padding goes on the right, where causal attention and recurrent layers never look."""
    width = max(map(len, sequences))
    return [_Placement(np.arange(row * width, (row + 1) * width), 0) for row in range(len(sequences))]


def _pack(sequences: Sequence[TokenSequence], share_prefixes: bool) -> list[_Placement]:
    """In sorted order, a sequence shares no more with any earlier one than with the one just before it."""
    order = list(range(len(sequences)))
    if share_prefixes:
        order.sort(key=lambda index: sequences[index].input_ids.astype(np.int64).tobytes())
    placements: dict[int, _Placement] = {}
    size = 0
    previous_ids = previous_path = np.zeros(0, np.int64)
    for index in order:
        ids = sequences[index].input_ids.astype(np.int64)
        shared = shared_prefix_length(ids, previous_ids) if share_prefixes else 0
        path = np.concatenate([previous_path[:shared], np.arange(size, size + len(ids) - shared)])
        placements[index] = _Placement(path, shared)
        size += len(ids) - shared
        previous_ids, previous_path = ids, path
    return [placements[index] for index in range(len(sequences))]


def _spans(placements: list[_Placement], device: torch.device) -> Spans:
    lengths = [(len(path) - shared, len(path)) for path, shared in placements]
    bounds = np.cumsum([(0, 0), *lengths], axis=0).T.copy()
    return Spans(
        host_bounds=torch.from_numpy(bounds),
        query_bounds=_send(bounds[0], device, torch.int32),
        key_bounds=_send(bounds[1], device, torch.int32),
        key_index=_send(np.concatenate([path for path, _ in placements]), device),
    )


def _send(array: NDArray[np.integer], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    return to_device(torch.tensor(array, dtype=dtype), device)
