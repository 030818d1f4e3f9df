"""From logits to the next tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from lorapipe.config.schema.sampling import Sampling
from lorapipe.generation.reply import Draw, Reply


class Sampler:
    def __init__(self, settings: Sampling) -> None:
        self._temperature, self._min_new_tokens = settings.temperature, settings.min_new_tokens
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

    def __call__(self, logits: Tensor, replies: Sequence[Reply]) -> list[Draw]:
        """`logits` is [replies, vocabulary]."""
        logits = logits - logits.amax(dim=1, keepdim=True)  # Otherwise a tiny temperature could overflow.
        scores = self._without_early_stops(logits, replies)
        if not self._temperature:
            return [Draw(token, 0.0) for token in scores.argmax(dim=1).tolist()]
        for processor in self._processors:
            scores = processor(None, scores)
        noise, generator = torch.empty_like(logits), torch.Generator(logits.device)
        for row, reply in zip(noise, replies, strict=True):
            row.uniform_(generator=generator.manual_seed(reply.next_seed))
        # The Gumbel-max trick. Rounding, which differs with the batch, changes its result only where the best two all
        # but tie. It would shift every interval of a cumulative distribution.
        tokens = (scores - noise.log_().neg_().log_()).argmax(dim=1)
        log_probs = (logits / self._temperature).log_softmax(dim=1).gather(1, tokens[:, None])[:, 0]
        return list(map(Draw, tokens.tolist(), log_probs.tolist()))

    def _without_early_stops(self, logits: Tensor, replies: Sequence[Reply]) -> Tensor:
        too_short = ((row, reply) for row, reply in enumerate(replies) if len(reply.log_probs) < self._min_new_tokens)
        banned = [(row, stop) for row, reply in too_short for stop in reply.prompt.stop_ids if stop < logits.shape[1]]
        if not banned:
            return logits
        return logits.index_put(tuple(torch.tensor(banned, device=logits.device).T), logits.new_tensor(-torch.inf))
