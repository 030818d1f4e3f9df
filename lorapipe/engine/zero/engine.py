"""Training on DeepSpeed's plain engine: one stage, with gradients (ZeRO-2) and weights (ZeRO-3) sharded."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from torch import Tensor

from lorapipe.config import Config
from lorapipe.core.batch import MicroBatch
from lorapipe.core.layout import Layout, assign_parameters
from lorapipe.core.stages import LossFunction, StagedModel
from lorapipe.core.state import ParameterState
from lorapipe.distributed.ranks import Ranks
from lorapipe.engine.base import Engine, Update, loading_layers
from lorapipe.engine.layer_runner import LayerRunner
from lorapipe.engine.optim import optimizers
from lorapipe.engine.zero.layers import ZeroModule
from lorapipe.engine.zero.state import ShardedState

BUCKET_SIZE = 50_000_000
"""Elements that are sent at once. DeepSpeed's default takes a buffer of 2 GB."""
FEWEST_BUCKETS = 8
"""DeepSpeed holds a bucket twice, so a single one would cost more than sharding the gradients saves."""


def bucket_size(trained_elements: int) -> int:
    return min(BUCKET_SIZE, -(-trained_elements // FEWEST_BUCKETS))


class ZeroEngine(Engine):
    def __init__(
        self,
        model: StagedModel,
        layout: Layout,
        config: Config,
        ranks: Ranks,
        on_progress: Callable[[], None],
    ) -> None:
        super().__init__(model, layout, on_progress)
        self.stage, self.replica, self.replica_group = 0, ranks.rank, None
        self._shards_weights, self._caps_norms = config.zero_stage == 3, bool(config.scale_weight_norms)
        runner = LayerRunner(config, layout, model.first_trainable_layer)
        with loading_layers(model, layout) as (load_layer, self.layers):
            module = ZeroModule(model, load_layer, layout, runner, ranks, shards_weights=self._shards_weights)
        self.module = module
        self._parameters = model.trainable_parameters()
        sizes = {name: getattr(p, "ds_numel", p.numel()) for name, p in self._parameters.items()}
        self._own = {name for name, owner in assign_parameters(sizes, layout.replicas).items() if owner == self.replica}

        self._state = ShardedState(self._parameters, config)
        settings = _settings(config, bucket_size(sum(sizes.values())), module.decoder_layer_size)
        self._deepspeed, self._zero, *_ = deepspeed.initialize(
            model=module, optimizer=self._state.optimizer, config=settings
        )
        # Without this, ZeRO-2 applies a gradient that is not finite to bfloat16 weights.
        self._zero.check_grad_overflow = True
        self._state.allocate(self._zero)

    def train(self, micro_batches: Sequence[MicroBatch], loss: LossFunction, lr: float) -> Update:
        self.module.train()
        self._zero.override_loss_scale(self.loss_scale.value)
        for micro_batch, batch in self._begin_pass(micro_batches):
            with self._working():
                term = self._deepspeed(micro_batch, batch, loss)
                # DeepSpeed takes the mean over the replicas. It looks at gradients only, so a loss that is not finite
                # has to make them so.
                self._deepspeed.backward(term * (self.layout.replicas + 0 * term.detach()))
        optimizers.set_lr(self._state.optimizer, lr)
        self._deepspeed.step()
        is_finite = self._deepspeed.was_step_applied()
        self._state.updates += is_finite
        grad_norm = float(self._deepspeed.get_global_grad_norm()) if is_finite else None
        return Update(grad_norm, self.loss_scale.after_step(is_finite))

    @torch.no_grad()
    def infer(self, micro_batches: Sequence[MicroBatch], loss: LossFunction) -> None:
        self.module.eval()
        for micro_batch, batch in self._begin_pass(micro_batches):
            with self._working():
                self._deepspeed(micro_batch, batch, loss)
        self._deepspeed.empty_partition_cache()  # Of what was fetched ahead for a backward pass.

    @contextmanager
    def gathered_adapters(self) -> Iterator[None]:
        adapters = [parameter for name, parameter in self._parameters.items() if ".lora_" in name]
        with deepspeed.zero.GatheredParameters(adapters):
            before = {adapter: adapter.detach().clone() for adapter in adapters if self._caps_norms}
            yield
            for adapter, old in before.items():
                if not torch.equal(adapter, old):  # Writing the others would round away their float32 copies.
                    self._state.write_weight(adapter, adapter.detach())

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self._parameters.items():
            weight = self._state.read_weight(parameter)
            if name in self._own:
                yield name, weight.to("cpu", parameter.dtype)

    def parameter_states(self) -> Iterator[tuple[str, ParameterState]]:
        for name, parameter in self._parameters.items():
            state = self._state.read(parameter)
            if name in self._own:
                yield name, ParameterState(state.weight.cpu(), {key: t.cpu() for key, t in state.optimizer.items()})

    def load_parameter_states(self, read: Callable[[str], ParameterState]) -> None:
        for name, parameter in self._parameters.items():
            self._state.write(parameter, read(name))


def _settings(config: Config, bucket_elements: int, layer_size: int) -> dict[str, Any]:
    """There is no `bf16` or `fp16` block, which would cast the adapters. Gradients are summed in float32."""
    return {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": config.gradient_clipping,
        "zero_allow_untested_optimizer": True,
        "timers": {"throughput": {"enabled": False}},
        "zero_optimization": {
            "stage": config.zero_stage,
            "overlap_comm": False,
            "reduce_bucket_size": bucket_elements,
            "allgather_bucket_size": BUCKET_SIZE,
            # Only the layer that runs, and the one that is needed next, are whole.
            "stage3_prefetch_bucket_size": layer_size,
            "stage3_max_live_parameters": 2 * layer_size,
            "stage3_max_reuse_distance": 0,
            "stage3_param_persistence_threshold": 0,
        },
    }
