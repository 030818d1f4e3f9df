"""Running one pipeline layer: with its own dropout seed, and with its activations kept, recomputed or offloaded."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from lorapipe.config import Config
from lorapipe.core.batch import DEFAULT_ADAPTER
from lorapipe.core.layout import Layout
from lorapipe.core.seeds import derive_seed
from lorapipe.core.stages import Activations, CompiledLayer
from lorapipe.core.token_batch import TokenBatch


@dataclass(frozen=True)
class LayerRunner:
    config: Config
    layout: Layout
    first_trainable_layer: int

    def __call__(self, layer: nn.Module, index: int, activations: Activations, batch: TokenBatch) -> Any:
        batch = batch._replace(is_recomputed=self._recomputes(index))

        def seeded(run: Callable[[Activations, TokenBatch], Any], *inputs: Tensor) -> Any:
            # The masks then depend on neither the layout nor a restart, and a recomputation draws the same ones.
            _generator(batch.device).manual_seed(derive_seed(self.config.seed, index, *batch.place))
            return run(inputs, batch)

        # Below the first layer that trains, compiled code would keep activations for a backward pass that never comes.
        with self._where_inputs_wait(activations, batch), self._grad_mode(index):
            if isinstance(layer, CompiledLayer) and (outputs := seeded(layer.run_compiled, *activations)):
                return outputs
            if not batch.is_recomputed:
                return seeded(layer, *activations)
            # The reentrant kind would give the first adapters no gradient, because their input needs none.
            return checkpoint(partial(seeded, layer), *activations, use_reentrant=False, preserve_rng_state=False)

    def compile_layers(self, stage: nn.Module) -> None:
        """Now, when all stages can do it at once. In the first step each would wait for the one before."""
        for layer in stage.modules():
            if isinstance(layer, CompiledLayer):
                with self._grad_mode(layer.index):
                    is_recomputed, window = self._recomputes(layer.index), self.config.attention_window(1)
                    layer.prepare(is_recomputed=is_recomputed, window=window, adapter=DEFAULT_ADAPTER)

    def _grad_mode(self, index: int) -> AbstractContextManager[Any]:
        return torch.no_grad() if index < self.first_trainable_layer else nullcontext()

    def _recomputes(self, index: int) -> bool:
        return torch.is_grad_enabled() and index >= self.first_trainable_layer and self.layout.recomputes(index)

    def _where_inputs_wait(self, activations: Activations, batch: TokenBatch) -> AbstractContextManager[Any]:
        if not batch.is_recomputed or self.config.activation_checkpointing not in ("cpu", "unsloth"):
            return nullcontext()
        # Compiled code also saves weights and rotary tables, which stay where they are.
        storages = WeakSet(tensor.untyped_storage() for tensor in activations)
        return saved_tensors_hooks(partial(_to_host, storages), _back_to_device)


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def _to_host(storages: WeakSet[torch.UntypedStorage], tensor: Tensor) -> tuple[Tensor, torch.device]:
    """Unlike torch's `save_on_cpu`, this does not make the host wait. The stream keeps the two copies in order."""
    if tensor.is_meta or tensor.untyped_storage() not in storages:
        return tensor.detach(), tensor.device
    on_host = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
    return on_host.copy_(tensor.detach(), non_blocking=True), tensor.device


def _back_to_device(saved: tuple[Tensor, torch.device]) -> Tensor:
    tensor, device = saved
    return tensor.to(device, non_blocking=True)
