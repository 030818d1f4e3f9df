"""The memory that decoding takes on a stage. The scheduler keeps to these figures, and the planner counts them."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from lorapipe.config.schema.sampling import Sampling
from lorapipe.core.layout import Layout
from lorapipe.errors import UserError
from lorapipe.models.decoding.passes import DecodingProof

GIB = 2**30
DEFAULT_CACHE_BYTES = 2 * GIB
PACKED_PREFILL_TOKENS = 1024
"""Of one pass over packed prompts. Short passes follow each other down the pipeline, so that all stages work."""
PADDED_PREFILL_TOKENS = 8192
"""Of a group whose prompts have to go through in one pass. In both cases a longer prompt goes alone."""


@dataclass(frozen=True)
class CacheBudget:
    sampling: Sampling
    proof: DecodingProof
    dtype: torch.dtype

    @property
    def bytes(self) -> float:
        """On each stage. Only a row that is alone in the cache may take more."""
        return self.sampling.cache_gib * GIB if self.sampling.cache_gib else DEFAULT_CACHE_BYTES

    @property
    def prefill_tokens(self) -> int:
        return PACKED_PREFILL_TOKENS if self.proof.caching == "packed" else PADDED_PREFILL_TOKENS

    def row_bytes(self, layers: Iterable[int], tokens: int) -> float:
        """In these pipeline layers."""
        sizes = self.proof.cache_sizes
        return sum(sizes[index - 1].bytes(tokens, self.dtype) for index in layers if 0 < index <= len(sizes))

    def largest_row_bytes(self, layout: Layout, tokens: int) -> float:
        return max(self.row_bytes(layout.layers_of(stage), tokens) for stage in range(layout.stages))

    def peak_bytes(self, layers: Iterable[int], tokens: int, rows: int, chunks: int) -> float:
        """While so many rows, of up to so many tokens, go through a pipeline of so many chunks."""
        row = self.row_bytes(layers, tokens)
        return min(max(self.bytes, row), min(rows, self.sampling.batch_size * chunks) * row)

    def check(self, layout: Layout, tokens: int) -> None:
        """Of the longest row."""
        needed = self.largest_row_bytes(layout, tokens)
        if self.sampling.cache_gib and needed > self.bytes:
            raise UserError(
                f"sampling.cache_gib = {self.sampling.cache_gib:g} is too little for a row of {tokens:,} tokens, which "
                f"needs {needed / GIB:.2g}. Raise it, or lower sampling.max_new_tokens."
            )
