"""The same rows through the stock model, one by one, and through the pipeline."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lorapipe.core.batch import IGNORED, MIN_SHARED_PREFIX, MicroBatch, Row, TokenSequence
from lorapipe.core.token_batch import collate
from lorapipe.models.features import Features, Proof
from lorapipe.models.ops.attention import SpanAttention
from lorapipe.models.proof.layers import CPU, pipeline_of
from lorapipe.models.proof.probe import Probe
from lorapipe.models.skeleton import UnsupportedModelError
from lorapipe.models.wiring.calls import Call, leaf_at
from lorapipe.models.wiring.trunk import is_logit_transform

TOLERANCE = 1e-4
_PROMPT = 4
"""Tokens at the start of each row that are not trained."""

Results = dict[str, Tensor]
"""By a description that fits into a message."""


class MismatchError(UnsupportedModelError):
    """The pipeline runs, and gives other numbers than the stock model."""


@dataclass
class Trials:
    probe: Probe
    proof: Proof
    """Its features are replaced in each trial."""
    specialize_layer: Callable[[nn.Module], None]
    seed: int = 0

    def __post_init__(self) -> None:
        ids = np.random.default_rng(self.seed).integers(*self.probe.id_range, 3 * MIN_SHARED_PREFIX)
        prefix, first, second, alone = np.split(ids, np.cumsum([MIN_SHARED_PREFIX + 1, 3, 8]))
        rows = np.concatenate([prefix, first]), alone[:9], np.concatenate([prefix, second])
        self._sequences = [TokenSequence(row, np.where(np.arange(len(row)) < _PROMPT, IGNORED, row)) for row in rows]
        self._expected = self._run_stock()

    def check(self, features: Features) -> None:
        """Raises what the model raises with these features, or `MismatchError`."""
        for name, found in self._run_pipeline(features).items():
            if not (error := _relative_error(found, self._expected[name])) <= TOLERANCE:
                raise MismatchError(f"in a pipeline {name} differs from the stock model's by {error:.1e}")

    def has_direct_head(self) -> bool:
        skeleton, wiring = self.probe.skeleton, self.proof.wiring
        return wiring.head_parts == (skeleton.head_name,) and is_logit_transform(
            skeleton, wiring, lambda logits: logits
        )

    def _run_stock(self) -> Results:
        probe = self.probe
        hidden: dict[int, Tensor] = {}

        def run_layer(index: int, call: Call) -> Any:
            result = probe.run_layer(index, call)
            hidden[index] = leaf_at(result, self.proof.wiring.layers[index].returns[0].path).detach().clone()
            return result

        model, rows = probe.model_with(run_layer), []
        for sequence in self._sequences:
            ids, predictors = torch.from_numpy(sequence.input_ids), torch.arange(_PROMPT - 1, len(sequence) - 1)
            logits = model(ids[None], use_cache=False, return_dict=True).logits[0, predictors]
            log_probs = logits.log_softmax(dim=-1).gather(1, ids[predictors + 1, None])[:, 0]
            rows.append((self._layer_outputs(hidden, predictors), log_probs))

        shared = slice(MIN_SHARED_PREFIX - _PROMPT)
        if _relative_error(rows[0][1][shared], rows[2][1][shared]) > TOLERANCE:
            raise MismatchError("its predictions depend on later tokens, and only causal models are trained")
        outputs = {name: torch.cat([each[name] for each, _ in rows]) for name in rows[0][0]}
        return outputs | self._loss_results(torch.cat([log_probs for _, log_probs in rows]))

    def _run_pipeline(self, features: Features) -> Results:
        proof = replace(self.proof, features=features)
        circuit, (embedding, *layers, head) = pipeline_of(self.probe, proof, self.specialize_layer)
        rows = tuple(Row("", index, (sequence,)) for index, sequence in enumerate(self._sequences))
        batch = collate(MicroBatch(rows), CPU, packed=features.packing, share_prefixes=features.shared_prefixes)

        activations, hidden = embedding((), batch), {}
        for index, layer in enumerate(layers):
            if self.probe.is_sampled(index):
                # Arguments of its own, as on a stage of its own: a layer must not lean on what another left in them.
                with_arguments = circuit.with_layer_arguments(batch, SpanAttention())
            with _RefuseCounting(batch.input_ids.shape[1] if features.packing else None):
                activations = layer(activations, with_arguments)
            hidden[index] = activations[0]
        return self._layer_outputs(hidden, batch.predictors) | self._loss_results(head(activations, batch).log_probs)

    def _layer_outputs(self, hidden: Mapping[int, Tensor], predictors: Tensor) -> Results:
        wiring, outputs = self.proof.wiring, {}
        for index in filter(self.probe.is_sampled, hidden):
            slot = wiring.slots[wiring.layers[index].returns[0].slot]
            if {"rows", "tokens"} <= set(slot.axes):
                by_token = slot.at_tokens(hidden[index].detach(), predictors).movedim(slot.axes.index("rows"), 0)
                outputs[f"the output of layer {index}"] = by_token
        return outputs

    def _loss_results(self, log_probs: Tensor) -> Results:
        weights = torch.linspace(0.5, 1.5, len(log_probs))
        (gradient,) = torch.autograd.grad(log_probs @ weights, self.probe.embedding.weight)
        # Padding and unused tokens must get no gradient either, so the whole table is compared.
        return {"the log-probability of the tokens": log_probs.detach(), "the gradient of the embedding": gradient}


class _RefuseCounting(TorchFunctionMode):
    """A layer that numbers the tokens itself takes packed rows for one, though only long rows may show it."""

    def __init__(self, tokens: int | None) -> None:
        super().__init__()
        self._tokens = tokens

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is torch.arange and len(result) == self._tokens:
            raise MismatchError("its layers count positions themselves")
        return result


def _relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).detach().norm() / expected.detach().norm())
