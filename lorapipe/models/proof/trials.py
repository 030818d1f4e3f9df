"""The same rows through the stock model, one by one, and through the pipeline."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lorapipe.core.batch import IGNORED, MIN_SHARED_PREFIX, MicroBatch, Row, TokenSequence
from lorapipe.core.stages import Activations
from lorapipe.core.token_batch import collate
from lorapipe.models.assembly import Assembly
from lorapipe.models.circuit import Circuit
from lorapipe.models.features import Features, Proof
from lorapipe.models.layers import EmbeddingPipe
from lorapipe.models.ops.attention import SpanAttention
from lorapipe.models.ops.experts import ExpertProjection, Experts
from lorapipe.models.ops.fused import GatedMlp
from lorapipe.models.ops.rope import Rope
from lorapipe.models.ops.tables import HostTable, is_large_table
from lorapipe.models.proof.probe import VOCAB_SIZE, Probe
from lorapipe.models.skeleton import Part, UnsupportedModelError, is_experts, is_transposed, projections_of
from lorapipe.models.views import deep_view
from lorapipe.models.wiring.calls import Call, leaf_at
from lorapipe.models.wiring.tracing import first_ordinary_id
from lorapipe.models.wiring.trunk import is_logit_transform, stand_ins

TOLERANCE = 1e-4
CPU = torch.device("cpu")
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
        size = min(VOCAB_SIZE, len(self.probe.embedding.weight))
        ids = np.random.default_rng(self.seed).integers(first_ordinary_id(size), size, 3 * MIN_SHARED_PREFIX)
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
        probe, skeleton, wiring = self.probe, self.probe.skeleton, self.proof.wiring
        circuit = Circuit(skeleton, replace(self.proof, features=features), Rope(skeleton), CPU)
        gated_mlp = partial(GatedMlp, fused_swiglu=None, has_dropout=False)
        assembly = Assembly(skeleton, circuit, features, self.specialize_layer, lambda logits: logits, gated_mlp)
        rows = tuple(Row("", index, (sequence,)) for index, sequence in enumerate(self._sequences))
        batch = collate(MicroBatch(rows), CPU, packed=features.packing, share_prefixes=features.shared_prefixes)
        parts = {name: self._load(part, features) for name, part in skeleton.parts().items() if name in wiring.parts}
        repeats = stand_ins(list(skeleton.layers), probe.run_layer)

        activations: Activations = EmbeddingPipe({name: parts[name] for name in wiring.embedding_parts}, circuit)(
            (), batch
        )
        hidden = {}
        for index, stock in enumerate(skeleton.layers):
            if probe.is_sampled(index):
                layer = self._load(stock, features)
                layer.register_forward_hook(lambda _, __, result, index=index: probe.remember(index, result))
                pipe = assembly.decoder_layer(index, layer)
                # Arguments of its own, as on a stage of its own: a layer must not lean on what another left in them.
                with_arguments = circuit.with_layer_arguments(batch, SpanAttention())
            else:
                pipe = replace(assembly, features=Features(), specialize_layer=lambda _: None).decoder_layer(
                    index, repeats[index]
                )
            with _RefuseCounting(batch.input_ids.shape[1] if features.packing else None):
                activations = pipe(activations, with_arguments)
            hidden[index] = activations[0]
        head = assembly.head({name: parts[name] for name in (*wiring.final_parts, *wiring.head_parts)})
        return self._layer_outputs(hidden, batch.predictors) | self._loss_results(head(activations, batch).log_probs)

    def _load(self, part: Part, features: Features) -> Any:
        """As the run's loader would, but with no copy of any weight."""
        if isinstance(part, Tensor):
            return part
        holder = nn.Sequential(deep_view(part))
        for name, module in list(holder.named_modules()):
            if features.experts and is_experts(module):
                holder.set_submodule(name, _plain_experts(module))
            elif features.host_tables and is_large_table(module, self.probe.skeleton.decoder.config.vocab_size):
                holder.set_submodule(name, HostTable(module))
        return holder[0]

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


def _plain_experts(stock: Any) -> Experts:
    up, down = [
        ExpertProjection(stack.mT if is_transposed(stock) else stack, getattr(stock, f"{name}_bias", None), None)
        for name in projections_of(stock)
        for stack in [getattr(stock, name)]
    ]
    return Experts(stock, up, down)


def _relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).detach().norm() / expected.detach().norm())
