"""Views of a module: shallow copies that share its weights, but have another adapter or other children.

Transformers' layers call their projections with the hidden states alone. A view is how the rest of a micro-batch
reaches them without being stored on a module, where another micro-batch or a recomputation would find it changed.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def view(module: ModuleT, **attributes: Any) -> ModuleT:
    # torch refuses `copy.copy` of a module with a parametrization.
    copied = object.__new__(type(module))
    vars(copied).update(vars(module), **attributes)
    return copied


def deep_view(module: ModuleT) -> ModuleT:
    """A view whose submodules, tensors and hooks can be replaced in place, at any depth."""
    own = {name: value.copy() for name, value in vars(module).items() if isinstance(value, dict | set)}
    own["_modules"] = {name: None if child is None else deep_view(child) for name, child in module._modules.items()}
    return view(module, **own)


def with_wrapped(module: ModuleT, path: str, wrap: Callable[[nn.Module], nn.Module]) -> ModuleT:
    """A view that has `wrap(submodule)` in place of the submodule at this dotted path."""
    return with_replaced(module, {path: wrap(module.get_submodule(path))})


def with_replaced(module: ModuleT, replacements: Mapping[str, nn.Module | Tensor]) -> ModuleT:
    """A view that has these submodules, parameters and buffers, by dotted path."""
    for path, replacement in replacements.items():
        name, _, rest = path.partition(".")
        new = with_replaced(module.get_submodule(name), {rest: replacement}) if rest else replacement
        registry = next(each for each in ("_modules", "_parameters", "_buffers") if name in vars(module)[each])
        module = view(module, **{registry: vars(module)[registry] | {name: new}})
    return module
