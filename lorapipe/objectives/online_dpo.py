"""qlora-pipe's `rejected_sampling`: DPO that prefers each row's own reply to the one that the model writes now."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from lorapipe.objectives.base import RowKind
from lorapipe.objectives.dpo import DPO
from lorapipe.objectives.policy import Experience, Policy, Shown, length_metrics

if TYPE_CHECKING:
    from lorapipe.core.batch import Row, TokenSequence


class OnlineDPO(DPO):
    method = None
    rows = RowKind.SEQUENCES

    @property
    def samples_per_row(self) -> int:
        return 1

    def collect_experience(self, rows: Sequence["Row"], policy: Policy) -> Experience:
        chosen = [_with_a_prompt(row.sequences[0]) for row in rows]
        samples = [sample for (sample,) in policy.sample(rows, [each.prompt_length for each in chosen], 1)]
        pairs = [
            [replace(row, sequences=(own, own.continued(own.prompt_length, sample.ids)))] if own.trained_tokens else []
            for row, own, sample in zip(rows, chosen, samples, strict=True)
        ]
        return Experience(pairs, scalars=length_metrics(samples), shown=[Shown(sample, {}) for sample in samples])

    def count(self, row: "Row") -> int:
        return 1


def _with_a_prompt(sequence: "TokenSequence") -> "TokenSequence":
    """Raw text is trained throughout, and its first half is taken for the prompt."""
    if sequence.trained_tokens < len(sequence) - 1 or len(sequence) < 2:
        return sequence
    return sequence.continued(len(sequence) // 2, sequence.input_ids[len(sequence) // 2 :].tolist())
