"""From hidden states to the log-probabilities of the trained tokens, a chunk of logits at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

LOGITS_PER_CHUNK = 2**24
MIN_CHUNK_TOKENS = 256
"""With fewer, a GPU spends its time reading the head's matrix, not multiplying by it."""

CROSS_ENTROPY, ENTROPY, TARGET_RANK, HIDDEN_NORM = range(4)
"""The columns of the per-token statistics. The likeliest token has rank 0."""


@dataclass(frozen=True)
class ChunkedHead:
    logits_of: Callable[[Tensor], Tensor]
    vocab_size: int
    trains: bool
    logit_scale: float = 1.0
    """Multiplies the logits, for the objective and not for the statistics."""

    def __call__(self, hidden: Tensor, targets: Tensor, wants_statistics: bool) -> tuple[Tensor, Tensor | None]:
        """[tokens] log-probabilities, and on request [tokens, 4] statistics."""
        size = max(MIN_CHUNK_TOKENS, LOGITS_PER_CHUNK // self.vocab_size)
        results = [
            self._differentiable_chunk(chunk, chunk_targets, wants_statistics)
            for chunk, chunk_targets in zip(hidden.split(size), targets.split(size), strict=True)
        ]
        log_probs, statistics = zip(*results, strict=True)
        return torch.cat(log_probs), torch.cat(statistics) if wants_statistics else None

    def _differentiable_chunk(self, hidden: Tensor, targets: Tensor, wants_statistics: bool) -> tuple[Tensor, Any]:
        if not torch.is_grad_enabled():
            return self._chunk(hidden, targets, wants_statistics)
        if self.trains:
            return checkpoint(self._chunk, hidden, targets, wants_statistics, use_reentrant=False)
        # Behind a frozen head a token's log-probability depends on its own hidden state alone. So its gradient can be
        # taken now, while the logits are at hand, and serves any objective without a second pass through the head.
        start = hidden.detach().requires_grad_().view_as(hidden)  # torch's module trackers cannot stop at a leaf.
        logits = self.logits_of(start)
        with torch.no_grad():
            distribution, statistics = self._distribution(logits, targets, hidden, wants_statistics)
            log_probs = distribution.gather(1, targets[:, None])
            # The cross-entropy's gradient in the logits is the probabilities, less one at the target.
            surplus = distribution.exp_().scatter_(1, targets[:, None], log_probs.expm1())
        (hidden_gradients,) = torch.autograd.grad(logits, start, surplus.to(logits.dtype))
        return _KnownGradient.apply(hidden, log_probs[:, 0], hidden_gradients.mul_(-self.logit_scale)), statistics

    def _chunk(self, hidden: Tensor, targets: Tensor, wants_statistics: bool) -> tuple[Tensor, Tensor | None]:
        distribution, statistics = self._distribution(self.logits_of(hidden), targets, hidden, wants_statistics)
        return distribution.gather(1, targets[:, None])[:, 0], statistics

    def _distribution(
        self, logits: Tensor, targets: Tensor, hidden: Tensor, wants_statistics: bool
    ) -> tuple[Tensor, Tensor | None]:
        distribution = logits.log_softmax(dim=-1, dtype=torch.float32)
        statistics = _statistics(distribution, targets, hidden) if wants_statistics else None
        if self.logit_scale != 1:
            distribution = (distribution * self.logit_scale).log_softmax(dim=-1)
        return distribution, statistics


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, log_probs: Tensor, hidden_gradients: Tensor) -> Tensor:
        ctx.save_for_backward(hidden_gradients)
        return log_probs.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (hidden_gradients,) = ctx.saved_tensors
        return (gradients[0][:, None] * hidden_gradients).to(hidden_gradients.dtype), None, None


@torch.no_grad()
def _statistics(distribution: Tensor, targets: Tensor, hidden: Tensor) -> Tensor:
    log_probs = distribution.gather(1, targets[:, None])
    scratch = distribution.exp()
    entropy = -scratch.mul_(distribution).sum(dim=1)
    rank = torch.gt(distribution, log_probs, out=scratch).sum(dim=1)
    return torch.stack([-log_probs[:, 0], entropy, rank, hidden.float().norm(dim=1)], dim=1)
