"""From logits to the next tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from lorapipe.config.schema.sampling import Sampling


class Sampler:
    def __init__(self, settings: Sampling) -> None:
        self._is_greedy = settings.temperature == 0
        self._processors: list[Any] = []
        if settings.top_k:
            self._processors.append(TopKLogitsWarper(settings.top_k))
        if settings.top_p < 1:
            self._processors.append(TopPLogitsWarper(settings.top_p))
        if settings.min_p:
            self._processors.append(MinPLogitsWarper(settings.min_p))
        if settings.temperature not in (0, 1):
            place = len(self._processors) if settings.temperature_last else 0
            self._processors.insert(place, TemperatureLogitsWarper(float(settings.temperature)))

    def __call__(self, logits: Tensor, seeds: Sequence[int]) -> list[int]:
        """`logits` is [rows, vocabulary], and each row has a seed of its own."""
        if self._is_greedy:
            return logits.argmax(dim=1).tolist()
        logits = logits - logits.amax(dim=1, keepdim=True)  # Otherwise a tiny temperature could overflow.
        for processor in self._processors:
            logits = processor(None, logits)
        noise, generator = torch.empty_like(logits), torch.Generator(logits.device)
        for row, seed in zip(noise, seeds, strict=True):
            row.uniform_(generator=generator.manual_seed(seed))
        # The Gumbel-max trick. Rounding, which differs with the batch, changes its result only where the best two all
        # but tie. It would shift every interval of a cumulative distribution.
        return (logits - noise.log_().neg_().log_()).argmax(dim=1).tolist()
