"""A stage's layers for forward passes alone, with no optimizer and no DeepSpeed engine."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lorapipe.core.batch import MicroBatch
from lorapipe.core.layout import Layout
from lorapipe.core.stages import LossFunction, StagedModel
from lorapipe.distributed.ranks import Ranks
from lorapipe.engine.base import ForwardEngine, loading_layers


class InferenceEngine(ForwardEngine):
    def __init__(
        self,
        model: StagedModel,
        layout: Layout,
        stages_of_ranks: Sequence[int],
        ranks: Ranks,
        on_progress: Callable[[], None],
    ) -> None:
        """Loads this rank's layers. Each stage holds one chunk."""
        super().__init__(model, layout, on_progress)
        self.stage = stages_of_ranks[ranks.rank]
        by_stage = [
            [rank for rank, own in enumerate(stages_of_ranks) if own == stage] for stage in range(layout.stages)
        ]
        self.replica = by_stage[self.stage].index(ranks.rank)
        self._pipeline = [stage[self.replica] for stage in by_stage]
        self.replica_group = dist.new_subgroups_by_enumeration(by_stage)[0] if layout.replicas > 1 else None
        with ranks.sync_errors(), loading_layers(model, layout) as (load_layer, self.layers):
            self.module = nn.ModuleList(map(load_layer, layout.layers_of(self.stage))).eval()

    @torch.no_grad()
    def infer(self, micro_batches: Sequence[MicroBatch], loss: LossFunction) -> None:
        for micro_batch, batch in self._begin_pass(micro_batches):
            outputs: Any = self._model.empty_activations(min(self.layers), batch)
            for tensor in outputs:
                dist.recv(tensor, self._pipeline[self.stage - 1])
            with self._working():
                with_arguments = self._model.with_layer_arguments(batch)
                for layer in self.layers.values():
                    outputs = layer(outputs, with_arguments)
            if self.has_head:
                loss(outputs, micro_batch)
            else:
                for tensor in outputs:
                    dist.send(tensor.contiguous(), self._pipeline[self.stage + 1])
