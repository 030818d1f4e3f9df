"""From a stage's gradients to its new weights, in agreement with all other ranks."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lorapipe.config import Config
from lorapipe.core.layout import assign_parameters
from lorapipe.core.state import ParameterState
from lorapipe.distributed.ranks import Ranks
from lorapipe.engine.base import Update
from lorapipe.engine.optim import optimizers
from lorapipe.engine.optim.loss_scale import LossScale


class Updater:
    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        config: Config,
        ranks: Ranks,
        grid: Any,
        loss_scale: LossScale,
        device: torch.device,
    ) -> None:
        """`grid` is DeepSpeed's map of stages and replicas."""
        self._parameters, self._grid, self._device = parameters, grid, device
        self._clipping, self._loss_scale = config.gradient_clipping, loss_scale
        self._shards_state = config.zero_stage == 1 and grid.data_parallel_size > 1

        # Each parameter is one replica's to count and to save, and under ZeRO-1 to update.
        self._owner = assign_parameters({name: p.numel() for name, p in parameters.items()}, grid.data_parallel_size)
        held = ranks.gather((grid.stage_id, list(parameters)))
        earlier = {name for stage, names in held if stage < grid.stage_id for name in names}
        later = {name for stage, names in held if stage > grid.stage_id for name in names}
        kept = {name: p for name, p in parameters.items() if self._owner[name] == grid.data_parallel_id}
        self._own = {name: parameter for name, parameter in kept.items() if name not in earlier}
        self._tied = sorted(parameters.keys() & (earlier | later))
        self._tied_group = _outer_stages_group(grid) if any(ranks.gather(bool(self._tied))) else None
        self._updated = kept if self._shards_state else parameters
        self.optimizer = optimizers.make_optimizer(self._updated, config)

    def gradients(self) -> list[Tensor]:
        """Of every parameter. An expert that no token chose still decays, and another replica may have chosen it."""
        for parameter in self._parameters.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        return _gradients(self._parameters)

    @torch.no_grad()
    def step(self, lr: float, loss: Tensor | None) -> Update:
        """The `gradients` are already averaged over the replicas."""
        for name in self._tied:
            dist.all_reduce(self._parameters[name].grad, group=self._tied_group)

        scale = self._loss_scale.value
        grad_norm = self._norm(loss).item() / scale  # The host's first wait for the device in this step.
        is_finite = math.isfinite(grad_norm)
        if is_finite:
            factor = min(1.0, self._clipping / (grad_norm + 1e-6) if self._clipping else 1.0) / scale
            self._apply(lr, factor)
        for parameter in self._parameters.values():
            parameter.grad = None
        return Update(grad_norm if is_finite else None, self._loss_scale.after_step(is_finite))

    def _norm(self, loss: Tensor | None) -> Tensor:
        """Over all stages, with tied weights counted once. NaN if the loss is not finite."""
        gradients = _gradients(self._own)
        norms = list(torch._foreach_norm(gradients, dtype=torch.float32)) if gradients else []
        norms.append(torch.zeros((), device=self._device) if loss is None else 0 * loss.float())
        squared = torch.stack(norms).double().square().sum()
        dist.all_reduce(squared)
        return squared.sqrt()

    def _apply(self, lr: float, factor: float) -> None:
        if factor != 1 and self._updated:
            torch._foreach_mul_(_gradients(self._updated), factor)
        optimizers.set_lr(self.optimizer, lr)
        self.optimizer.step()
        if self._shards_state:
            for name, parameter in self._parameters.items():
                dist.broadcast(parameter.data, self._grid.dp_group[self._owner[name]], self._grid.dp_proc_group)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, parameter.detach().cpu()) for name, parameter in self._own.items())

    def parameter_states(self) -> Iterator[tuple[str, ParameterState]]:
        for name, weight in self.weights():
            yield name, ParameterState(weight, optimizers.read_state(self.optimizer, self._parameters[name]))

    @torch.no_grad()
    def load_parameter_states(self, read: Callable[[str], ParameterState]) -> None:
        for name, parameter in self._parameters.items():
            saved = read(name)
            parameter.copy_(saved.weight)
            if name in self._updated:
                optimizers.write_state(self.optimizer, parameter, saved.optimizer)


def _gradients(parameters: dict[str, nn.Parameter]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters.values() if parameter.grad is not None]


def _outer_stages_group(grid: Any) -> dist.ProcessGroup | None:
    """This replica's first and last stage, which hold the embedding and the head."""
    group, _ = dist.new_subgroups_by_enumeration([[pipe[0], pipe[-1]] for pipe in grid.pipe_groups])
    return group
