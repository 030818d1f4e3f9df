"""The linear modules on which an adapter would never train.

A model may read such a module's weight without calling it, or use its output only to pick keys or experts.
"""

import torch

from lorapipe.models.proof.probe import Probe
from lorapipe.models.skeleton import is_linear
from lorapipe.models.wiring.tracing import sample_ids


def find_idle_linears(probe: Probe) -> frozenset[str]:
    """Adds a zero to each one's output, in training mode, and sees whether a gradient reaches it."""
    skeleton = probe.skeleton
    linears = [module for kind in set(probe.kinds) for module in skeleton.layers[kind].modules() if is_linear(module)]
    zeros = {module: torch.zeros((), requires_grad=True) for module in linears}
    hooks = [module.register_forward_hook(lambda called, _, output: output + zeros[called]) for module in linears]
    skeleton.layers.train()
    logits = probe.model_with(probe.run_layer)(sample_ids(skeleton, (1, 20)), use_cache=False, return_dict=True).logits
    skeleton.layers.eval()
    for hook in hooks:
        hook.remove()

    *gradients, _ = torch.autograd.grad(logits.sum(), [*zeros.values(), probe.embedding.weight], allow_unused=True)
    idle = {module for module, gradient in zip(zeros, gradients, strict=True) if gradient is None}
    return frozenset(
        f"{skeleton.layer_name(index)}.{path}"
        for index, kind in enumerate(probe.kinds)
        for path, module in skeleton.layers[kind].named_modules()
        # One of a list of experts may just not have been chosen.
        if module in idle and not any(key.isdigit() for key in path.split("."))
    )
