"""Transformers' delta-rule layers, with a kernel of our choice, and with packed rows kept apart.

Transformers binds flash-linear-attention when a model's file is imported, and has no argument to turn it off. Its plain
code refuses row boundaries. So such a module becomes a view that runs the same code with two functions of ours.
"""

import inspect
import sys
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lorapipe.core.token_batch import TokenBatch
from lorapipe.models.views import view

Kernel = Callable[..., tuple[Tensor, Tensor | None]]
"""With the arguments of flash-linear-attention's chunked rules. It returns the output and the last state."""

_FLA_NAMES = {
    "torch_chunk_gated_delta_rule": "fla.ops.gated_delta_rule:chunk_gated_delta_rule",
    "chunk_kimi_delta_attention": "fla.ops.kda:chunk_kda",
}
"""By Transformers' name for the rule."""
_CONVOLUTION, _CACHED_CONVOLUTION = "causal_conv1d_fn", "causal_conv1d_forward"
_FORGETTING = -30.0
"""A log decay that leaves 1e-13 of the state. A larger one would cost precision, since the decays are summed."""


class DeltaRule(NamedTuple):
    plain: Kernel
    fla_name: str


def delta_rule_of(module: nn.Module) -> DeltaRule | None:
    """The rule that the module's own methods call."""
    kind = type(module)
    name = next((name for name in _FLA_NAMES if _methods_naming(kind, name)), None)
    return DeltaRule(_undecorated(_globals_of(kind)[name]), _FLA_NAMES[name]) if name else None


def is_recurrent(layer: nn.Module) -> bool:
    return any(map(delta_rule_of, layer.modules()))


def reroute(layer: nn.Module) -> None:
    """Make a decoder layer heed `layer_arguments`. It is changed in place."""
    if is_recurrent(layer):
        for name, module in list(layer.named_modules()):
            if _methods_naming(type(module), *_FLA_NAMES, _CONVOLUTION, _CACHED_CONVOLUTION):
                layer.set_submodule(name, rerouted(module))


def rerouted(module: nn.Module) -> nn.Module:
    copied = view(module)
    stock: type = type(module)
    copied.__class__ = _rerouted_class(stock)
    return copied


def layer_arguments(batch: TokenBatch, kernel: Kernel | None, *, is_packed: bool) -> dict[str, Any]:
    """A recurrent layer's further arguments, which Transformers hands down to the rule and the convolution."""
    if not is_packed:
        return {"delta_kernel": kernel}
    lengths = batch.spans.query_lengths
    return {
        "delta_kernel": kernel,
        "row_starts": batch.position_ids[0] == 0,
        "row_bounds": batch.spans.query_bounds,
        "host_row_bounds": nn.functional.pad(lengths.cumsum(0), (1, 0)),
    }


# The plain rule loops over chunks of tokens, so it would be compiled again for each length.
@torch.compiler.disable
def _run_rule(
    plain: Kernel,
    query: Tensor,  # [rows, tokens, key heads, key size]
    key: Tensor,
    value: Tensor,  # [rows, tokens, value heads, value size]
    *,
    g: Tensor,  # The log decay: [rows, tokens, value heads], or with a further axis of the key size.
    beta: Tensor,
    delta_kernel: Kernel | None = None,
    row_starts: Tensor | None = None,
    row_bounds: Tensor | None = None,
    host_row_bounds: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    options = {name: others[name] for name in others.keys() & inspect.signature(plain).parameters}
    if delta_kernel:
        # With the bounds on the host as well, the kernel does not wait for the device to count its chunks.
        bounds = {"cu_seqlens": row_bounds, "cu_seqlens_cpu": host_row_bounds}
        return delta_kernel(query, key, value, g=g, beta=beta, **options, **bounds)
    if row_starts is not None:
        # A row begins with an empty state, so its first decay has no other effect than to forget the row before.
        g = g.masked_fill(row_starts.view(-1, *[1] * (g.ndim - 2)), _FORGETTING)
    return plain(query, key, value, g=g, beta=beta, **options)


def _convolve(
    plain: Callable[..., Tensor],
    hidden: Tensor,  # [rows, channels, tokens]
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    dilation: int = 1,
    row_starts: Tensor | None = None,
    row_bounds: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """Packed rows are moved apart, by as many zeros as the convolution looks back."""
    convolve = partial(plain, weight=weight, bias=bias, activation=activation, dilation=dilation)
    if row_starts is None or row_bounds is None or len(row_bounds) == 2:
        return convolve(hidden)
    gap = (weight.shape[-1] - 1) * dilation
    places = (1 + gap * row_starts).cumsum(0) - 1
    spread = hidden.new_zeros(*hidden.shape[:2], len(places) + gap * (len(row_bounds) - 1))
    spread[:, :, places] = hidden
    return convolve(spread).index_select(2, places)


@cache
def _rerouted_class(stock: type) -> type:
    """A subclass with the same methods, which look their functions up in a copy of their file's globals."""
    scope = dict(_globals_of(stock))
    del scope["__name__"]  # With it, torch.compile would read the file's own globals.
    for name in _FLA_NAMES.keys() & scope:
        scope[name] = partial(_run_rule, _undecorated(scope[name]))
    scope[_CONVOLUTION] = partial(_convolve, _undecorated(scope[_CONVOLUTION]))
    scope[_CACHED_CONVOLUTION] = _in_scope(_undecorated(scope[_CACHED_CONVOLUTION]), scope)
    methods = _methods_naming(stock, *_FLA_NAMES, _CONVOLUTION, _CACHED_CONVOLUTION)
    return type(stock.__name__, (stock,), {name: _in_scope(method, scope) for name, method in methods.items()})


def _methods_naming(kind: type, *names: str) -> dict[str, Any]:
    methods = {name: inspect.unwrap(each) for name, each in vars(kind).items() if inspect.isfunction(each)}
    codes = {name: each.__code__ for name, each in methods.items() if inspect.isfunction(each)}
    return {name: methods[name] for name, code in codes.items() if {*names} & {*code.co_names}}


def _globals_of(kind: type) -> dict[str, Any]:
    return vars(sys.modules[kind.__module__])


def _in_scope(function: Any, scope: dict[str, Any]) -> FunctionType:
    copied = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copied.__kwdefaults__ = function.__kwdefaults__
    return copied


def _undecorated(function: Any) -> Any:
    """The plain PyTorch function. Where the `kernels` package is installed, a module stands in its place."""
    if isinstance(function, nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)
