"""Causal attention span by span, never through a tokens-by-tokens mask.

Transformers' layers reach this through its attention registry, and hand over their own scale, cap and sinks.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from lorapipe.core.batch import MIN_SHARED_PREFIX, MicroBatch, Row, TokenSequence
from lorapipe.core.token_batch import Spans, collate

logger = logging.getLogger(__name__)

IMPLEMENTATION = "lorapipe"
QUERY_BLOCK = 512
_HARMLESS = {"position_ids", "position_embeddings", "sliding_window", "is_causal", "return_dict"}
"""Arguments that say nothing that the mask, the queries and the keys do not."""


@dataclass(frozen=True)
class Scoring:
    """How a layer turns dot products into attention weights."""

    scale: float
    window: int | None = None
    """A token sees itself and `window - 1` before it."""
    softcap: float | None = None
    sinks: Tensor | None = None
    dropout: float = 0.0

    @property
    def is_plain_softmax(self) -> bool:
        return self.softcap is None and self.sinks is None


@dataclass(frozen=True)
class SpanAttention:
    """Tensors are [tokens, heads, head size]; keys and values may have fewer heads than queries."""

    flash: Callable[..., Any] | None = None
    """A variable-length kernel with the contract of `varlen_attn`."""
    use_sdpa: bool = True

    @property
    def name(self) -> str:
        return "variable-length flash attention" if self.flash else "SDPA" if self.use_sdpa else "eager attention"

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
        query_lengths, key_lengths = spans.query_lengths.tolist(), spans.key_lengths.tolist()
        if spans.key_index is not None:
            key, value = key.index_select(0, spans.key_index), value.index_select(0, spans.key_index)
        # Flash attention has no cap, and sinks would need the gradient of its log-sum-exp, which it drops.
        fits_flash = query.shape[2] == value.shape[2] and _flash_takes(query.shape[2])
        if self.flash and fits_flash and scoring.is_plain_softmax and not scoring.dropout:
            return self.flash(
                query,
                key,
                value,
                spans.query_bounds,
                spans.key_bounds,
                max(query_lengths),
                max(key_lengths),
                scale=scoring.scale,
                window_size=(scoring.window - 1 if scoring.window else -1, 0),
                enable_gqa=key.shape[1] != query.shape[1],
            )
        pieces = query.split(query_lengths), key.split(key_lengths), value.split(key_lengths)
        outputs = [
            self._one_span(*(tensor.transpose(0, 1)[None] for tensor in span), scoring=scoring)[0].transpose(0, 1)
            for span in zip(*pieces, strict=True)
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _one_span(self, query: Tensor, key: Tensor, value: Tensor, *, scoring: Scoring) -> Tensor:
        """Tensors are [1, heads, tokens, head size], and the queries are the last of the keys' tokens."""
        query_count, key_count = query.shape[2], key.shape[2]
        reach = min(scoring.window or key_count, key_count)
        if self.use_sdpa and scoring.is_plain_softmax:
            if query_count == key_count == reach:
                return self.sdpa(query, key, value, scoring, mask=None)
            if query_count <= QUERY_BLOCK:
                return self._one_block(query, key, value, scoring)

        # Blocks that are recomputed in the backward pass keep the memory linear in the length.
        blocks, end = [], key_count - query_count
        for queries in query.split(QUERY_BLOCK, dim=2):
            seen = slice(max(0, end - reach + 1), end + queries.shape[2])
            end = seen.stop
            inputs = queries, key[:, :, seen], value[:, :, seen], scoring
            blocks.append(
                checkpoint(self._one_block, *inputs, use_reentrant=False, preserve_rng_state=bool(scoring.dropout))
            )
        return torch.cat(blocks, dim=2)

    def _one_block(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        query_count, key_count = query.shape[2], key.shape[2]
        visible = torch.ones(query_count, key_count, dtype=torch.bool, device=query.device)
        visible.tril_(key_count - query_count)
        if scoring.window:
            visible.triu_(key_count - query_count - scoring.window + 1)
        if self.use_sdpa and scoring.is_plain_softmax:
            return self.sdpa(query, key, value, scoring, visible)
        return _explicit(query, key, value, scoring, visible)

    def sdpa(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, mask: Tensor | None) -> Tensor:
        return _sdpa(query, key, value, scoring, mask)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, mask: Tensor | None) -> Tensor:
    if query.device.type != "cpu":
        # CUDA's memory-efficient kernel takes no grouped heads, and SDPA would fall back to a quadratic one.
        key, value = _ungroup(key, query), _ungroup(value, query)
    return F.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=mask,
        is_causal=mask is None,
        dropout_p=scoring.dropout,
        scale=scoring.scale,
        enable_gqa=key.shape[1] != query.shape[1],
    )


def _explicit(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, visible: Tensor) -> Tensor:
    scores = (query @ _ungroup(key, query).mT).float() * scoring.scale
    if scoring.softcap is not None:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    if scoring.sinks is not None:
        # A sink is one more key, with a learned score and no value.
        scores = torch.cat([scores, scoring.sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)], dim=-1)
    weights = scores.softmax(dim=-1)[..., : key.shape[2]].to(value.dtype)
    return F.dropout(weights, scoring.dropout) @ _ungroup(value, query)


def _ungroup(grouped: Tensor, query: Tensor) -> Tensor:
    return grouped.repeat_interleave(query.shape[1] // grouped.shape[1], dim=1)


def flash_can_run(dtype: torch.dtype, head_size: int) -> bool:
    return dtype in (torch.float16, torch.bfloat16) and _flash_takes(head_size)


def _flash_takes(head_size: int) -> bool:
    return head_size % 8 == 0 and head_size <= 256


def choose_attention(requested: str, device: torch.device, dtype: torch.dtype, head_size: int) -> SpanAttention:
    if requested in ("sdpa", "eager"):
        return SpanAttention(use_sdpa=requested == "sdpa")
    if device.type == "cuda" and flash_can_run(dtype, head_size) and torch.cuda.get_device_capability(device) >= (8, 0):
        return checked(SpanAttention(flash=varlen_attn), device, dtype, head_size)
    if requested == "flash_attention_2":
        logger.warning("Flash attention needs half precision and an Ampere GPU or later. Using SDPA instead.")
    return SpanAttention()


def checked(fused: SpanAttention, device: torch.device, dtype: torch.dtype, head_size: int) -> SpanAttention:
    """`fused` if its outputs and gradients are the plain path's on this GPU, and else the plain path."""
    prefix = np.arange(2 * MIN_SHARED_PREFIX)
    sequences = [np.concatenate([prefix, np.full(length, length)]) for length in (5, 70)] + [np.ones(33, np.int64)]
    rows = tuple(Row("", index, (TokenSequence(ids, ids),)) for index, ids in enumerate(sequences))
    try:
        for share_prefixes, window in ((False, None), (True, None), (True, 9)):
            spans = collate(MicroBatch(rows), device, share_prefixes=share_prefixes).spans
            trial = spans, Scoring(head_size**-0.5, window), head_size, device
            expected = _output_and_gradients(SpanAttention(use_sdpa=False), torch.float32, *trial)
            error = (_output_and_gradients(fused, dtype, *trial) - expected).norm() / expected.norm()
            if not error < 0.03:
                raise ArithmeticError(f"a relative error of {error:.2g}")
    except (ArithmeticError, RuntimeError) as failure:
        logger.warning("Not using %s, which failed its check on this GPU: %s", fused.name, failure)
        return SpanAttention()
    return fused


def _output_and_gradients(
    attention: SpanAttention, dtype: torch.dtype, spans: Spans, scoring: Scoring, head_size: int, device: torch.device
) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    *inputs, upstream = (
        torch.randn(int(spans.query_lengths.sum()), heads, head_size, generator=generator)
        .to(device, dtype)
        .requires_grad_()
        for heads in (4, 2, 2, 4)
    )
    output = attention(inputs[0], inputs[1], inputs[2], spans, scoring)
    results = [output.detach(), *torch.autograd.grad(output, inputs, upstream)]
    return torch.cat([result.flatten().float() for result in results])


@dataclass(frozen=True)
class SpanMask:
    """Is handed to a layer in place of its attention mask, and so reaches `attend` by the way that a mask would."""

    spans: Spans
    window: int | None
    attention: SpanAttention


def ignored_arguments(others: Mapping[str, Any]) -> list[str]:
    """Those that ask for something. It may matter only in long rows, where no trial would show it."""
    return [name for name in others.keys() - _HARMLESS if others[name] is not None and others[name] is not False]


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: SpanMask,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [rows, heads, tokens, head size], and returns [rows, tokens, heads, head size]."""
    unknown = ignored_arguments(others)
    if unknown or not isinstance(attention_mask, SpanMask) or key.shape[2] != query.shape[2]:
        raise NotImplementedError(f"lorapipe's attention has no {', '.join(unknown) or 'such mask'}")
    scoring = Scoring(scaling or query.shape[3] ** -0.5, attention_mask.window, softcap, s_aux, dropout)
    value_size = value.shape[3]
    if value_size < query.shape[3]:  # As in latent attention. The fused kernels take one size.
        value = F.pad(value, (0, query.shape[3] - value_size))
    flat_query, flat_key, flat_value = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
    output = attention_mask.attention(flat_query, flat_key, flat_value, attention_mask.spans, scoring)
    return output.unflatten(0, (query.shape[0], query.shape[2]))[..., :value_size], None


AttentionInterface.register(IMPLEMENTATION, attend)
