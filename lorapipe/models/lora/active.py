"""Which adapter a micro-batch runs with, and the seeds of its dropout."""

from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from peft.tuners.lora import LoraLayer

from lorapipe.core.seeds import derive_seed
from lorapipe.models.lora.experts import ExpertAdapters
from lorapipe.models.views import ModuleT, view


def with_adapter(module: ModuleT, adapter: str) -> ModuleT:
    """A view that applies this adapter wherever the module has one of that name."""
    # PEFT's own `set_adapter` would change which parameters train.
    return _with_each(module, lambda: {"_active_adapter": adapter})


def with_dropout_seeds(module: ModuleT, seed: int) -> ModuleT:
    """A view whose masks do not depend on the order in which they are drawn."""
    numbers = count()
    return _with_each(module, lambda: {"dropout_seed": torch.tensor(derive_seed(seed, next(numbers)))})


def _with_each(module: ModuleT, attributes: Callable[[], dict[str, Any]]) -> ModuleT:
    if isinstance(module, LoraLayer | ExpertAdapters):
        return view(module, **attributes())
    views = {
        name: new for name, child in module.named_children() if (new := _with_each(child, attributes)) is not child
    }
    return view(module, _modules=module._modules | views) if views else module
