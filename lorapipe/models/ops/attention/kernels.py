"""Which kernel takes a layer's attention, and the check of the fast ones."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from lorapipe.core.capabilities import Capabilities
from lorapipe.core.token_batch import Spans, collate
from lorapipe.models.checks import output_and_gradients, passes_check, random_tensors, rounding_of, sample_micro_batch
from lorapipe.models.ops.attention.flash import flash_attention
from lorapipe.models.ops.attention.flex import capped_attention
from lorapipe.models.ops.attention.plain import plain_attention
from lorapipe.models.ops.attention.scoring import Scoring

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SpanAttention:
    """Tensors are [tokens, heads, head size]; keys and values may have fewer heads than queries."""

    use_sdpa: bool = True
    flash: Literal["varlen", "cpu"] | None = None
    flex: Callable[[Tensor, Tensor, Tensor, Spans, Scoring], Tensor] | None = None
    """For capped scores, which flash attention does not have."""

    @property
    def name(self) -> str:
        if self.flex:
            return "FlexAttention"
        if self.flash:
            return "variable-length flash attention" if self.flash == "varlen" else "the CPU's flash attention"
        return "SDPA" if self.use_sdpa else "eager attention"

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
        size = query.shape[2]
        if size == value.shape[2] and not scoring.dropout:
            if scoring.softcap is None and self.flash and (self.flash == "cpu" or _varlen_takes(size)):
                return flash_attention(query, key, value, spans, scoring, self.flash == "varlen")
            if scoring.softcap is not None and self.flex and scoring.sinks is None:
                return self.flex(query, key, value, spans, scoring)
        return plain_attention(query, key, value, spans, scoring, self.use_sdpa)


def choose_attention(
    requested: str, capabilities: Capabilities, dtype: torch.dtype, head_size: int, *, is_capped: bool
) -> SpanAttention:
    plain = SpanAttention(use_sdpa=requested != "eager" and capabilities.fuses_sdpa(dtype) and not is_capped)
    if requested in ("sdpa", "eager"):
        return plain
    if capabilities.has_flash and dtype.itemsize == 2 and _varlen_takes(head_size):
        if not is_capped:
            return replace(plain, flash="varlen")
        if capabilities.has_triton:
            return replace(plain, flash="varlen", flex=capped_attention)
    if requested == "flash_attention_2":
        needs = "half precision and an Ampere GPU or later" + ", and Triton for capped scores" * is_capped
        logger.warning("Flash attention needs %s. Using %s instead.", needs, plain.name)
        return plain
    return plain if capabilities.is_gpu or is_capped else replace(plain, flash="cpu")


def checked(fast: SpanAttention, device: torch.device, dtype: torch.dtype, head_size: int) -> SpanAttention:
    """`fast` if its outputs and gradients are the plain path's on this device, and else the plain path."""

    def attend(attention: SpanAttention, spans: Spans, scoring: Scoring, *inputs: Tensor) -> Tensor:
        return attention(inputs[0], inputs[1], inputs[2], spans, replace(scoring, sinks=[*inputs, None][3]))

    def run_both() -> Iterator[tuple[Tensor, Tensor]]:
        for shares, window, has_sinks in ((False, None, False), (True, None, False), (True, 9, not fast.flex)):
            spans = collate(sample_micro_batch((40, 290, 33)), device, share_prefixes=shares).spans
            scoring = Scoring(head_size**-0.5, window, softcap=2.0 if fast.flex else None)
            shapes = [(int(spans.query_lengths.sum()), heads, head_size) for heads in (4, 2, 2)]
            inputs = random_tensors([*shapes, *[(4,)] * has_sinks], device, dtype)
            found = output_and_gradients(partial(attend, fast, spans, scoring), inputs)
            plain = partial(attend, SpanAttention(use_sdpa=False), spans, scoring)
            yield from zip(found, output_and_gradients(plain, [tensor.float() for tensor in inputs]), strict=True)

    if not fast.flash or passes_check(fast.name, run_both, rounding_of(dtype)):
        return fast
    return SpanAttention(use_sdpa=fast.use_sdpa)


def _varlen_takes(head_size: int) -> bool:
    return head_size % 8 == 0 and head_size <= 256
