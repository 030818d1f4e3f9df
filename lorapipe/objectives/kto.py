"""Kahneman-Tversky optimization (Ethayarajh et al., 2024), from replies that were each liked or disliked."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean
from typing import TYPE_CHECKING

from pydantic import NonNegativeFloat, PositiveFloat

from lorapipe.objectives.base import Loss, Objective, RowKind
from lorapipe.objectives.policy import Experience, Policy
from lorapipe.objectives.scores import SequenceScores

if TYPE_CHECKING:
    from lorapipe.core.batch import Row


class KTO(Objective):
    rows = RowKind.LABELLED
    needs_reference = True

    kto_beta: PositiveFloat = 0.1
    """How tightly KTO holds the model to its reference."""
    kto_desirable_weight: NonNegativeFloat = 1
    """The weight of a liked row's loss."""
    kto_undesirable_weight: NonNegativeFloat = 1
    """The weight of a disliked row's loss."""

    def companions(self, rows: Sequence["Row"], context: int) -> list["Row"]:
        """Each prompt with the next row's reply."""
        sequences = [row.sequences[0] for row in rows]
        mismatched = (own.with_reply_of(other, context) for own, other in pairwise([*sequences, sequences[0]]))
        return [replace(row, sequences=(sequence,)) for row, sequence in zip(rows, mismatched, strict=True)]

    def collect_experience(self, rows: Sequence["Row"], policy: Policy) -> Experience:
        """The baseline estimates how far the model has moved from its reference, whatever the reply."""
        baseline = max(fmean(policy.log_ratios(self.companions(rows, policy.context))), 0.0)
        return Experience([[row.with_values(baseline=baseline)] for row in rows], scalars={"kl": baseline})

    def loss(self, scores: SequenceScores) -> Loss:
        import torch

        log_ratios, is_liked = scores.log_probs - scores.reference_log_probs, scores.values("label")
        gains = torch.where(is_liked, 1, -1) * (log_ratios - scores.values("baseline"))
        weights = torch.where(is_liked, self.kto_desirable_weight, self.kto_undesirable_weight)
        rewards = self.kto_beta * log_ratios
        metrics = {
            "reward_chosen": rewards[scores.places_of("label", True)],
            "reward_rejected": rewards[scores.places_of("label", False)],
            "reward_accuracy": gains > 0,
        }
        return Loss(weights * torch.sigmoid(-self.kto_beta * gains), metrics)

    def count(self, row: "Row") -> int:
        return 1

    def derived_metrics(self, means: dict[str, float]) -> dict[str, float]:
        has_both = means.keys() >= {"reward_chosen", "reward_rejected"}
        return {"reward_margin": means["reward_chosen"] - means["reward_rejected"]} if has_both else {}
