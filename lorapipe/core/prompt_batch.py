"""Rows that are being continued, as tensors. The head is asked only for what follows each row's last token."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lorapipe.core.batch import IGNORED, MicroBatch, Row, TokenSequence
from lorapipe.core.token_batch import TokenBatch, collate, place_sequences
from lorapipe.core.transfer import to_device

Tokens = Sequence[int]


def as_in_training(
    rows: Sequence[Tokens], device: torch.device, *, packed: bool, share_prefixes: bool, width: int = 1
) -> tuple[TokenBatch, Tensor]:
    """Also the flat index of each row's last `width` tokens. A shorter row repeats its first, on the left."""
    micro_batch = _micro_batch(rows)
    placements = place_sequences(micro_batch.sequences, packed=packed, share_prefixes=share_prefixes)
    paths = [placement.path[: len(row)][-width:] for placement, row in zip(placements, rows, strict=True)]
    places = to_device(torch.tensor(np.stack([np.pad(p, (width - len(p), 0), "edge") for p in paths])), device)
    batch = collate(micro_batch, device, packed=packed, share_prefixes=share_prefixes)
    return _predicting_at(batch, places[:, -1]), places


def left_padded(rows: Sequence[Tokens], device: torch.device) -> TokenBatch:
    """A row's padding is a span of its own, which no other token attends to."""
    width = max(map(len, rows))
    spans = [span for row in rows for span in ([0] * (width - len(row)), row) if span]
    batch = collate(_micro_batch(spans), device)
    batch = batch._replace(input_ids=batch.input_ids.view(-1, width), position_ids=batch.position_ids.view(-1, width))
    return _predicting_at(batch, torch.arange(width - 1, len(rows) * width, width, device=device))


def last_tokens(rows: Sequence[Tokens], device: torch.device) -> TokenBatch:
    lengths = torch.tensor([len(row) for row in rows])
    batch = collate(_micro_batch([row[-1:] for row in rows]), device, packed=False)
    batch = batch._replace(position_ids=to_device(lengths[:, None] - 1, device), span_lengths=lengths)
    return _predicting_at(batch, torch.arange(len(rows), device=device))


def padding_mask(rows: Sequence[Tokens], width: int, device: torch.device) -> Tensor:
    """[rows, width]: False where a row is padded, which is on the left."""
    return to_device(torch.arange(width) >= torch.tensor([width - len(row) for row in rows])[:, None], device)


def _micro_batch(rows: Sequence[Tokens]) -> MicroBatch:
    sequences = tuple(TokenSequence(np.array(row), np.full(len(row), IGNORED)) for row in rows)
    return MicroBatch((Row("", 0, sequences),))


def _predicting_at(batch: TokenBatch, predictors: Tensor) -> TokenBatch:
    return batch._replace(predictors=predictors, distinct_predictors=predictors)
