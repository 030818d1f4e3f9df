"""Direct preference optimization (Rafailov et al., 2023)."""

from pydantic import PositiveFloat

from lorapipe.objectives.base import Loss, Objective, RowKind, reward_metrics
from lorapipe.objectives.scores import SequenceScores


class DPO(Objective):
    rows = RowKind.PAIRS
    needs_reference = True

    dpo_beta: PositiveFloat = 0.1
    """How tightly DPO holds the model to its reference."""

    def loss(self, scores: SequenceScores) -> Loss:
        from torch.nn.functional import logsigmoid

        rewards = self.dpo_beta * (scores.log_probs - scores.reference_log_probs)  # [pairs, 2]
        return Loss(-logsigmoid(rewards[:, 0] - rewards[:, 1]), reward_metrics(rewards))
