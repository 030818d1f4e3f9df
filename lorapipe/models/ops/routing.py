"""The routers' load-balancing loss, from sums small enough to send down the pipeline."""

import torch
from torch import Tensor

LOAD, PROBABILITY, OWN_LOSS = range(3)
"""The rows of the [3, experts] sums. Each layer adds, for each expert, the share of tokens sent to it, its mean
probability, and their product."""
ROWS = 3


def logits_and_choices(outputs: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    """Of what a router returns, in whatever order: its widest scores, and its indices."""
    (chosen,) = (output for output in outputs if not output.is_floating_point())
    scores = [output for output in outputs if output.is_floating_point()]
    widths = [each.shape[-1] for each in scores]
    return scores[widths.index(max(widths))], chosen


def router_sums(logits: Tensor, chosen: Tensor, multiplicity: Tensor) -> Tensor:
    token_weights = multiplicity / multiplicity.sum().clamp(min=1)
    load = token_weights @ torch.zeros_like(logits, dtype=torch.float32).scatter_(1, chosen, 1.0)
    probability = token_weights @ logits.float().softmax(dim=-1)
    return torch.stack([load, probability, load * probability])


def balancing_losses(sums: Tensor, router_count: int) -> tuple[Tensor, Tensor]:
    """Transformers' loss, which pools all layers; and the mean of each layer's own, where no imbalance cancels."""
    means, expert_count = sums / router_count, sums.shape[1]
    return expert_count * (means[LOAD].detach() * means[PROBABILITY]).sum(), expert_count * means[OWN_LOSS].sum()
