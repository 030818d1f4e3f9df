"""From hidden states to the log-probabilities of the trained tokens, a chunk of logits at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

LOGITS_PER_CHUNK = 2**24
MIN_CHUNK_TOKENS = 256
"""With fewer, a GPU spends its time reading the head's matrix, not multiplying by it."""

CROSS_ENTROPY, ENTROPY, TARGET_RANK, HIDDEN_NORM = range(4)
"""The columns of the per-token statistics. The likeliest token has rank 0."""


class Scores(NamedTuple):
    log_probs: Tensor
    statistics: Tensor | None
    """[tokens, 3]: all but the hidden states' norm."""
    surplus: Tensor | None
    """The cross-entropy's gradient in the scaled logits: the probabilities, less one at the target."""


Scorer = Callable[[Tensor, Tensor, float, bool, bool], Scores]


def score(logits: Tensor, targets: Tensor, scale: float, wants_statistics: bool, wants_gradient: bool) -> Scores:
    """In place where it can be, since each step is a pass over the logits."""
    distribution, statistics = logits.log_softmax(dim=-1, dtype=torch.float32), None
    log_probs = distribution.gather(1, targets[:, None])
    if wants_statistics:
        scratch = distribution.exp()
        entropy = -scratch.mul_(distribution).sum(dim=1)
        rank = torch.gt(distribution, log_probs, out=scratch).sum(dim=1)
        statistics = torch.stack([-log_probs[:, 0], entropy, rank], dim=1)
        del scratch
    if scale != 1:
        distribution = (distribution * scale).log_softmax(dim=-1)
        log_probs = distribution.gather(1, targets[:, None])
    if not wants_gradient:
        return Scores(log_probs[:, 0], statistics, None)
    surplus = distribution.exp_().scatter_(1, targets[:, None], log_probs.expm1())
    return Scores(log_probs[:, 0], statistics, surplus.to(logits.dtype))


def score_in_one_pass(
    logits: Tensor, targets: Tensor, scale: float, wants_statistics: bool, wants_gradient: bool
) -> Scores:
    """The same for the compiler, which makes one kernel of it that writes nothing large but the gradient."""
    values, target_values = logits.float(), logits.gather(1, targets[:, None]).float()
    total = (values * scale).logsumexp(dim=1, keepdim=True)
    log_probs, statistics, surplus = target_values * scale - total, None, None
    if wants_statistics:
        unscaled = total if scale == 1 else values.logsumexp(dim=1, keepdim=True)
        entropy = ((values - unscaled).exp() * (unscaled - values)).sum(dim=1)
        rank = (values > target_values).float().sum(dim=1)
        statistics = torch.stack([(unscaled - target_values)[:, 0], entropy, rank], dim=1)
    if wants_gradient:
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
        surplus = torch.where(is_target, log_probs.expm1(), (values * scale - total).exp()).to(logits.dtype)
    return Scores(log_probs[:, 0], statistics, surplus)


@dataclass(frozen=True)
class ChunkedHead:
    logits_of: Callable[[Tensor], Tensor]
    chunk_tokens: int
    trains: bool
    logit_scale: float = 1.0
    """Multiplies the logits, for the objective and not for the statistics."""
    scorer: Scorer = score

    def __call__(self, hidden: Tensor, targets: Tensor, wants_statistics: bool) -> tuple[Tensor, Tensor | None]:
        """[tokens] log-probabilities, and on request [tokens, 4] statistics."""
        chunks = zip(hidden.split(self.chunk_tokens), targets.split(self.chunk_tokens), strict=True)
        log_probs, statistics = zip(*(self._chunk(*chunk, wants_statistics) for chunk in chunks), strict=True)
        if not wants_statistics:
            return torch.cat(log_probs), None
        norms = torch.linalg.vector_norm(hidden.detach(), dim=1, keepdim=True, dtype=torch.float32)
        return torch.cat(log_probs), torch.cat([torch.cat(statistics), norms], dim=1)

    def _chunk(self, hidden: Tensor, targets: Tensor, wants_statistics: bool) -> tuple[Tensor, Any]:
        if not torch.is_grad_enabled():
            return self._score(self.logits_of(hidden), targets, wants_statistics)[:2]
        if self.trains:
            return checkpoint(self._through_logits, hidden, targets, wants_statistics, use_reentrant=False)
        # Behind a frozen head a token's log-probability depends on its own hidden state alone. So its gradient can be
        # taken now, while the logits are at hand, and serves any objective without a second pass through the head.
        start = hidden.detach().requires_grad_().view_as(hidden)  # torch's module trackers cannot stop at a leaf.
        logits = self.logits_of(start)
        log_probs, statistics, surplus = self._score(logits, targets, wants_statistics)
        (hidden_gradients,) = torch.autograd.grad(logits, start, surplus)
        return _KnownGradient.apply(hidden, log_probs, hidden_gradients, -self.logit_scale), statistics

    def _through_logits(self, hidden: Tensor, targets: Tensor, wants_statistics: bool) -> tuple[Tensor, Any]:
        logits = self.logits_of(hidden)
        log_probs, statistics, surplus = self._score(logits, targets, wants_statistics)
        return _KnownGradient.apply(logits, log_probs, surplus, -self.logit_scale), statistics

    def _score(self, logits: Tensor, targets: Tensor, wants_statistics: bool) -> Scores:
        wants_gradient = torch.is_grad_enabled()
        with torch.no_grad():
            return self.scorer(logits.detach(), targets, self.logit_scale, wants_statistics, wants_gradient)


def chunk_tokens(vocab_size: int, logits_per_chunk: int | None) -> int:
    return max(MIN_CHUNK_TOKENS, (logits_per_chunk or LOGITS_PER_CHUNK) // vocab_size)


class _KnownGradient(torch.autograd.Function):
    """Each log-probability's gradient in its own row of `source` is `factor` times that row of `known`."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, log_probs: Tensor, known: Tensor, factor: float) -> Tensor:
        ctx.save_for_backward(known)
        ctx.factor = factor
        return log_probs.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        (known,) = ctx.saved_tensors
        return torch.mul(ctx.factor * gradients[0][:, None], known, out=torch.empty_like(known)), None, None, None
