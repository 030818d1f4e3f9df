"""What the engine needs from a model, and from the trainer, to run micro-batches through the stages."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from lorapipe.core.batch import MicroBatch
from lorapipe.core.token_batch import TokenBatch

Activations = tuple[Tensor, ...]
"""What passes between layers: the hidden states, any other tensors that later layers read, and the routers' sums."""


class Predictions(NamedTuple):
    """What the head makes of a micro-batch."""

    log_probs: Tensor
    """[tokens]: of each trained token."""
    statistics: Tensor | None
    """[tokens, 4], if the micro-batch wants them."""
    balancing_losses: tuple[Tensor, Tensor] | None
    """Of a mixture of experts: pooled over all routers, and the mean of each router's own."""


LossFunction = Callable[[Predictions, MicroBatch], Tensor]
"""A micro-batch's term of the step's loss, which is the plain sum of the terms over all replicas."""


class CompiledLayer(nn.Module, ABC):
    """A pipeline layer that has a compiled form beside its plain `forward`."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    @abstractmethod
    def prepare(self, *, is_recomputed: bool, window: int | None, adapter: str) -> bool:
        """Compile and check it for such micro-batches, unless that is done, and say whether it passed."""

    @abstractmethod
    def run_compiled(self, activations: Activations, batch: TokenBatch) -> Activations | None:
        """It does its own recomputation. None if the plain form has to take this micro-batch."""


class StagedModel(Protocol):
    """Its pipeline layers are the embedding, the decoder layers and the head. Each is `layer(activations, batch)`."""

    device: torch.device
    dtype: torch.dtype

    def build_layer(self, index: int) -> nn.Module:
        """Loads that pipeline layer's weights, and no others."""

    @property
    def first_trainable_layer(self) -> int:
        """No gradient is needed below this pipeline layer."""

    def trainable_parameters(self) -> dict[str, nn.Parameter]:
        """Those of the layers built so far, by Hugging Face name."""

    def collate(self, micro_batch: MicroBatch) -> TokenBatch:
        """Packed or padded, as this model allows."""

    def with_layer_arguments(self, batch: TokenBatch) -> TokenBatch:
        """Rotary tables and masks are large, so a batch gets them only when its forward pass begins."""

    def empty_activations(self, index: int, batch: TokenBatch) -> Activations:
        """Tensors of the shapes and dtypes that this pipeline layer is handed for this micro-batch."""
