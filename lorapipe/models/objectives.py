"""What is minimized. Each objective is a small function of the trained tokens' log-probabilities."""

from collections.abc import Callable
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from lorapipe.config import Config
from lorapipe.core.batch import Row
from lorapipe.core.token_batch import TokenBatch

Reference = Callable[[Row, int | None], tuple[float, float]]
"""A pair's two log-probabilities under the reference model, at an attention window."""


class Objective(Protocol):
    def count(self, row: Row) -> int:
        """How many terms the row has. A step's loss is the mean of all its terms."""

    def terms(self, log_probs: Tensor, batch: TokenBatch) -> dict[str, Tensor]:
        """Each term's `loss`, and any metrics to log beside it."""


def make_objective(config: Config, reference: Reference) -> Objective:
    if config.rl is None:
        return TokenLoss(config.loss_type, config.focal_loss_gamma or 0.0)
    return Dpo(config.rl.dpo_beta, reference) if config.rl.method == "dpo" else Orpo(config.rl.orpo_lambda)


class TokenLoss:
    def __init__(self, kind: str, gamma: float) -> None:
        self._kind, self._gamma = kind, gamma

    def count(self, row: Row) -> int:
        return row.sequences[0].trained_tokens

    def terms(self, log_probs: Tensor, batch: TokenBatch) -> dict[str, Tensor]:
        return {"loss": self._loss(-log_probs)}

    def _loss(self, cross_entropy: Tensor) -> Tensor:
        match self._kind:
            case "focal_loss":
                return _power(-torch.expm1(-cross_entropy), self._gamma) * cross_entropy
            case "focal_loss_star":
                return cross_entropy / self._gamma  # The head has multiplied the logits by gamma.
            case "inverse_focal_loss":
                return (1 + torch.exp(-cross_entropy)) ** self._gamma * cross_entropy
            case "exponentiated_cross_entropy_loss":
                return _power(cross_entropy, self._gamma) / self._gamma
        return cross_entropy


class Dpo:
    def __init__(self, beta: float, reference: Reference) -> None:
        self._beta, self._reference = beta, reference

    def count(self, row: Row) -> int:
        return 1

    def terms(self, log_probs: Tensor, batch: TokenBatch) -> dict[str, Tensor]:
        reference = torch.tensor([self._reference(row, batch.window) for row in batch.source.rows]).view(-1, 2)
        rewards = self._beta * (pair_sums(log_probs, batch) - reference.to(batch.device, non_blocking=True))
        return {"loss": -F.logsigmoid(rewards[:, 0] - rewards[:, 1]), **_reward_figures(rewards)}


class Orpo:
    def __init__(self, weight: float) -> None:
        self._weight = weight

    def count(self, row: Row) -> int:
        return 1

    def terms(self, log_probs: Tensor, batch: TokenBatch) -> dict[str, Tensor]:
        lengths = torch.tensor(batch.trained_counts).clamp(min=1).view(-1, 2).to(batch.device, non_blocking=True)
        means = pair_sums(log_probs, batch) / lengths
        log_odds = means - torch.log((-torch.expm1(means)).clamp(min=_TINY))
        loss = -means[:, 0] - self._weight * F.logsigmoid(log_odds[:, 0] - log_odds[:, 1])
        return {"loss": loss, **_reward_figures(self._weight * means)}


def pair_sums(log_probs: Tensor, batch: TokenBatch) -> Tensor:
    """[pairs, 2]: the log-probabilities of the chosen and of the rejected replies."""
    if not batch.trained_counts:
        return log_probs.view(0, 2)
    return torch.stack([reply.sum() for reply in log_probs.split(batch.trained_counts)]).view(-1, 2)


def _reward_figures(rewards: Tensor) -> dict[str, Tensor]:
    chosen, rejected = rewards.detach().unbind(dim=1)
    return {
        "reward_chosen": chosen,
        "reward_rejected": rejected,
        "reward_margin": chosen - rejected,
        "reward_accuracy": (chosen > rejected).float(),
    }


_TINY = 1e-20


def _power(base: Tensor, exponent: float) -> Tensor:
    """A token that is certain has a base of zero, where a power below one has an infinite gradient."""
    return base.clamp(min=_TINY) ** exponent
