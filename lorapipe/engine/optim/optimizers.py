"""The optimizers, and each parameter's state in them as plain tensors."""

from collections import defaultdict
from typing import Any

import bitsandbytes as bnb
import optimi
import torch
from torch import Tensor, nn

from lorapipe.config import Config

_BITSANDBYTES = {
    "adamw8bit": bnb.optim.AdamW8bit,
    "paged_adamw": bnb.optim.PagedAdamW32bit,
    "paged_adamw8bit": bnb.optim.PagedAdamW8bit,
}


def make_optimizer(parameters: dict[str, nn.Parameter], config: Config) -> torch.optim.Optimizer:
    table = config.optimizer
    grouped: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in parameters.items():
        decays = parameter.ndim > 1 and not name.endswith("bias") and "norm." not in name
        is_faster = table.use_loraplus and ("lora_B" in name or "lora_embedding_B" in name)
        grouped[table.weight_decay * decays, table.loraplus_lr_ratio if is_faster else 1.0].append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": members, "weight_decay": decay, "lr_ratio": ratio} for (decay, ratio), members in grouped.items()
    ]
    settings: dict[str, Any] = {"lr": config.peak_lr, "betas": (table.beta1, table.beta2), "eps": table.eps}
    if not groups:  # A stage with nothing to train still has to show DeepSpeed an optimizer.
        return torch.optim.AdamW([{"params": [], "lr_ratio": 1.0}])
    if table.type == "adamw":
        return torch.optim.AdamW(groups, fused=True, **settings)
    if table.type == "adamw_kahan":
        is_half = next(iter(parameters.values())).dtype != torch.float32
        # Its Triton kernels need a compiler, and its batched ones a copy of all gradients.
        batched = not config.full_fine_tune
        return optimi.AdamW(groups, kahan_sum=table.kahan_sum and is_half, triton=False, foreach=batched, **settings)
    return _BITSANDBYTES[table.type](groups, **settings)


def set_lr(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group["lr_ratio"]


def read_state(optimizer: torch.optim.Optimizer, parameter: nn.Parameter) -> dict[str, Tensor]:
    state = dict(optimizer.state.get(parameter, {}))
    if state and isinstance(optimizer, optimi.AdamW):
        state["step"] = _group_of(optimizer, parameter)["step"]
    return {key: torch.as_tensor(value).detach().cpu() for key, value in state.items() if value is not None}


def write_state(optimizer: torch.optim.Optimizer, parameter: nn.Parameter, saved: dict[str, Tensor]) -> None:
    """`load_state_dict` would need all of it at once, and casts 8-bit state to the parameter's dtype."""
    if not saved:
        return
    saved, state, group = dict(saved), optimizer.state[parameter], _group_of(optimizer, parameter)
    step = saved.pop("step")
    if isinstance(optimizer, torch.optim.AdamW):
        state["step"] = step.to(parameter.device, torch.float32, copy=True)
        state.update({key: value.to(parameter, copy=True) for key, value in saved.items()})
    elif isinstance(optimizer, optimi.AdamW):
        group.update(setup=True, step=step.clone())
        state["kahan_comp"] = torch.zeros_like(parameter) if group["kahan_sum"] else None
        state.update({key: value.to(parameter, copy=True) for key, value in saved.items()})
    else:
        # bitsandbytes must allocate its own buffers, which may be paged.
        optimizer.init_state(group, parameter, 0, 0)  # type: ignore[attr-defined]
        state["step"] = int(step)
        for key, value in saved.items():
            state[key].copy_(value)


def _group_of(optimizer: torch.optim.Optimizer, parameter: nn.Parameter) -> dict[str, Any]:
    return next(group for group in optimizer.param_groups if any(member is parameter for member in group["params"]))
