"""Simple preference optimization (Meng et al., 2024). It needs no reference."""

from pydantic import NonNegativeFloat, PositiveFloat

from lorapipe.objectives.base import Loss, Objective, RowKind, reward_metrics
from lorapipe.objectives.scores import SequenceScores


class SimPO(Objective):
    rows = RowKind.PAIRS

    simpo_beta: PositiveFloat = 2
    """SimPO's reward is this times a reply's mean log-probability."""
    simpo_gamma: NonNegativeFloat = 0.5
    """The margin by which SimPO wants the chosen reply's reward to lead."""

    def loss(self, scores: SequenceScores) -> Loss:
        from torch.nn.functional import logsigmoid

        rewards = self.simpo_beta * scores.mean_log_probs  # [pairs, 2]
        return Loss(-logsigmoid(rewards[:, 0] - rewards[:, 1] - self.simpo_gamma), reward_metrics(rewards))
