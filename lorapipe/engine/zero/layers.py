"""The whole model as one module for DeepSpeed's plain engine. Under ZeRO-3, a layer's weights are gathered as one."""

from collections.abc import Callable
from typing import NamedTuple

import deepspeed
import torch
from deepspeed.utils import set_z3_leaf_module
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from lorapipe.core.batch import MicroBatch
from lorapipe.core.layout import Layout
from lorapipe.core.stages import Activations, LossFunction, StagedModel
from lorapipe.core.token_batch import TokenBatch
from lorapipe.distributed.ranks import Ranks
from lorapipe.engine.layer_runner import LayerRunner


class ZeroModule(nn.Module):
    def __init__(
        self,
        model: StagedModel,
        load_layer: Callable[[int], nn.Module],
        layout: Layout,
        runner: LayerRunner,
        ranks: Ranks,
        *,
        shards_weights: bool,
    ) -> None:
        super().__init__()
        self._runner, self._first_trainable, self._device = runner, model.first_trainable_layer, model.device
        self._model, self._shards_weights = model, shards_weights
        head = layout.pipeline_layers - 1
        built: dict[int, _Gathered] = {}
        # The embedding and the head may share a weight, which must be whole until both have been built.
        for indices in [(0, head), *((index,) for index in range(1, head))]:
            with ranks.sync_errors():
                built |= {index: _Gathered(load_layer(index)) for index in indices}
            for index in indices if shards_weights else ():
                set_z3_leaf_module(built[index], True)
                deepspeed.zero.Init(module=built[index], mem_efficient_linear=False, dtype=model.dtype)
        # DeepSpeed reduces a shared weight's gradient with the last layer listed that holds it. That has to be the
        # embedding, since the gradient is not complete before.
        self.last_to_first = nn.ModuleList(built[index] for index in sorted(built, reverse=True))

    @property
    def decoder_layer_size(self) -> int:
        """Parameters in the last one."""
        return sum(
            getattr(parameter, "ds_numel", parameter.numel()) for parameter in self.last_to_first[1].parameters()
        )

    def forward(self, micro_batch: MicroBatch, batch: TokenBatch, loss: LossFunction) -> Tensor:
        batch = self._model.with_layer_arguments(batch)
        activations: Activations = ()
        for index, gathered in enumerate(reversed(self.last_to_first)):

            def run(layer: nn.Module, inputs: Activations, index: int = index) -> Activations:
                outputs = self._runner(layer, index, inputs, batch)
                return (loss(outputs, micro_batch),) if index == len(self.last_to_first) - 1 else outputs

            if not self._shards_weights:
                activations = gathered(run, None, *activations)
                continue
            is_first = index == self._first_trainable
            anchor = torch.zeros((), device=self._device, requires_grad=True) if is_first else None
            with saved_tensors_hooks(_without_weights, _with_weights):
                activations = gathered(run, anchor, *activations)
        return activations[0]


class _Gathered(nn.Module):
    """DeepSpeed sees this module's calls and none inside it. So all ranks gather the same weights in the same order,
    whichever experts their tokens choose and however many chunks their head takes."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(
        self, run: Callable[[nn.Module, Activations], Activations], anchor: Tensor | None, *inputs: Tensor
    ) -> Activations:
        """DeepSpeed reduces the layer's gradients once those of its inputs are known; if no input needs one, before
        there are any. So the first layer that trains gets `anchor`, a zero that does."""
        first, *others = run(self.layer, inputs)
        return first if anchor is None else first + anchor, *others


class _WeightView(NamedTuple):
    weight: nn.Parameter
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


def _without_weights(saved: Tensor) -> Tensor | _WeightView:
    """A view that autograd saves, such as a linear layer's transpose, would keep the gathered weight alive."""
    weight = saved if saved._base is None else saved._base
    if not isinstance(weight, nn.Parameter):
        return saved.detach()
    return _WeightView(weight, saved.size(), saved.stride(), int(saved.storage_offset() - weight.storage_offset()))


def _with_weights(saved: Tensor | _WeightView) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    return saved.weight.detach().as_strided(saved.size, saved.stride, saved.weight.storage_offset() + saved.offset)
