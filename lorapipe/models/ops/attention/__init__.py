"""Causal attention span by span, never through a tokens-by-tokens mask.

Transformers' layers reach this through its attention registry, and hand over their own scale, cap and sinks.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from lorapipe.core.token_batch import Spans
from lorapipe.models.ops.attention.cached import cached_attention
from lorapipe.models.ops.attention.kernels import SpanAttention
from lorapipe.models.ops.attention.scoring import Scoring

IMPLEMENTATION = "lorapipe"
_HARMLESS = {"position_ids", "position_embeddings", "sliding_window", "is_causal", "return_dict", "use_cache"}
"""Arguments that say nothing that the mask, the queries and the keys do not."""


@dataclass(frozen=True)
class SpanMask:
    """Is handed to a layer in place of its attention mask, and so reaches `attend` by the way that a mask would."""

    spans: Spans
    window: int | None
    attention: SpanAttention
    cached: Tensor | None = None
    """[rows, tokens so far], when each row has one new token: those that are not padding."""


def ignored_arguments(others: Mapping[str, Any]) -> list[str]:
    """Those that ask for something. It may matter only in long rows, where no trial would show it."""
    return [
        name for name, value in others.items() if name not in _HARMLESS and value is not None and value is not False
    ]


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
    is_ours = isinstance(attention_mask, SpanMask)
    if unknown or not is_ours or (attention_mask.cached is None and key.shape[2] != query.shape[2]):
        raise NotImplementedError(f"lorapipe's attention has no {', '.join(unknown) or 'such mask'}")
    scoring = Scoring(scaling or query.shape[3] ** -0.5, attention_mask.window, softcap, s_aux, dropout)
    if attention_mask.cached is not None:
        return cached_attention(query, key, value, attention_mask.cached, scoring), None
    value_size = value.shape[3]
    if value_size < query.shape[3]:  # As in latent attention. The fused kernels take one size.
        value = F.pad(value, (0, query.shape[3] - value_size))
    flat_query, flat_key, flat_value = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
    output = attention_mask.attention(flat_query, flat_key, flat_value, attention_mask.spans, scoring)
    return output.unflatten(0, (query.shape[0], query.shape[2]))[..., :value_size], None


AttentionInterface.register(IMPLEMENTATION, attend)
