"""Odds-ratio preference optimization (Hong et al., 2024)."""

from pydantic import NonNegativeFloat

from lorapipe.objectives.base import Loss, Objective, RowKind, reward_metrics
from lorapipe.objectives.scores import SequenceScores


class ORPO(Objective):
    rows = RowKind.PAIRS

    orpo_lambda: NonNegativeFloat = 0.1
    """The weight of ORPO's odds-ratio term."""

    def loss(self, scores: SequenceScores) -> Loss:
        from torch.nn.functional import logsigmoid

        means = scores.mean_log_probs  # [pairs, 2]
        log_odds = means - (-means.expm1()).clamp(min=1e-20).log()
        losses = -means[:, 0] - self.orpo_lambda * logsigmoid(log_odds[:, 0] - log_odds[:, 1])
        return Loss(losses, reward_metrics(self.orpo_lambda * means))
