"""Functions that `torch.compile` calls without looking inside.

They may loop over a micro-batch's rows, read from the host, or make a tensor that must not be kept for the backward
pass. None of that then shapes the compiled graph.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

BODIES: dict[str, Callable[..., Any]] = {}
"""By the name of the custom op, for those who count the kernels inside."""


def opaque(blank_result: Callable[..., Any]) -> Callable[[FunctionT], FunctionT]:
    """The function has no gradient of its own, and returns new tensors, laid out as those of `blank_result` are."""

    def decorate(function: FunctionT) -> FunctionT:
        name = f"lorapipe::{function.__name__.lstrip('_')}"
        operation = torch.library.custom_op(name, function, mutates_args=())
        operation.register_fake(blank_result)
        BODIES[name] = function

        @wraps(function)
        def call(*args: Any) -> Any:
            return (operation if torch.compiler.is_compiling() else function)(*args)

        return cast(FunctionT, call)

    return decorate
