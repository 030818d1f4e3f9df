"""Views of a module: shallow copies that share its weights, but have another adapter or other children.

Transformers' layers call their projections with the hidden states alone. A view is how the rest of a micro-batch
reaches them without being stored on a module, where another micro-batch or a recomputation would find it changed.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from peft.tuners.lora import LoraLayer
from torch import nn

from lorapipe.models.lora.experts import ExpertAdapters

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def with_adapter(module: ModuleT, adapter: str) -> ModuleT:
    """A view that applies this adapter wherever the module has one of that name."""
    if isinstance(module, LoraLayer | ExpertAdapters):
        # PEFT's own `set_adapter` would change which parameters train.
        return _view(module, _active_adapter=adapter)
    views = {
        name: view for name, child in module.named_children() if (view := with_adapter(child, adapter)) is not child
    }
    return _view(module, _modules=module._modules | views) if views else module


def with_wrapped(module: ModuleT, path: str, wrap: Callable[[nn.Module], nn.Module]) -> ModuleT:
    """A view that has `wrap(submodule)` in place of the submodule at this dotted path."""
    name, _, rest = path.partition(".")
    child = module.get_submodule(name)
    replacement = with_wrapped(child, rest, wrap) if rest else wrap(child)
    return _view(module, _modules=module._modules | {name: replacement})


def _view(module: ModuleT, **attributes: Any) -> ModuleT:
    # torch refuses `copy.copy` of a module with a parametrization.
    view = object.__new__(type(module))
    vars(view).update(vars(module), **attributes)
    return view
