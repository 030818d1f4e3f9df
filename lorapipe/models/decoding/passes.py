"""One group of rows on its way through some consecutive pipeline layers: its prompts, then a token at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from lorapipe.core import prompt_batch
from lorapipe.core.prompt_batch import Tokens
from lorapipe.core.stages import Activations
from lorapipe.core.token_batch import Past, TokenBatch
from lorapipe.models.circuit import Circuit
from lorapipe.models.decoding.cache import CacheSize, GrowingLayer, count_tokens, is_empty
from lorapipe.models.features import Features
from lorapipe.models.layers import HeadPipe
from lorapipe.models.ops.rope import Rope

Caching = Literal["packed", "padded", "unpadded", "none"]
"""How prompts fill the cache, the best first: end to end as in training, with shared prefixes computed once; padded on
the left; or only together with prompts of the same length. With none, each token takes a pass over the whole row."""

_PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


@dataclass(frozen=True)
class DecodingProof:
    caching: Caching = "none"
    cache_sizes: tuple[CacheSize, ...] = ()
    """For each decoder layer, if there is a cache."""


@dataclass(frozen=True)
class DecodingPath:
    """All that a group needs of the model, but for its layers."""

    caching: Caching
    model_config: PreTrainedConfig
    features: Features
    circuit: Circuit
    rope: Rope
    device: torch.device
    with_layer_arguments: Callable[[TokenBatch], TokenBatch]
    window: int | None = None

    def new_cache(self, plain_layer: Callable[[int | None], Any] = GrowingLayer) -> DynamicCache:
        cache = DynamicCache(config=self.model_config)
        if self.features.attention == "spans":
            for index, (layer, window) in enumerate(zip(cache.layers, self.circuit.windows, strict=False)):
                if type(layer) in _PLAIN_LAYERS:
                    cache.layers[index] = plain_layer(self.window or window)
        return cache


class GroupPasses:
    """A pass takes what the layers before have made of the same rows. After the head, it gives [rows, vocabulary]."""

    def __init__(self, path: DecodingPath, layers: Sequence[nn.Module]) -> None:
        self._path, self._layers = path, layers
        self.cache: Any = None if path.caching == "none" else path.new_cache()
        self._width = 0
        """Of the rows so far, with their padding."""
        self._foreign: list[Any] | None = None
        """The cache's layers that other stages run."""

    def prefill(self, activations: Activations, prompts: Sequence[Tokens], part: slice) -> Activations:
        """Of that part of the prompts. Only packed prompts can come in several parts."""
        path, self._width = self._path, max(map(len, prompts))
        if path.caching == "none":
            return self._run(activations, self._as_in_training(prompts)[0])
        if path.caching != "packed":
            return self._run_cached(activations, prompt_batch.left_padded(prompts, path.device), prompts, True)
        batch, places = self._as_in_training(prompts[part], self._width)
        packed = path.new_cache(lambda _: DynamicLayer())
        outputs = self._run(activations, batch._replace(past=Past(packed, None, is_prefill=True)))
        for layer, found in zip(self.cache.layers, packed.layers, strict=True):
            if found.keys is not None:
                states = [each[0][:, places].transpose(0, 1) for each in (found.keys, found.values)]
                layer.fill(states, part, len(prompts))
        return outputs

    def step(self, activations: Activations, rows: Sequence[Tokens], sources: Sequence[int] | None) -> Activations:
        """Each row has one token more. If rows have left or branched, `sources` has the place that each had before."""
        if self.cache is None:
            return self._run(activations, self._as_in_training(rows)[0])
        if sources is not None:
            self.cache.reorder_cache(torch.tensor(sources))
        self._width += 1
        return self._run_cached(activations, prompt_batch.last_tokens(rows, self._path.device), rows, False)

    def _as_in_training(self, rows: Sequence[Tokens], width: int = 1) -> tuple[TokenBatch, torch.Tensor]:
        path = self._path
        shares = path.features.shared_prefixes and path.rope.is_fixed_up_to(max(map(len, rows)))
        return prompt_batch.as_in_training(
            rows, path.device, packed=path.features.packing, share_prefixes=shares, width=width
        )

    def _run_cached(
        self, activations: Activations, batch: TokenBatch, rows: Sequence[Tokens], is_prefill: bool
    ) -> Activations:
        path = self._path
        mask = prompt_batch.padding_mask(rows, self._width, path.device)
        past = Past(self.cache, mask, is_prefill, has_padding=path.caching != "unpadded")
        outputs = self._run(activations, batch._replace(past=past))
        if path.caching != "packed":
            if self._foreign is None:
                self._foreign = list(filter(is_empty, self.cache.layers))
            for layer in self._foreign:
                count_tokens(layer, batch.input_ids.shape)
        return outputs

    def _run(self, activations: Activations, batch: TokenBatch) -> Activations:
        batch = self._path.with_layer_arguments(batch._replace(window=self._path.window))
        for layer in self._layers:
            if isinstance(layer, HeadPipe):
                return (layer.next_logits(activations, batch),)
            activations = layer(activations, batch)
        return activations
