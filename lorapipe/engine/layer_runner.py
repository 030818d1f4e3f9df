"""Running one pipeline layer: with its own dropout seed, and with its activations kept, recomputed or offloaded."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from lorapipe.config import Config
from lorapipe.core.layout import Layout
from lorapipe.core.seeds import derive_seed
from lorapipe.core.stages import Activations
from lorapipe.core.token_batch import TokenBatch


@dataclass(frozen=True)
class LayerRunner:
    config: Config
    layout: Layout
    first_trainable_layer: int

    def __call__(self, layer: nn.Module, index: int, activations: Activations, batch: TokenBatch) -> Any:
        def forward(*inputs: Tensor) -> Any:
            # The masks then depend on neither the layout nor a restart, and a recomputation draws the same ones.
            _generator(batch.device).manual_seed(derive_seed(self.config.seed, index, *batch.place))
            return layer(inputs, batch)

        if not (torch.is_grad_enabled() and index >= self.first_trainable_layer and self.layout.recomputes(index)):
            return forward(*activations)
        # The reentrant kind would give the first adapters no gradient, because their input needs none.
        with self._where_inputs_wait():
            return checkpoint(forward, *activations, use_reentrant=False, preserve_rng_state=False)

    def _where_inputs_wait(self) -> AbstractContextManager[Any]:
        on_host = self.config.activation_checkpointing in ("cpu", "unsloth")
        return saved_tensors_hooks(_to_host, _back_to_device) if on_host else nullcontext()


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def _to_host(tensor: Tensor) -> tuple[Tensor, torch.device]:
    """Unlike torch's `save_on_cpu`, this does not make the host wait. The stream keeps the two copies in order."""
    if tensor.is_meta:
        return tensor.detach(), tensor.device
    on_host = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
    return on_host.copy_(tensor.detach(), non_blocking=True), tensor.device


def _back_to_device(saved: tuple[Tensor, torch.device]) -> Tensor:
    tensor, device = saved
    return tensor.to(device, non_blocking=True)
