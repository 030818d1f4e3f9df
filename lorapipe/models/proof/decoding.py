"""Finding the best way of caching with which a model predicts what it does from whole rows."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from lorapipe.core.batch import MIN_SHARED_PREFIX
from lorapipe.core.stages import Activations
from lorapipe.models.decoding.cache import CacheSize, is_empty
from lorapipe.models.decoding.passes import Caching, DecodingPath, DecodingProof, GroupPasses
from lorapipe.models.features import Proof
from lorapipe.models.ops.attention import SpanAttention
from lorapipe.models.ops.rope import Rope
from lorapipe.models.proof.layers import CPU, pipeline_of
from lorapipe.models.proof.probe import Probe
from lorapipe.models.proof.search import undisturbed
from lorapipe.models.proof.trials import TOLERANCE, MismatchError

logger = logging.getLogger(__name__)

_SOURCES = ((0, 1, 2, 1), None, (3, 1, 2))
"""For each step: a prompt gets a second row, all rows go on, and the first row leaves."""


def prove_decoding(
    model_config: PreTrainedConfig, proof: Proof, specialize_layer: Callable[[nn.Module], None]
) -> DecodingProof:
    ways: list[Caching] = ["packed", "padded", "unpadded"]
    with undisturbed(), torch.no_grad():
        trials = [_Trial.of(model_config, proof, specialize_layer, seed=0)]
        for caching in ways[not proof.features.packing :]:
            # Rounding can tip a router's choice. That does not happen again with other weights; a fault does.
            for seed in (0, 1):
                if seed == len(trials):
                    trials.append(_Trial.of(model_config, proof, specialize_layer, seed))
                try:
                    return DecodingProof(caching, trials[seed].check(caching))
                except Exception as error:  # It comes from the model's own code, which may fail in any way.
                    logger.debug("Not using a %s cache: %r", caching, error)
                    if not isinstance(error, MismatchError):
                        break
    return DecodingProof()


@dataclass(frozen=True)
class _Trial:
    probe: Probe
    path: DecodingPath
    stages: list[list[nn.Module]]
    """Each layer that does any work begins one, so that none can lean on another's cache."""

    @classmethod
    def of(
        cls, model_config: PreTrainedConfig, proof: Proof, specialize_layer: Callable[[nn.Module], None], seed: int
    ) -> "_Trial":
        probe = Probe(model_config, torch.float32, is_shrunk=proof.is_shrunk, seed=seed)
        circuit, layers = pipeline_of(probe, proof, specialize_layer)
        skeleton, with_arguments = probe.skeleton, partial(circuit.with_layer_arguments, span_attention=SpanAttention())
        path = DecodingPath("none", skeleton.model.config, proof.features, circuit, Rope(skeleton), CPU, with_arguments)
        starts = [index + 1 for index in range(skeleton.layer_count) if probe.is_sampled(index)]
        return cls(probe, path, [layers[start:stop] for start, stop in pairwise([0, *starts, len(layers)])])

    def check(self, caching: Caching) -> tuple[CacheSize, ...]:
        draw: Any = partial(np.random.default_rng(0).integers, *self.probe.id_range)
        prefix = draw(MIN_SHARED_PREFIX + 1).tolist()
        rows = [prefix + draw(2).tolist(), draw(6).tolist(), prefix + draw(5).tolist()]
        rows = [row[-6:] for row in rows] if caching == "unpadded" else rows

        groups = [GroupPasses(replace(self.path, caching=caching), layers) for layers in self.stages]
        parts = (slice(1), slice(1, None)) if caching == "packed" else (slice(None),)
        logits = [_through([partial(each.prefill, prompts=rows, part=part) for each in groups]) for part in parts]
        self._compare(torch.cat(logits), rows)
        for sources in _SOURCES:
            rows = [[*rows[source], int(draw())] for source in sources or range(len(rows))]
            self._compare(_through([partial(each.step, rows=rows, sources=sources) for each in groups]), rows)
        return self._sizes(groups, len(rows), max(map(len, rows)))

    def _compare(self, found: Tensor, rows: list[list[int]]) -> None:
        whole = [GroupPasses(self.path, layers) for layers in self.stages]
        expected = _through([partial(each.prefill, prompts=rows, part=slice(None)) for each in whole])
        if not (error := float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max())) <= TOLERANCE:
            raise MismatchError(f"its logits differ by {error:.1e}")

    def _sizes(self, groups: list[GroupPasses], rows: int, tokens: int) -> tuple[CacheSize, ...]:
        """A layer's is the largest of all stages': the others only count its tokens."""
        sizes = []
        for layers in zip(*(group.cache.layers for group in groups), strict=True):
            own = [CacheSize.of(layer, rows, tokens) for layer in layers if not is_empty(layer)]
            sizes.append(max(own, key=lambda size: size.bytes(tokens, torch.float32), default=CacheSize()))
        return tuple(sizes[kind] if kind < len(sizes) else CacheSize() for kind in self.probe.kinds)


def _through(passes: Sequence[Callable[[Activations], Activations]]) -> Tensor:
    activations: Activations = ()
    for run in passes:
        activations = run(activations)
    return activations[0]
