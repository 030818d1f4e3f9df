"""Supervised fine-tuning: a loss on each trained token. It is the objective of a config without `[rl]`."""

from typing import TYPE_CHECKING

from lorapipe.objectives.base import Loss, Objective
from lorapipe.objectives.scores import SequenceScores

if TYPE_CHECKING:
    from torch import Tensor


class SFT(Objective):
    method = None

    loss_type: str = "cross_entropy_loss"
    gamma: float = 0.0

    @property
    def logit_scale(self) -> float:
        return self.gamma if self.loss_type == "focal_loss_star" else 1.0

    def loss(self, scores: SequenceScores) -> Loss:
        cross_entropy = -scores.token_log_probs
        match self.loss_type:
            case "focal_loss":
                return Loss(_power(-(-cross_entropy).expm1(), self.gamma) * cross_entropy)
            case "focal_loss_star":
                return Loss(cross_entropy / self.gamma)
            case "inverse_focal_loss":
                return Loss((1 + (-cross_entropy).exp()) ** self.gamma * cross_entropy)
            case "exponentiated_cross_entropy_loss":
                return Loss(_power(cross_entropy, self.gamma) / self.gamma)
        return Loss(cross_entropy)


def _power(base: "Tensor", exponent: float) -> "Tensor":
    """A token that is certain has a base of zero, where a power below one has an infinite gradient."""
    return base.clamp(min=1e-20) ** exponent
