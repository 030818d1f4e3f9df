"""Giving one part of the skeleton its weights: read, quantized and placed one matrix at a time."""

from typing import Any

import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor, nn
from torch.nn.utils import parametrize

from lorapipe.config import Config
from lorapipe.models.io.matrix_loader import MatrixLoader
from lorapipe.models.io.weights import WeightSource
from lorapipe.models.lora.experts import ExpertAdapters
from lorapipe.models.lora.initial_weights import AdapterWeights
from lorapipe.models.lora.linear import FrozenLinear
from lorapipe.models.lora.trainable import Trainable
from lorapipe.models.ops.experts import ExpertProjection, Experts
from lorapipe.models.quantization.frozen import FrozenWeight
from lorapipe.models.quantization.offload import HostWeight, Prefetcher
from lorapipe.models.quantization.quantizer import Quantizer
from lorapipe.models.skeleton import PROJECTIONS, Skeleton, is_experts


class ModuleLoader:
    def __init__(
        self,
        config: Config,
        skeleton: Skeleton,
        trainable: Trainable,
        source: WeightSource,
        quantizer: Quantizer,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._skeleton, self._source, self._device, self._dtype = skeleton, source, device, dtype
        self._origins = trainable.origins
        self._names = {parameter: name for name, parameter in reversed(trainable.parameters.items())}
        self._offload = config.offload_mlp_to_cpu
        # float16 is too coarse to add small updates to.
        is_bfloat16 = config.lora_weight_dtype == "bfloat16"
        self._trained_dtype = dtype if config.full_fine_tune else torch.bfloat16 if is_bfloat16 else torch.float32
        self._matrices = MatrixLoader(source, quantizer, device, dtype)
        self._adapter_weights = AdapterWeights(config.init_adapter, config.seed)
        self._placed: dict[tuple[nn.Parameter, torch.device], nn.Parameter] = {}
        self._host_weights: list[HostWeight] = []
        self.prefetcher = Prefetcher(device)
        self.trained: dict[str, nn.Parameter] = {}

        self._adapter_weights.check(dict(trainable.parameters))
        source.check(name for name in self._origins.values() if skeleton.is_text(name))
        for parameter, name in self._origins.items():
            if parameter.ndim > 1 and self._is_quantizable(parameter):
                quantizer.check(name.removesuffix(".weight"), parameter.shape[-2:])

    def load(self, name: str, device: torch.device | None = None) -> tuple[nn.Module, list[HostWeight]]:
        """The skeleton's module of that name, ready to run, and those of its weights that stay on the host."""
        self._host_weights = []
        module = self._load(self._skeleton.model.get_submodule(name), device or self._device)
        return module, self._host_weights

    def _load(self, module: nn.Module, device: torch.device) -> nn.Module:
        base = module.get_base_layer() if isinstance(module, ParamWrapper) else module
        if is_experts(base) and not any(parameter.requires_grad for parameter in base.parameters()):
            return self._load_experts(module, base)
        if type(module) is nn.Linear and self._is_quantizable(module.weight):
            stored = self._load_matrix(self._origins[module.weight])
            if stored is not None:
                return FrozenLinear(stored, None if module.bias is None else self._place(module.bias, device))

        for child_name, child in list(module.named_children()):
            setattr(module, child_name, self._load(child, device))
        for leaf, parameter in list(module.named_parameters(recurse=False)):
            placed = self._place(parameter, device)
            setattr(module, leaf, placed)
            if parameter in self._origins and placed.dtype != self._dtype:
                parametrize.register_parametrization(module, leaf, _Cast(self._dtype), unsafe=True)
        for leaf, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, leaf, self._rebuilt_buffer(module, leaf, buffer).to(device))
        if isinstance(module, LoraLayer):
            for magnitude in module.lora_magnitude_vector.values():
                self._start_magnitude(module, magnitude.weight)
        return module

    def _is_quantizable(self, parameter: Tensor) -> bool:
        name = self._origins.get(parameter, "")
        in_layer = self._skeleton.layer_of(name) is not None
        is_matrix = name.endswith(PROJECTIONS) or (parameter.ndim == 2 and name.endswith(".weight"))
        is_norm = name.endswith("norm.weight")  # Cohere's has a row for each head.
        is_router = self._skeleton.is_router(name.removesuffix(".weight"))
        return in_layer and is_matrix and not (is_norm or is_router or parameter.requires_grad)

    def _load_matrix(self, name: str) -> FrozenWeight | None:
        is_offloaded = self._offload is True and ".mlp." in name
        stored = self._matrices.matrix(name, is_transposed=False, is_offloaded=is_offloaded)
        return self._keep_on_host(stored) if stored and is_offloaded else stored

    def _load_experts(self, wrapped: nn.Module, base: Any) -> Experts:
        adapters = {}
        while isinstance(wrapped, ParamWrapper):
            wrapped.lora_A, wrapped.lora_B = (
                self._load(part, self._device) for part in (wrapped.lora_A, wrapped.lora_B)
            )
            adapters[wrapped.parameter_name] = ExpertAdapters(wrapped)
            wrapped = wrapped.base_layer
        gate_up, down = (
            ExpertProjection(
                self._load_expert_matrices(getattr(base, name), base.is_transposed),
                self._place(getattr(base, f"{name}_bias"), self._device) if base.has_bias else None,
                adapters.get(name),
            )
            for name in PROJECTIONS
        )
        return Experts(len(base.down_proj), gate_up, base._apply_gate, down)

    def _load_expert_matrices(self, stack: nn.Parameter, is_transposed: bool) -> list[FrozenWeight] | nn.Parameter:
        offloaded = len(stack) if self._offload is True else int(self._offload)
        stored = self._matrices.experts(self._origins[stack], is_transposed=is_transposed, is_offloaded=offloaded > 0)
        if isinstance(stored, nn.Parameter):
            return stored
        return [self._keep_on_host(weight) if index < offloaded else weight for index, weight in enumerate(stored)]

    def _keep_on_host(self, weight: FrozenWeight) -> HostWeight:
        self._host_weights.append(self.prefetcher.keep_on_host(weight))
        return self._host_weights[-1]

    def _place(self, parameter: nn.Parameter, device: torch.device) -> nn.Parameter:
        """Tied weights that meet on one device stay one tensor."""
        if (parameter, device) not in self._placed:
            dtype = self._trained_dtype if parameter.requires_grad else self._dtype
            value = self._first_value(parameter).to(device, dtype, copy=True)
            placed = self._placed[parameter, device] = nn.Parameter(value, requires_grad=parameter.requires_grad)
            if parameter.requires_grad:
                self.trained[self._names[parameter]] = placed
        return self._placed[parameter, device]

    def _first_value(self, parameter: nn.Parameter) -> Tensor:
        name = self._names.get(parameter, "")
        if self._device.type == "meta":
            return parameter.detach()
        if parameter in self._origins and not self._adapter_weights.has(name):
            return with_new_rows(self._source.read(self._origins[parameter]), len(parameter))
        return self._adapter_weights.read(name, parameter.shape)

    def _rebuilt_buffer(self, module: nn.Module, leaf: str, buffer: Tensor) -> Tensor:
        """The one buffer in the supported layers is the constant that Gemma scales its embeddings by."""
        return torch.tensor(getattr(module, f"scalar_{leaf}"), dtype=buffer.dtype)

    @torch.no_grad()
    def _start_magnitude(self, layer: LoraLayer, magnitude: Tensor) -> None:
        """DoRA's magnitudes start as the norms of the weights that training sees, so that step 0 is the base model."""
        name = next(name for name, parameter in self.trained.items() if parameter is magnitude)
        if not self._adapter_weights.has(name):
            input_axis = 0 if isinstance(layer.base_layer, nn.Embedding) else 1
            magnitude.copy_(dequantize_module_weight(layer.base_layer).float().norm(dim=input_axis))


def with_new_rows(tensor: Tensor, rows: int) -> Tensor:
    """Added tokens start at the mean of the others, where they disturb the model's predictions least."""
    if len(tensor) == rows:
        return tensor
    mean = tensor.mean(dim=0, keepdim=True, dtype=torch.float32).to(tensor.dtype)
    return torch.cat([tensor, mean.expand(rows - len(tensor), *tensor.shape[1:])])


class _Cast(nn.Module):
    """Lets a module that trains in float32 run in the model's dtype."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, weight: Tensor) -> Tensor:
        return weight.to(self.dtype)
