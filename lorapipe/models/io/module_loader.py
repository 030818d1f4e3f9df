"""Giving one part of the skeleton its weights: read, quantized and placed one matrix at a time."""

import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers.pytorch_utils import Conv1D

from lorapipe.config import Config
from lorapipe.models.fast_paths import FastPaths
from lorapipe.models.io.matrix_loader import MatrixLoader
from lorapipe.models.io.weights import WeightSource
from lorapipe.models.lora.experts import ExpertAdapters
from lorapipe.models.lora.initial_weights import AdapterWeights
from lorapipe.models.lora.linear import FrozenLinear
from lorapipe.models.lora.parameter import AdaptedParameter
from lorapipe.models.lora.trainable import Trainable
from lorapipe.models.ops.expert_kernels import FEW_EXPERTS
from lorapipe.models.ops.experts import ExpertProjection, Experts, ExpertWeights
from lorapipe.models.ops.tables import HostTable, is_large_table
from lorapipe.models.quantization.fp8_matmul import ALIGNMENT, Fp8Operand
from lorapipe.models.quantization.frozen import FrozenWeight
from lorapipe.models.quantization.offload import HostWeight, Prefetcher
from lorapipe.models.quantization.quantizer import Quantizer
from lorapipe.models.quantization.stack import SplitStack, WeightList, WeightStack, stack_weights
from lorapipe.models.skeleton import Part, Skeleton, is_experts, is_transposed, projections_of

T = TypeVar("T")

_IN_MLP = re.compile(r"\.(\w*mlps?|feed_forward|ffn|block_sparse_moe|shared_experts?|fc[12]|mixer\.(up|down)_proj)\.")


class ModuleLoader:
    def __init__(
        self,
        config: Config,
        skeleton: Skeleton,
        trainable: Trainable,
        quantizable: Mapping[str, bool],
        source: WeightSource,
        quantizer: Quantizer,
        fast_paths: FastPaths,
        device: torch.device,
    ) -> None:
        """`quantizable` names the matrices that may be held in another form, and says which are transposed."""
        self._source, self._device, self._vocab_size = source, device, skeleton.decoder.config.vocab_size
        self._origins, self._quantizable = trainable.origins, quantizable
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in reversed(trainable.parameters.items())}
        self._offload, self._fast_paths, dtype = config.offload_mlp_to_cpu, fast_paths, skeleton.model.dtype
        # float16 is too coarse to add small updates to.
        is_bfloat16 = config.lora_weight_dtype == "bfloat16"
        self._trained_dtype = dtype if config.full_fine_tune else torch.bfloat16 if is_bfloat16 else torch.float32
        self._matrices = MatrixLoader(source, quantizer, device, dtype)
        self._adapter_weights = AdapterWeights(config.init_adapter, config.seed)
        self._placed: dict[tuple[Tensor, torch.device], nn.Parameter] = {}
        self._frozen: dict[Hashable, tuple[Any, list[HostWeight]]] = {}
        self._host_weights: list[HostWeight] = []
        self._tables_on_host = False
        self.prefetcher = Prefetcher(device)
        self.trained: dict[str, nn.Parameter] = {}

        self._adapter_weights.check(dict(trainable.parameters), trainable.saved_buffers)
        source.check(name for name in self._origins.values() if skeleton.is_text(name))
        for tensor, name in self._origins.items():
            if self._is_quantizable(tensor):
                quantizer.check(name.removesuffix(".weight"), tensor.shape[-2:])

    def share_frozen_weights(self, other: "ModuleLoader") -> None:
        """With the loader of the same model under another adapter, before this one has loaded anything."""
        self._frozen, self.prefetcher = other._frozen, other.prefetcher

    def load(self, part: Part, *, tables_on_host: bool) -> tuple[Any, list[HostWeight]]:
        """A layer or part of the skeleton, ready to run, and those of its matrices that are offloaded."""
        self._host_weights, self._tables_on_host = [], tables_on_host
        loaded = self._place(part, self._device) if isinstance(part, Tensor) else self._load(part, self._device)
        return loaded, self._host_weights

    def _load(self, module: Any, device: torch.device) -> nn.Module:
        base = module.get_base_layer() if isinstance(module, ParamWrapper) else module
        if is_experts(base) and all(self._is_quantizable(getattr(base, name)) for name in projections_of(base)):
            return self._load_experts(module, base)
        if isinstance(module, nn.Linear | Conv1D) and self._is_quantizable(module.weight):
            if stored := self._once(module.weight, self._load_matrix):
                bias = None if module.bias is None else self._place(module.bias, device)
                return FrozenLinear(stored, bias, is_transposed=is_transposed(module))
        elif self._tables_on_host and is_large_table(module, self._vocab_size) and not module.weight.requires_grad:
            return HostTable(self._fill(module, device if device.type == "meta" else torch.device("cpu")))
        elif isinstance(module, ParamWrapper) and module.base_layer is base:
            return AdaptedParameter.of(self._fill(module, device))
        return self._fill(module, device)

    def _fill(self, module: nn.Module, device: torch.device) -> nn.Module:
        is_adapted = isinstance(module, LoraLayer)
        for name, child in list(module.named_children()):
            # PEFT's adapter on a table runs where the table is.
            load = self._fill if is_adapted and isinstance(child, nn.Embedding) else self._load
            setattr(module, name, load(child, device))
        for leaf, parameter in list(module.named_parameters(recurse=False)):
            placed = self._place(parameter, device)
            setattr(module, leaf, placed)
            if parameter in self._origins and placed.dtype != parameter.dtype:
                parametrize.register_parametrization(module, leaf, _Cast(parameter.dtype), unsafe=True)
        for leaf, buffer in list(module.named_buffers(recurse=False)):
            is_stored = buffer in self._origins
            setattr(module, leaf, self._place(buffer, device).detach() if is_stored else buffer.to(device))
        if isinstance(module, LoraLayer):
            for magnitude in module.lora_magnitude_vector.values():
                self._start_magnitude(module, magnitude.weight)
        return module

    def _is_quantizable(self, tensor: Tensor) -> bool:
        return self._origins.get(tensor) in self._quantizable and not tensor.requires_grad

    def _once(self, blank: Tensor, load: Callable[..., T], *arguments: Hashable) -> T:
        """A frozen weight, unless a loader that shares them has it already."""
        key, start = (self._origins[blank], blank.shape, load.__name__, arguments), len(self._host_weights)
        if key not in self._frozen:
            self._frozen[key] = load(blank, *arguments), self._host_weights[start:]
        loaded, self._host_weights[start:] = self._frozen[key]
        return loaded

    def _load_matrix(self, blank: Tensor) -> FrozenWeight | None:
        name = self._origins[blank]
        is_offloaded = self._offload is True and _IN_MLP.search(name) is not None
        in_fp8 = self._fast_paths.fp8 and not any(side % ALIGNMENT for side in blank.shape)
        stored = self._matrices.matrix(name, is_transposed=self._quantizable[name], is_held=is_offloaded or in_fp8)
        if stored is None:
            return None
        placed = self._keep_on_host(stored) if is_offloaded else stored
        if not in_fp8:
            return placed
        return Fp8Operand.of(placed, stored.dequantize(), rounds_in_evals=self._fast_paths.fp8_in_evals)

    def _load_experts(self, wrapped: nn.Module, base: Any) -> Experts:
        adapters = {}
        while isinstance(wrapped, ParamWrapper):
            wrapped.lora_A, wrapped.lora_B = (
                self._load(part, self._device) for part in (wrapped.lora_A, wrapped.lora_B)
            )
            adapters[wrapped.parameter_name] = ExpertAdapters(wrapped)
            wrapped = wrapped.base_layer
        up, down = (
            ExpertProjection(
                self._once(getattr(base, name), self._load_expert_matrices, is_transposed(base)),
                self._place(getattr(base, f"{name}_bias"), self._device) if getattr(base, "has_bias", False) else None,
                adapters.get(name),
            )
            for name in projections_of(base)
        )
        return Experts(base, up, down, self._fast_paths.experts)

    def _load_expert_matrices(self, stack: nn.Parameter, is_transposed: bool) -> ExpertWeights:
        offloaded = len(stack) if self._offload is True else int(self._offload)
        stored = self._matrices.experts(self._origins[stack], is_transposed=is_transposed, is_offloaded=offloaded > 0)
        if isinstance(stored, nn.Parameter):
            return stored
        is_split = 0 < offloaded < len(stack)
        weights = stored if is_split and len(stack) <= FEW_EXPERTS else stack_weights(stored, len(stack))
        if not isinstance(weights, WeightStack):
            return WeightList(tuple(self._keep_on_host(w) if n < offloaded else w for n, w in enumerate(weights)))
        if is_split:
            first = self._keep_on_host(weights.moved(lambda part: part[:offloaded]))
            return SplitStack((first, weights.moved(lambda part: part[offloaded:].clone())))
        return self._keep_on_host(weights) if offloaded else weights

    def _keep_on_host(self, weight: FrozenWeight) -> HostWeight:
        self._host_weights.append(self.prefetcher.keep_on_host(weight))
        return self._host_weights[-1]

    def _place(self, parameter: Tensor, device: torch.device) -> nn.Parameter:
        """Tied weights that meet on one device stay one tensor."""
        if (parameter, device) not in self._placed:
            is_frozen = parameter in self._origins and not parameter.requires_grad
            placed = self._once(parameter, self._copy_to, device) if is_frozen else self._copy_to(parameter, device)
            self._placed[parameter, device] = placed
            if parameter.requires_grad:
                self.trained[self._names[parameter]] = placed
        return self._placed[parameter, device]

    def _copy_to(self, parameter: Tensor, device: torch.device) -> nn.Parameter:
        dtype = self._trained_dtype if parameter.requires_grad else parameter.dtype
        return nn.Parameter(self._first_value(parameter).to(device, dtype, copy=True), parameter.requires_grad)

    def _first_value(self, parameter: Tensor) -> Tensor:
        name = self._names.get(parameter, "")
        if self._device.type == "meta":
            return parameter.detach()
        if parameter in self._origins and not self._adapter_weights.has(name):
            return with_new_rows(self._source.read(self._origins[parameter]), parameter.shape)
        return self._adapter_weights.read(name, parameter.shape)

    @torch.no_grad()
    def _start_magnitude(self, layer: LoraLayer, magnitude: Tensor) -> None:
        """DoRA's magnitudes start as the norms of the weights that training sees, so that step 0 is the base model."""
        name = next(name for name, parameter in self.trained.items() if parameter is magnitude)
        if not self._adapter_weights.has(name):
            input_axis = 0 if isinstance(layer.base_layer, nn.Embedding) or layer.fan_in_fan_out else 1
            magnitude.copy_(dequantize_module_weight(layer.base_layer).float().norm(dim=input_axis))


def with_new_rows(tensor: Tensor, shape: torch.Size) -> Tensor:
    """Added tokens start at the mean of the others, where they disturb the model's predictions least."""
    if tensor.shape == shape:
        return tensor
    mean = tensor.mean(dim=0, keepdim=True, dtype=torch.float32).to(tensor.dtype)
    return torch.cat([tensor, mean.expand(shape[0] - len(tensor), *tensor.shape[1:])])


class _Cast(nn.Module):
    """Lets a module that trains in float32 run in the model's dtype."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, weight: Tensor) -> Tensor:
        return weight.to(self.dtype)
