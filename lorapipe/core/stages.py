"""What the engine needs from a model, and from the trainer, to run micro-batches through the stages."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lorapipe.core.batch import MicroBatch
from lorapipe.core.token_batch import TokenBatch

Activations = tuple[Tensor, ...]
"""What passes between layers: the hidden states, then any small sums that a model keeps along the way."""


class StagedModel(Protocol):
    """The embedding, the decoder layers and the head, each called as `layer(activations, batch)`."""

    device: torch.device
    dtype: torch.dtype

    def layer_specs(self) -> list[Any]:
        """DeepSpeed `LayerSpec`s. Building one loads that layer's weights, and no others."""

    @property
    def first_trainable_layer(self) -> int:
        """An index into the specs. No gradient is needed below it."""

    def trainable_parameters(self) -> dict[str, nn.Parameter]:
        """Those of the layers built so far, by Hugging Face name."""

    def empty_activations(self, batch: TokenBatch) -> Activations:
        """Tensors of the shapes and dtypes that pass between layers for this micro-batch."""


class Pass(Protocol):
    """Some micro-batches, and what to make of the head's output on each."""

    @property
    def micro_batches(self) -> Sequence[MicroBatch]:
        """Those of all replicas."""

    def collate(self, micro_batch: MicroBatch) -> TokenBatch: ...

    def loss(self, predictions: Any, batch: TokenBatch) -> Tensor:
        """This micro-batch's term of the loss, which is the plain sum of the terms over all replicas."""
