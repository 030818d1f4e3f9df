"""ZeRO's flat float32 shards of weights and moments, read and written as whole tensors by parameter."""

from typing import Any

import optimi
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed import utils as zero
from torch import Tensor, nn

from lorapipe.config import Config
from lorapipe.core.state import ParameterState
from lorapipe.engine.deepspeed_subclasses import link_optimizer_state
from lorapipe.engine.optim import optimizers

MOMENTS = ("exp_avg", "exp_avg_sq")


class ShardedState:
    """Reading is collective, and writing is not."""

    def __init__(self, parameters: dict[str, nn.Parameter], config: Config) -> None:
        # The optimizer is set up for the float32 copies that it will step. A sharded parameter has no shape.
        copies = {
            name: nn.Parameter(torch.empty(getattr(parameter, "ds_shape", parameter.shape), device="meta"))
            for name, parameter in parameters.items()
        }
        self.optimizer = optimizers.make_optimizer(copies, config)
        originals = dict(zip(copies.values(), parameters.values(), strict=True))
        for group in self.optimizer.param_groups:
            group.update(params=[originals[copy] for copy in group["params"]], foreach=False)
        self.optimizer.register_step_pre_hook(self._set_step_counts)
        self.updates = 0

    def allocate(self, zero_optimizer: Any) -> None:
        """Make the moments now, so that a checkpoint can be loaded into them."""
        self._flat_shards = getattr(zero_optimizer, "fp32_partitioned_groups_flat", None) or [
            group["params"][0] for group in self.optimizer.param_groups
        ]
        for shard in self._flat_shards:
            self.optimizer.state[shard] = {key: torch.zeros_like(shard) for key in MOMENTS}
        link_optimizer_state(zero_optimizer)

    def _set_step_counts(self, *_: Any) -> None:
        """ZeRO-3 calls the optimizer once for each shard, and optimi would count every call as an update."""
        if isinstance(self.optimizer, optimi.AdamW):
            for group in self.optimizer.param_groups:
                group.update(setup=True, step=torch.tensor(self.updates, dtype=torch.int32))
            for shard in self._flat_shards:
                self.optimizer.state[shard]["kahan_comp"] = None
        else:
            for shard in self._flat_shards:
                self.optimizer.state[shard]["step"] = shard.new_full((), self.updates)

    def read_weight(self, parameter: nn.Parameter) -> Tensor:
        return zero.safe_get_full_fp32_param(parameter).detach()

    def read(self, parameter: nn.Parameter) -> ParameterState:
        if not self.updates:
            return ParameterState(self.read_weight(parameter), {})
        moments = {key: zero.safe_get_full_optimizer_state(parameter, key) for key in MOMENTS}
        step = torch.tensor(self.updates, dtype=torch.int32)
        return ParameterState(self.read_weight(parameter), {**moments, "step": step})

    def write(self, parameter: nn.Parameter, saved: ParameterState) -> None:
        # What Kahan summation has kept aside fits into float32.
        self.write_weight(parameter, saved.weight.float() + saved.optimizer.get("kahan_comp", 0.0))
        if not saved.optimizer:
            return
        self.updates = int(saved.optimizer["step"])
        for key in MOMENTS:
            if _is_sharded(parameter):
                zero.safe_set_local_optimizer_state(parameter, _own_shard(saved.optimizer[key]), key)
            else:
                zero.safe_set_full_optimizer_state(parameter, saved.optimizer[key], key)

    def write_weight(self, parameter: Any, weight: Tensor) -> None:
        """Both the copy that the optimizer steps and the one that the layers compute with."""
        if _is_sharded(parameter):
            shard = _own_shard(weight)
            zero.safe_set_local_fp32_param(parameter, shard)
            parameter.ds_tensor.data.copy_(shard)
        else:
            zero.safe_set_full_fp32_param(parameter, weight)
            parameter.data.copy_(weight)


def _is_sharded(parameter: nn.Parameter) -> bool:
    return hasattr(parameter, "ds_tensor")


def _own_shard(whole: Tensor) -> Tensor:
    """DeepSpeed's setters of whole tensors fail on a size that the ranks do not divide."""
    ranks = dist.get_world_size()
    return F.pad(whole.flatten(), (0, -whole.numel() % ranks)).view(ranks, -1)[dist.get_rank()]
