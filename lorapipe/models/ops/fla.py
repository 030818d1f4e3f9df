"""flash-linear-attention's kernel for a model's recurrent layers, if it is installed and passes its check."""

import logging
import pkgutil
from functools import partial
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from lorapipe.models.ops.recurrent import Kernel, delta_rule_of, rerouted
from lorapipe.models.skeleton import Skeleton

logger = logging.getLogger(__name__)

_PACKED_LENGTHS = (70, 1, 3, 133, 9, 40)
"""Rows that end inside the kernel's chunks of 64 tokens, and rows that span several."""
_PADDED_LENGTHS = (133, 133)
_HALF_TOLERANCE, _FULL_TOLERANCE = 4 * torch.finfo(torch.bfloat16).eps, 1e-4
_RESULTS = ("output", *(f"gradient of the {name}" for name in ("queries", "keys", "values", "decays", "step sizes")))


def is_installed() -> bool:
    return find_spec("fla") is not None


def choose_kernel(skeleton: Skeleton, device: torch.device, *, has_triton: bool, is_packed: bool) -> Kernel | None:
    """None stands for the plain path. The skeleton must not have adapters yet."""
    rules = {module: rule for module in skeleton.layers.modules() if (rule := delta_rule_of(module))}
    if not rules or not has_triton or device.type == "meta":
        return None
    if not is_installed():
        logger.warning(
            "This model's recurrent layers are much slower and take more memory without flash-linear-attention. "
            "Install it with: pip install flash-linear-attention"
        )
        return None
    kinds = {tuple(each.shape for each in module.parameters()): module for module in rules}
    try:
        (rule,) = set(rules.values())
        kernel = pkgutil.resolve_name(rule.fla_name)
        for module in kinds.values():
            call = _call_of(module, skeleton.decoder.config.hidden_size, skeleton.model.dtype)
            _check(kernel, rule.plain, *call, device, is_packed)
    except Exception as failure:  # Triton compiles on first use, and fails in many ways without a compiler.
        logger.warning(
            "Not using flash-linear-attention, which failed its check on this GPU: %s. The recurrent layers run in "
            "plain PyTorch, which is much slower and takes more memory.",
            failure,
        )
        return None
    return kernel


def _call_of(module: nn.Module, width: int, dtype: torch.dtype) -> tuple[list[Tensor], dict[str, Any]]:
    """The tensors and options that the module hands to its kernel, from a call on the meta device."""
    calls = []

    def record(*tensors: Tensor, g: Tensor, beta: Tensor, cu_seqlens: None, cu_seqlens_cpu: None, **rest: Any) -> Any:
        calls.append(([*tensors, g, beta], rest))
        return tensors[2], None

    rerouted(module)(torch.empty(1, 2, width, dtype=dtype, device="meta"), delta_kernel=record)
    return calls[0]


@torch.enable_grad()
def _check(
    kernel: Kernel, plain: Kernel, forms: list[Tensor], options: dict[str, Any], device: torch.device, is_packed: bool
) -> None:
    """Raises unless the kernel's output and gradients are those of the plain rule, row by row in float32."""
    lengths = _PACKED_LENGTHS if is_packed else _PADDED_LENGTHS
    generator = torch.Generator().manual_seed(0)
    query, key, value, decay, beta, upstream = (
        torch.randn(1, sum(lengths), *form.shape[2:], generator=generator) for form in (*forms, forms[2])
    )
    # The state must last, or a leak from one row into the next would not show.
    values = query, key, value, -0.1 * decay.sigmoid(), beta.sigmoid()
    inputs = [tensor.to(device, form.dtype).requires_grad_() for tensor, form in zip(values, forms, strict=True)]

    def run(rule: Kernel, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        return rule(query, key, value, g=decay, beta=beta, **options)[0].flatten(0, 1)

    def results(output: Tensor) -> list[Tensor]:
        gradients = torch.autograd.grad(output, inputs, upstream[0].to(device, forms[2].dtype).to(output.dtype))
        return [tensor.float() for tensor in (output.detach(), *gradients)]

    rows = zip(*(tensor.float().split(lengths, dim=1) for tensor in inputs), strict=True)
    expected = results(torch.cat([run(plain, *row) for row in rows]))
    if is_packed:
        bounds = torch.tensor([0, *accumulate(lengths)])
        output = run(partial(kernel, cu_seqlens=bounds.to(device, torch.int32), cu_seqlens_cpu=bounds), *inputs)
    else:
        output = run(kernel, *(tensor[0].unflatten(0, (len(lengths), -1)) for tensor in inputs))
    tolerance = _FULL_TOLERANCE if forms[2].dtype == torch.float32 else _HALF_TOLERANCE
    for name, found, wanted in zip(_RESULTS, results(output), expected, strict=True):
        if not (error := (found - wanted).norm() / wanted.norm()) <= tolerance:
            raise ArithmeticError(f"its {name} has a relative error of {error:.2g}")
