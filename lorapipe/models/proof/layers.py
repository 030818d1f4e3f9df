"""The probe's modules as pipeline layers, put together by the code that a run uses."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lorapipe.models.assembly import Assembly
from lorapipe.models.circuit import Circuit
from lorapipe.models.features import Features, Proof
from lorapipe.models.layers import EmbeddingPipe
from lorapipe.models.ops.experts import ExpertProjection, Experts
from lorapipe.models.ops.fused import GatedMlp
from lorapipe.models.ops.rope import Rope
from lorapipe.models.ops.tables import HostTable, is_large_table
from lorapipe.models.proof.probe import Probe
from lorapipe.models.skeleton import Part, is_experts, is_transposed, projections_of
from lorapipe.models.views import deep_view
from lorapipe.models.wiring.trunk import stand_ins

CPU = torch.device("cpu")


def pipeline_of(
    probe: Probe, proof: Proof, specialize_layer: Callable[[nn.Module], None]
) -> tuple[Circuit, list[nn.Module]]:
    """The embedding, the decoder layers and the head, with the proof's features."""
    skeleton, wiring, features = probe.skeleton, proof.wiring, proof.features
    circuit = Circuit(skeleton, proof, Rope(skeleton), CPU)
    gated_mlp = partial(GatedMlp, fused_swiglu=None, has_dropout=False)
    assembly = Assembly(skeleton, circuit, features, specialize_layer, lambda logits: logits, gated_mlp)
    plain = replace(assembly, features=Features(), specialize_layer=lambda _: None)
    parts = {name: _load(probe, part, features) for name, part in skeleton.parts().items() if name in wiring.parts}
    repeats = stand_ins(list(skeleton.layers), probe.run_layer)

    layers: list[nn.Module] = [EmbeddingPipe({name: parts[name] for name in wiring.embedding_parts}, circuit)]
    for index, stock in enumerate(skeleton.layers):
        if probe.is_sampled(index):
            layer = _load(probe, stock, features)
            layer.register_forward_hook(lambda _, __, result, index=index: probe.remember(index, result))
            layers.append(assembly.decoder_layer(index, layer))
        else:
            layers.append(plain.decoder_layer(index, repeats[index]))
    return circuit, [*layers, assembly.head({name: parts[name] for name in (*wiring.final_parts, *wiring.head_parts)})]


def _load(probe: Probe, part: Part, features: Features) -> Any:
    """As the run's loader would, but with no copy of any weight."""
    if isinstance(part, Tensor):
        return part
    holder = nn.Sequential(deep_view(part))
    for name, module in list(holder.named_modules()):
        if features.experts and is_experts(module):
            holder.set_submodule(name, _plain_experts(module))
        elif features.host_tables and is_large_table(module, probe.skeleton.decoder.config.vocab_size):
            holder.set_submodule(name, HostTable(module))
    return holder[0]


def _plain_experts(stock: Any) -> Experts:
    up, down = [
        ExpertProjection(stack.mT if is_transposed(stock) else stack, getattr(stock, f"{name}_bias", None), None)
        for name in projections_of(stock)
        for stack in [getattr(stock, name)]
    ]
    return Experts(stock, up, down)
