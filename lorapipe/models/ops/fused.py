"""Stand-ins for Transformers' norms and gated MLPs that compute the same, and keep less for the backward pass."""

import inspect
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint
from transformers.activations import SiLUActivation

from lorapipe.models.checks import output_and_gradients, passes_check, random_tensors
from lorapipe.models.views import view, with_replaced

Gate = Callable[[Tensor, Tensor], Tensor]


class GatedMlp(nn.Module):
    """Keeps two of the four wide tensors, and makes the other two again when they are needed.

    That repeats no large matmul, since a recomputation stops once `down_proj` has saved its input.
    """

    def __init__(self, mlp: Any, fused_swiglu: Gate | None, has_dropout: bool) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = mlp.gate_proj, mlp.up_proj, mlp.down_proj
        self.act_fn = mlp.act_fn
        self._fused = fused_swiglu if isinstance(mlp.act_fn, SiLUActivation | nn.SiLU) else None
        self._has_dropout = has_dropout

    def forward(self, hidden: Tensor) -> Tensor:
        gate, up = self.gate_proj(hidden), self.up_proj(hidden)
        if not torch.is_grad_enabled():
            return self._down(gate, up)
        return checkpoint(self._down, gate, up, use_reentrant=False, preserve_rng_state=self._has_dropout)

    def _down(self, gate: Tensor, up: Tensor) -> Tensor:
        is_fused = not torch.compiler.is_compiling()
        return self.down_proj(self._fused(gate, up) if self._fused and is_fused else self.act_fn(gate) * up)


def is_gated_mlp(module: Any) -> bool:
    """By what it computes, also on values large enough for a clamp to bite."""
    children = {name for name, _ in module.named_children()}
    if children != {"gate_proj", "up_proj", "down_proj", "act_fn"} or not _takes_one_input(module):
        return False
    own_tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    if own_tensors or module.act_fn.state_dict():
        return False
    projections = {"gate_proj": torch.neg, "up_proj": lambda inputs: inputs.roll(5), "down_proj": torch.clone}
    stripped = with_replaced(module, {name: view(getattr(module, name), forward=f) for name, f in projections.items()})
    inputs = torch.linspace(-5, 5, 64).pow(3).view(1, 2, 32)
    return torch.allclose(stripped(inputs), module.act_fn(-inputs) * inputs.roll(5))


def fuse_norms(layer: nn.Module, dtype: torch.dtype) -> None:
    """torch's RMSNorm is one kernel on a GPU, and keeps no float32 copy of its input."""
    for name, module in list(layer.named_modules()):
        if _is_plain_rms_norm(module) and module.weight.dtype == dtype:
            fused = nn.RMSNorm(module.weight.shape, module.variance_epsilon, device="meta")
            fused.weight = module.weight
            layer.set_submodule(name, fused)


def _is_plain_rms_norm(module: Any) -> bool:
    """By what it computes: under this name some families add one to the weight."""
    is_candidate = type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon")
    if not is_candidate or list(module.state_dict()) != ["weight"] or not _takes_one_input(module):
        return False
    inputs, weight = torch.linspace(-1, 2, 2 * module.weight.numel()).view(2, *module.weight.shape)
    own = functional_call(module, {"weight": weight}, inputs)
    return torch.allclose(own, F.rms_norm(inputs, weight.shape, weight, module.variance_epsilon))


def is_token_norm(module: Any) -> bool:
    """Whether it normalizes each vector of its input's last axis alone."""
    is_named = type(module).__name__.endswith(("RMSNorm", "LayerNorm")) and _takes_one_input(module)
    if not is_named or [*module.buffers()] or {each.ndim for each in module.parameters()} != {1}:
        return False
    width = len(next(module.parameters()))
    weights = {name: torch.ones(len(each)) for name, each in module.named_parameters()}
    inputs = torch.linspace(-1, 2, 3 * width).square().view(3, width)
    together, alone = (functional_call(module, weights, each)[-1] for each in (inputs, inputs[2:]))
    return torch.allclose(together, alone, atol=1e-6)


def _takes_one_input(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def choose_swiglu(device: torch.device, dtype: torch.dtype) -> Gate | None:
    """Liger's kernel, where it is installed."""
    if device.type != "cuda" or find_spec("liger_kernel") is None:
        return None
    return checked_swiglu(_liger_swiglu, device, dtype)


def _liger_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return LigerSiLUMulFunction.apply(gate, up)


def checked_swiglu(fused: Gate, device: torch.device, dtype: torch.dtype) -> Gate | None:
    """`fused`, if its output and gradients are the plain path's on this GPU."""

    def run_both() -> Iterator[tuple[Tensor, Tensor]]:
        inputs = random_tensors([(1, 37, 200)] * 2, device, dtype)
        expected = output_and_gradients(lambda gate, up: F.silu(gate) * up, [each.float() for each in inputs])
        yield from zip(output_and_gradients(fused, inputs), expected, strict=True)

    return fused if passes_check("Liger's SwiGLU", run_both, 0.02) else None
