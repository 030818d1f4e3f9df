"""Which adapter a micro-batch runs with."""

from peft.tuners.lora import LoraLayer

from lorapipe.models.lora.experts import ExpertAdapters
from lorapipe.models.views import ModuleT, view


def with_adapter(module: ModuleT, adapter: str) -> ModuleT:
    """A view that applies this adapter wherever the module has one of that name."""
    if isinstance(module, LoraLayer | ExpertAdapters):
        # PEFT's own `set_adapter` would change which parameters train.
        return view(module, _active_adapter=adapter)
    views = {name: new for name, child in module.named_children() if (new := with_adapter(child, adapter)) is not child}
    return view(module, _modules=module._modules | views) if views else module
