"""A frozen matrix and its LoRA as one operation, whatever form the matrix is stored in."""

import copy
from typing import Any, NamedTuple

import torch
from peft import LoraConfig
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lorapipe.models.lora.dropout import dropout_mask, with_dropout
from lorapipe.models.quantization.fp8_matmul import Fp8Operand, fp8_matmul, in_evals
from lorapipe.models.quantization.frozen import FrozenWeight, PlainWeight
from lorapipe.models.quantization.frozen_matmul import frozen_matmul


class LowRank(NamedTuple):
    down: Tensor
    """PEFT's A, [rank, inputs]."""
    up: Tensor
    """PEFT's B, [outputs, rank]."""
    scale: float
    dropout: float = 0.0
    seed: Tensor | None = None
    """Of its dropout, in a compiled layer."""


def project(inputs: Tensor, weight: FrozenWeight, adapter: LowRank | None = None) -> Tensor:
    """`inputs @ (weight + scale * up @ down).T`, with dropout on the adapter's inputs."""
    flat = inputs.flatten(0, -2)
    if torch.compiler.is_compiling() or isinstance(weight, Fp8Operand) or (adapter and adapter.seed is not None):
        return _composed(flat, weight, adapter).view(*inputs.shape[:-1], weight.shape[0])
    if not torch.is_grad_enabled() and not (adapter and adapter.dropout):
        return _without_graph(flat, weight, adapter).view(*inputs.shape[:-1], weight.shape[0])
    if adapter is None:
        out = _Frozen.apply(flat, weight)
    else:
        down, up = adapter.down.to(flat.dtype), adapter.up.to(flat.dtype)
        out, bottleneck = _FrozenWithLora.apply(flat, weight, down, up, adapter.scale, adapter.dropout)
    # The output is filled only now that all is saved for the backward pass. A recomputation stops at the last save,
    # and so skips the layer's last and largest matmul.
    with torch.no_grad():
        result = out.detach()
        weight.multiply(flat.detach(), out=result)
        if adapter is not None:
            result.addmm_(bottleneck, up.mT)
    return out.view(*inputs.shape[:-1], out.shape[-1])


def _without_graph(inputs: Tensor, weight: FrozenWeight, adapter: LowRank | None) -> Tensor:
    """The same operations, and so the same bits. Decoding would feel the cost of autograd's calls."""
    weight.multiply(inputs, out := inputs.new_empty(len(inputs), weight.shape[0]))
    if adapter is None:
        return out
    return out.addmm_((inputs @ adapter.down.to(inputs.dtype).mT).mul_(adapter.scale), adapter.up.to(inputs.dtype).mT)


def _composed(inputs: Tensor, weight: FrozenWeight, adapter: LowRank | None) -> Tensor:
    """Of separate operations, which the compiler fuses with their neighbours."""
    if adapter is None:
        return fp8_matmul(inputs, weight) if isinstance(weight, Fp8Operand) else frozen_matmul(inputs, weight)
    down, up = adapter.down.to(inputs.dtype), (adapter.up * (adapter.scale / (1 - adapter.dropout))).to(inputs.dtype)
    if isinstance(weight, Fp8Operand):
        return fp8_matmul(inputs, weight) + with_dropout(inputs, adapter.dropout, adapter.seed) @ down.mT @ up.mT
    if adapter.dropout:
        return frozen_matmul(inputs, weight, with_dropout(inputs, adapter.dropout, adapter.seed) @ down.mT, up)
    return frozen_matmul(inputs, weight, inputs.detach() @ down.mT, up, down.detach())


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: FrozenWeight) -> Tensor:
        ctx.weight = weight
        return inputs.new_empty(*inputs.shape[:-1], weight.shape[-2])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.weight.multiply_back(gradients[0]), None


class _FrozenWithLora(torch.autograd.Function):
    """Saves the input itself, so projections that share one keep one copy; and the mask, not the masked input."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: FrozenWeight, down: Tensor, up: Tensor, scale: float, dropout: float
    ) -> tuple[Tensor, Tensor]:
        kept = dropout_mask(inputs, dropout, None) if dropout else None
        ctx.weight, ctx.scale = weight, scale / (1 - dropout)
        bottleneck = ((inputs if kept is None else inputs * kept) @ down.mT).mul_(ctx.scale)
        ctx.save_for_backward(inputs, kept, bottleneck, down, up)
        ctx.mark_non_differentiable(bottleneck)
        ctx.set_materialize_grads(False)
        return inputs.new_empty(*inputs.shape[:-1], weight.shape[-2]), bottleneck

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradient = gradients[0]
        inputs, kept, bottleneck, down, up = ctx.saved_tensors
        bottleneck_gradient = (gradient @ up).mul_(ctx.scale)
        up_gradient = gradient.mT @ bottleneck
        down_gradient = bottleneck_gradient.mT @ (inputs if kept is None else inputs * kept)
        input_gradient = None
        if ctx.needs_input_grad[0]:
            input_gradient = ctx.weight.multiply_back(gradient)
            if kept is None:
                input_gradient.addmm_(bottleneck_gradient, down)
            else:
                input_gradient.addcmul_(bottleneck_gradient @ down, kept)
        return input_gradient, None, down_gradient, up_gradient, None, None


class FrozenLinear(nn.Module):
    """Stands in for a linear module whose matrix is quantized, kept on the host, or multiplied in FP8."""

    def __init__(self, stored: FrozenWeight, bias: nn.Parameter | None, *, is_transposed: bool = False) -> None:
        super().__init__()
        self.stored, self.bias, self._is_transposed = stored, bias, is_transposed
        self.out_features, self.in_features = stored.shape
        _ = stored.handle, in_evals(stored).handle  # They cannot be made while a layer compiles.

    @property
    def operand(self) -> FrozenWeight:
        return self.stored if self.training else in_evals(self.stored)

    @property
    def weight(self) -> Tensor:
        return self.stored.dequantize().mT if self._is_transposed else self.stored.dequantize()

    def forward(self, inputs: Tensor) -> Tensor:
        return _with_bias(project(inputs, self.operand), self.bias)


class FusedLoraLinear(lora.Linear):
    """PEFT's layer, with its parameters and their names, on the fused operation."""

    def __init__(self, base_layer: nn.Module, adapter_name: str, config: LoraConfig, **options: Any) -> None:
        # The config has one flag for all targets, and GPT-2 has both kinds.
        config = copy.copy(config)
        config.fan_in_fan_out = isinstance(base_layer, Conv1D)
        super().__init__(base_layer, adapter_name, config=config, **options)

    def forward(self, inputs: Tensor) -> Tensor:
        base = self.base_layer
        weight = base.operand if isinstance(base, FrozenLinear) else PlainWeight(_as_linear(base))
        (name,) = self.active_adapters
        adapter = low_rank_of(self, name) if name in self.lora_A else None
        if adapter and self.use_dora[name]:
            magnitude = self.lora_magnitude_vector[name].weight
            return _with_bias(self._dora(inputs, weight, adapter, magnitude), base.bias)
        return _with_bias(project(inputs, weight, adapter), base.bias)

    def _dora(self, inputs: Tensor, weight: FrozenWeight, adapter: LowRank, magnitude: Tensor) -> Tensor:
        gain = (magnitude / row_norms(weight, adapter)).to(inputs.dtype)
        if not adapter.dropout:
            return gain * project(inputs, weight, adapter)
        # As in PEFT, dropout acts on all that the adapter adds, the rescaling of the frozen matmul included.
        dropped = with_dropout(inputs, adapter.dropout, adapter.seed) / (1 - adapter.dropout)
        return project(inputs - dropped, weight) + gain * project(dropped, weight, adapter._replace(dropout=0.0))


def low_rank_of(layer: lora.LoraLayer, adapter: str) -> LowRank:
    dropout = getattr(layer.lora_dropout[adapter], "p", 0.0) if layer.training else 0.0
    return LowRank(
        layer.lora_A[adapter].weight,
        layer.lora_B[adapter].weight,
        layer.scaling[adapter],
        dropout,
        getattr(layer, "dropout_seed", None),
    )


@torch.no_grad()
def row_norms(weight: FrozenWeight, adapter: LowRank) -> Tensor:
    """The norm of each row of the adapted matrix, from rank-sized matmuls."""
    matrix, down, up = weight.dequantize(), adapter.down.float(), adapter.up.float() * adapter.scale
    cross = (matrix @ down.mT.to(matrix.dtype)).float()
    adapted = ((2 * cross + up @ (down @ down.mT)) * up).sum(dim=1)
    return (torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float32).square() + adapted).sqrt()


def _as_linear(module: Any) -> Tensor:
    return module.weight.mT if isinstance(module, Conv1D) else module.weight


def _with_bias(outputs: Tensor, bias: Tensor | None) -> Tensor:
    return outputs if bias is None else outputs + bias
