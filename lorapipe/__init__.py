"""Pipeline-parallel fine-tuning. Each public name is imported on first use, so that `import lorapipe` is instant."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lorapipe.api import generate, train
    from lorapipe.config import load_config
    from lorapipe.errors import UserError
    from lorapipe.merge import merge_adapter
    from lorapipe.models import CausalLMPipe
    from lorapipe.objectives import Objective

__version__ = "0.2.0"
__all__ = ["CausalLMPipe", "Objective", "UserError", "generate", "load_config", "merge_adapter", "train"]

_MODULES = {
    "CausalLMPipe": "models",
    "Objective": "objectives",
    "UserError": "errors",
    "generate": "api",
    "load_config": "config",
    "merge_adapter": "merge",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'lorapipe' has no attribute '{name}'")
    return getattr(import_module(f"lorapipe.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
