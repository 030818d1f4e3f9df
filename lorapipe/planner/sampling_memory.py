"""What sampling adds to a stage's memory during training."""

from collections.abc import Sequence
from typing import NamedTuple

from lorapipe.models.decoding.budget import CacheBudget
from lorapipe.planner.dry_model import DryModel
from lorapipe.planner.workload import BatchShape, SamplingLoad

_COPIES_OF_LOGITS = 6
"""In float32: the logits, the noise, and what sorting them for `top_p` takes."""


class SamplingBytes(NamedTuple):
    cache: float
    workspace: float


class SamplingMemory:
    def __init__(self, dry: DryModel, load: SamplingLoad, chunks: int) -> None:
        self._dry, self._load, self._chunks, model = dry, load, chunks, dry.model
        self._budget = budget = CacheBudget(model.config.sampling, model.prove_decoding(), model.dtype)
        longest = load.longest_prompt if budget.proof.cache_sizes else load.longest_row
        self._group_rows = min(load.rows, budget.sampling.batch_size)
        rows = max(1, min(self._group_rows, budget.prefill_tokens // longest))
        self._prefill = BatchShape(rows * longest, rows, longest, trained=rows)

    def of(self, layers: Sequence[int]) -> SamplingBytes:
        """The cache at its fullest, while more prompts pass through the layers or the head's tokens are drawn."""
        dry, budget = self._dry, self._budget
        scratch: float = max(dry.passes(kind, self._prefill, trains=False).forward_peak for kind in set(layers))
        # Packed prompts leave their keys and values in a cache of their own, until the pass is over.
        scratch += self._prefill.sequences * budget.row_bytes(layers, self._prefill.longest)
        if dry.layer_count + 1 in layers:
            scratch = max(scratch, _COPIES_OF_LOGITS * 4 * self._group_rows * dry.model.text_config.vocab_size)
        cache = budget.peak_bytes(layers, self._load.longest_row, self._load.rows, self._chunks)
        return SamplingBytes(cache, scratch + 2 * dry.batch_bytes(self._prefill).hidden)
