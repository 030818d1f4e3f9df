"""`torch.compile` with the settings that all of our compiled code needs. Its private names are in this file alone."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from lorapipe.models.checks import passes_check

INDUCTOR_OPTIONS = {
    # Tuning by the clock would change the order of sums from one start to the next.
    "deterministic": True,
    # A model's own dropout draws the masks that the uncompiled layer draws, so that the two can be compared.
    "fallback_random": True,
    # Half precision is rounded where the uncompiled layer rounds it. Large biases would magnify the difference.
    "emulate_precision_casts": True,
    # Some of its rewrites are chosen by the clock too, and another adds a copy to each adapted matmul.
    "pattern_matcher": False,
}
_DYNAMO = {
    # All kinds of layer go through one function, each for training and for evals.
    "recompile_limit": 256,
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
}
_AUTOGRAD = {
    # A failure must show in the forward pass, where the plain path can still take over.
    "force_non_lazy_backward_lowering": True,
    # It would give recomputed dropout generators of its own, which a layer's seed does not reach.
    "graphsafe_rng_functionalization": False,
}


class CompilationError(Exception):
    """Nothing has run, so the plain path can take over."""


def compile_function(function: Callable[..., Any], backend: Any = "inductor") -> Callable[..., Any]:
    """As one graph, in which only the axes that `mark_dynamic` names may change in size."""
    from torch._dynamo import config as dynamo
    from torch._dynamo import exc
    from torch._functorch import config as autograd

    options: Any = INDUCTOR_OPTIONS if backend == "inductor" else None
    compiled = torch.compile(function, fullgraph=True, dynamic=False, backend=backend, options=options)

    def call(*args: Any) -> Any:
        with dynamo.patch(_DYNAMO), autograd.patch(_AUTOGRAD):
            try:
                return compiled(*args)
            except (exc.TorchDynamoException, exc.FailOnRecompileLimitHit) as failure:
                # torch's own message for a backend's failure names no cause.
                raise CompilationError(str(getattr(failure, "inner_exception", failure))) from failure

    return call


def compiler_works(device: torch.device) -> bool:
    """It needs a C compiler, and on a CPU one for C++."""
    values = torch.linspace(-1, 1, 9, device=device)
    return passes_check("torch.compile", lambda: [(compile_function(_squared)(values), _squared(values))], 1e-6)


def _squared(values: Tensor) -> Tensor:
    return values * values


def mark_dynamic(tensor: Tensor, axes: Iterable[int]) -> None:
    """An axis that turns out to be fixed by a weight's shape stays fixed."""
    torch._dynamo.maybe_mark_dynamic(tensor, list(axes))
