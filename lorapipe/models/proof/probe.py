"""The model with random weights, cheap enough to run on the host whatever its size.

Its widths, heads and routing are the real ones. Its MLPs are narrow, its vocabulary is short, its large tensors all
lie in one pool of random numbers, and of each kind of layer only the first does any work.
"""

import copy
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from lorapipe.models.skeleton import Skeleton, UnsupportedModelError
from lorapipe.models.views import with_replaced
from lorapipe.models.wiring.calls import Call, invoke, leaves, with_leaves
from lorapipe.models.wiring.tracing import first_ordinary_id
from lorapipe.models.wiring.trunk import StandIn, stand_ins

VOCAB_SIZE = 256
MLP_WIDTH = 64
LARGEST_MATRIX = 2**29
_SMALL_TENSOR = 2**16
_RANDOM_NUMBERS = 1_000_003
_OVERLAP_STRIDE = 61
"""Between one row of a table and the next, or one expert and the next."""


class Probe:
    def __init__(self, model_config: PreTrainedConfig, dtype: torch.dtype, *, is_shrunk: bool, seed: int = 0) -> None:
        model_config = copy.deepcopy(model_config)
        if is_shrunk:
            _narrow_mlps(model_config.get_text_config())
        self.skeleton = skeleton = Skeleton(model_config, dtype)
        skeleton.switch_outputs_off()
        skeleton.model.config._experts_implementation = "eager"  # The others would copy the pool out.
        _refuse_shared_weights(skeleton)
        self.embedding: Any = skeleton.model.get_submodule(skeleton.embedding_name)
        if is_shrunk:
            _shorten_vocabulary(self.embedding, skeleton.model.get_submodule(skeleton.head_name))
        _randomize(skeleton, seed)
        _favour_few_experts(skeleton)
        self.embedding.weight = nn.Parameter(self.embedding.weight.contiguous())
        skeleton.model.eval()

        firsts: dict[Hashable, int] = {}
        self.kinds = tuple(firsts.setdefault(_kind(skeleton, index), index) for index in range(skeleton.layer_count))
        self._results: dict[int, Any] = {}
        self._unrepeatable: set[int] = set()

    @property
    def id_range(self) -> tuple[int, int]:
        """The lowest token id that a trial draws, and one past the highest."""
        size = min(VOCAB_SIZE, len(self.embedding.weight))
        return first_ordinary_id(size), size

    def is_sampled(self, index: int) -> bool:
        return index in (self.kinds[index], len(self.kinds) - 1)

    def run_layer(self, index: int, call: Call) -> Any:
        """A layer of a kind that has run already hands its hidden states on as they are."""
        kind, inputs = self.kinds[index], leaves(call)
        hidden = next(tensor for tensor in inputs.values() if tensor.is_floating_point())
        if not self.is_sampled(index) and kind not in self._unrepeatable:
            return with_leaves(self._results[kind], {next(iter(leaves(self._results[kind]))): hidden.clone()})
        result = invoke(self.skeleton.layers[index], call)
        has_written = any(tensor is not inputs.get(path) for path, tensor in leaves(call).items())
        if has_written or next(iter(leaves(result).values())).shape != hidden.shape:
            self._unrepeatable.add(kind)
        self.remember(index, result)
        return result

    def model_with(self, run_layer: StandIn) -> nn.Module:
        """The stock model, with eager attention, that calls this for each of its layers."""
        skeleton = self.skeleton
        skeleton.model.config._attn_implementation = "eager"
        return with_replaced(skeleton.model, {skeleton.layers_name: stand_ins(list(skeleton.layers), run_layer)})

    def remember(self, index: int, result: Any) -> None:
        self._results[index] = result


def _narrow_mlps(config: PreTrainedConfig) -> None:
    if hasattr(config, "expand"):  # In Mamba that width is the recurrent state's, whose size is measured here.
        return
    for name, width in list(vars(config).items()):
        if "intermediate_size" in name and type(width) is int and width > MLP_WIDTH:
            setattr(config, name, MLP_WIDTH)


def _shorten_vocabulary(*modules: nn.Module) -> None:
    for module in modules:
        for leaf, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, leaf, nn.Parameter(parameter[:VOCAB_SIZE]))
        if isinstance(module, nn.Embedding) and (module.padding_idx or 0) >= VOCAB_SIZE:
            module.padding_idx = None


def _refuse_shared_weights(skeleton: Skeleton) -> None:
    parameters = [parameter for layer in skeleton.layers for parameter in layer.parameters()]
    if len(set(parameters)) < len(parameters):
        raise UnsupportedModelError("its layers share weights with each other")


def _randomize(skeleton: Skeleton, seed: int) -> None:
    """Tied weights become separate, so that the use of each can be told."""
    generator = torch.Generator().manual_seed(seed)
    weights = [
        (module, leaf, parameter, _strides(module, parameter))
        for module in skeleton.model.modules()
        for leaf, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
    ]
    extent = max(_extent(parameter.shape, strides) for _, _, parameter, strides in weights)
    if extent > LARGEST_MATRIX:
        raise UnsupportedModelError("it has a matrix that is too large to check on the host")
    width = skeleton.model.get_submodule(skeleton.embedding_name).weight.shape[-1]
    numbers = torch.randn(min(extent + _SMALL_TENSOR, _RANDOM_NUMBERS), generator=generator) * width**-0.5
    pools = {
        dtype: numbers.to(dtype).repeat((extent + _SMALL_TENSOR) // len(numbers) + 1)
        for dtype in {parameter.dtype for _, _, parameter, _ in weights}
    }
    for module, leaf, parameter, strides in weights:
        if parameter.ndim > 1 and parameter.numel() > _SMALL_TENSOR:
            start = int(torch.randint(_SMALL_TENSOR, (), generator=generator))
            value = pools[parameter.dtype].as_strided(parameter.shape, strides, start)
        else:
            value = _small_weight(leaf, parameter.shape, generator).to(parameter.dtype)
        setattr(module, leaf, nn.Parameter(value, requires_grad=False))


def _favour_few_experts(skeleton: Skeleton) -> None:
    """Stock experts run one by one, so the routers are made to send nearly all tokens to a few of them."""
    favoured = 3 * getattr(skeleton.decoder.config, "num_experts_per_tok", skeleton.expert_count)
    damped: dict[torch.Size, Tensor] = {}
    for router in map(skeleton.model.get_submodule, skeleton.router_names):
        weight = getattr(router, "weight", None)
        if weight is not None and weight.ndim == 2 and len(weight) == skeleton.expert_count > favoured:
            if weight.shape not in damped:
                damped[weight.shape] = torch.cat([weight[:favoured], 0.01 * weight[favoured:]])
            router.weight = nn.Parameter(damped[weight.shape], requires_grad=False)


def _strides(module: nn.Module, parameter: Tensor) -> tuple[int, ...]:
    """The rows of a table and the experts of a stack overlap. A matrix does not, or each matmul would copy it."""
    strides = torch.empty(parameter.shape, device="meta").stride()
    overlaps = isinstance(module, nn.Embedding) or parameter.ndim > 2
    return (min(_OVERLAP_STRIDE, strides[0]), *strides[1:]) if overlaps and strides else strides


def _extent(shape: torch.Size, strides: tuple[int, ...]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _small_weight(leaf: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    noise = torch.randn(shape, generator=generator)
    if len(shape) > 1:
        return noise * shape[-1] ** -0.5
    return 0.1 * noise + 0.7 * any(word in leaf for word in ("weight", "scale"))


def _kind(skeleton: Skeleton, index: int) -> Hashable:
    """All that can be seen to set one layer apart from another, other than its weights and its number."""
    layer, settings = skeleton.layers[index], vars(skeleton.decoder.config).values()
    per_layer = [str(each[index]) for each in settings if isinstance(each, list) and len(each) == skeleton.layer_count]
    shapes = [(name, parameter.shape) for name, parameter in layer.named_parameters()]
    return *per_layer, *shapes, *(item for module in layer.modules() for item in _settings(module))


def _settings(module: nn.Module) -> Iterator[object]:
    yield type(module)
    for name, value in vars(module).items():
        is_number = name in ("layer_idx", "layer_id", "layer_number", "layer_index")
        if isinstance(value, int | float | str | None) and not is_number:
            yield name, value
