"""MLPs and norms on a slice of the tokens at a time, so that a long row's wide tensors are never whole."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import get_device_states, set_device_states

from lorapipe.core.token_batch import TokenBatch

LONG_BATCH = 16384
"""The most tokens of a micro-batch that is never sliced."""
SLICE_TOKENS = 4096


def is_sliced(batch: TokenBatch) -> bool:
    """Slices cost another forward pass, so a layer that is set to keep its activations is never sliced."""
    return batch.input_ids.numel() > LONG_BATCH and (batch.is_recomputed or not torch.is_grad_enabled())


class InSlices(nn.Module):
    """Around a module that treats each token alone. It keeps its inputs, and runs again in the backward pass."""

    def __init__(self, module: nn.Module, token_count: int) -> None:
        super().__init__()
        self.module, self._count = module, -(-token_count // SLICE_TOKENS)

    def __getattr__(self, name: str) -> Any:
        """A layer may read its norm's weight, or call a method of its experts."""
        return self._modules["module"] if name == "module" else getattr(self.module, name)

    def forward(self, *given: Tensor, **named: Tensor) -> Tensor:
        inputs = inspect.signature(self.module.forward).bind(*given, **named).args
        flat = [tensor.flatten(0, -2) for tensor in inputs]
        with torch.no_grad(), _same_dropout(flat[0].device):
            form = self.module(*(tensor[:1] for tensor in flat))
        trained = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        outputs = _Sliced.apply(self.module, self._count, form, len(flat), *flat, *trained)
        # As in `project`, it is filled only now, so that the layer's recomputation can stop before.
        with torch.no_grad():
            for out, *pieces in _slices(self._count, outputs.detach(), *flat):
                out.copy_(self.module(*pieces))
        return outputs.view(*inputs[0].shape[:-1], -1)


class _Sliced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, module: nn.Module, count: int, form: Tensor, input_count: int, *tensors: Tensor) -> Tensor:
        ctx.module, ctx.count, ctx.trained = module, count, tensors[input_count:]
        ctx.random_state = torch.get_rng_state(), *get_device_states(form)
        ctx.save_for_backward(*tensors[:input_count])
        return form.new_empty(len(tensors[0]), form.shape[1])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, needed = ctx.saved_tensors, ctx.needs_input_grad[4:]
        backs = {index: torch.empty_like(tensor) for index, tensor in enumerate(inputs) if needed[index]}
        totals = [torch.zeros_like(parameter) for parameter in ctx.trained]
        with _same_dropout(gradients[0].device):
            torch.set_rng_state(ctx.random_state[0])
            set_device_states(*ctx.random_state[1:])
            for gradient, *pieces in _slices(ctx.count, gradients[0], *inputs, *backs.values()):
                leaves = [
                    piece.detach().requires_grad_(index in backs) for index, piece in enumerate(pieces[: len(inputs)])
                ]
                with torch.enable_grad():
                    output = ctx.module(*leaves)
                wanted = [*(leaves[index] for index in backs), *ctx.trained]
                found = torch.autograd.grad(output, wanted, gradient, materialize_grads=True)
                for place, part in zip(pieces[len(inputs) :], found, strict=False):
                    place.copy_(part)
                for total, part in zip(totals, found[len(backs) :], strict=True):
                    total += part
        return None, None, None, None, *map(backs.get, range(len(inputs))), *totals


def _slices(count: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(tensor.chunk(count) for tensor in tensors), strict=True)


@contextmanager
def _same_dropout(device: torch.device) -> Iterator[None]:
    """What is drawn inside changes no later mask."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        yield
