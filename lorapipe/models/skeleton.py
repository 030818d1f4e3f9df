"""Transformers' model on the meta device: all of its names and shapes, and none of its weights."""

import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from torch.overrides import TorchFunctionMode
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.pytorch_utils import Conv1D

PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")
"""The experts' stacks of matrices. Experts without a gate have `up_proj` in place of `gate_up_proj`."""
_NAMES_ON_DISK = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}
_UNDECLARED_EXPERTS = ("Llama4TextExperts",)
"""These are gated and transposed, but do not say so as all others do."""
_RANDOM_FILLS = ("normal_", "uniform_", "kaiming_uniform_")
_RANDOM_RATE = re.compile("dropout|pdrop|jitter_noise")

Part = nn.Module | Tensor


class UnsupportedModelError(Exception):
    """The model cannot be cut into a pipeline. The message says why, as a clause about "it"."""


class NoMetaDraws(TorchFunctionMode):
    """Filling a meta tensor with random numbers does nothing, and takes torch a millisecond."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            getattr(function, "__name__", "") in _RANDOM_FILLS
            and (tensor := args[0] if args else kwargs["tensor"]).is_meta
        ):
            return tensor
        return function(*args, **kwargs)


def aliases(module_name: str) -> list[str]:
    """The names that a config may give a module: experts also answer to those that their matrices have on disk."""
    parent, _, leaf = module_name.rpartition(".")
    on_disk = _NAMES_ON_DISK.get(leaf, ()) if parent.endswith(".experts") else ()
    return [module_name, *(f"{parent}.{name}" for name in on_disk)]


def projections_of(experts: nn.Module) -> list[str]:
    own = dict(experts.named_parameters(recurse=False))
    return [name for name in PROJECTIONS if name in own and own[name].ndim == 3]


def is_experts(module: nn.Module) -> bool:
    """Transformers keeps a layer's experts as two 3-D parameters, with flags that say how they are applied."""
    is_declared = hasattr(module, "has_gate") and not getattr(module, "has_post_expert_norm", False)
    return (is_declared or type(module).__name__ in _UNDECLARED_EXPERTS) and len(projections_of(module)) == 2


def is_transposed(module: nn.Module) -> bool:
    """Whether its matrices are [inputs, outputs]."""
    is_undeclared = type(module).__name__ in _UNDECLARED_EXPERTS
    return isinstance(module, Conv1D) or is_undeclared or getattr(module, "is_transposed", False)


def is_linear(module: nn.Module) -> bool:
    """By what it computes: some subclasses of `nn.Linear` are routers, or work on groups of their inputs."""
    if type(module) in (nn.Linear, Conv1D):
        return True
    if not isinstance(module, nn.Linear) or not set(module.state_dict()) <= {"weight", "bias"}:
        return False
    inputs, weight = torch.linspace(-99, 99, 48, device="cpu").view(2, 6, 4)
    weights: dict[str, Any] = {"weight": weight, "bias": None}
    try:
        return torch.allclose(functional_call(module, weights, inputs), F.linear(inputs, weight))
    except (RuntimeError, TypeError, ValueError):
        return False


class Skeleton:
    """The decoder is the model without its head. The spine is the modules that hold its list of layers, from the whole
    model down. A part is anything else that the spine holds, such as an embedding, a norm or a vision tower."""

    def __init__(self, model_config: PreTrainedConfig, dtype: torch.dtype) -> None:
        has_text_model = model_config.get_text_config() is not model_config
        self.is_multimodal = has_text_model and type(model_config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        auto_class = AutoModelForImageTextToText if self.is_multimodal else AutoModelForCausalLM
        with torch.device("meta"), NoMetaDraws():
            self.model = auto_class.from_config(model_config, dtype=dtype, attn_implementation="eager")
        _drop_values(self.model)
        _keep_in_float32(self.model, dtype)
        _compute_buffers(self.model)

        names = {module: name for name, module in self.model.named_modules()}
        self.layers = _decoder_layers(self.model)
        self.layers_name = names[self.layers]
        path = self.layers_name.split(".")
        self._spine = [".".join(path[:depth]) for depth in range(len(path))]
        holders = map(self.model.get_submodule, reversed(self._spine))
        self.decoder = next(holder for holder in holders if isinstance(holder, PreTrainedModel))
        self.decoder_name = names[self.decoder]
        try:
            self.embedding_name = names[self.model.get_input_embeddings()]
            self.head_name = names[self.model.get_output_embeddings()]
        except (KeyError, NotImplementedError) as error:
            raise UnsupportedModelError("it does not name one embedding and one head for its tokens") from error
        self._layer_name = re.compile(rf"{re.escape(self.layers_name)}\.(\d+)\.")
        self._text_prefixes: tuple[str, ...] = (f"{self.decoder_name}.", f"{self.head_name}.")

        self.experts: dict[str, Any] = {name: each for name, each in self.text_modules().items() if is_experts(each)}
        self.expert_count = max((len(module.down_proj) for module in self.experts.values()), default=0)
        self.router_names = [
            f"{block}.{child}"
            for block in (name.rpartition(".")[0] for name in self.experts)
            for child in ("gate", "router")
            if hasattr(self.model.get_submodule(block), child)
        ]

    @property
    def layer_count(self) -> int:
        return len(self.layers)

    @property
    def token_modules(self) -> list[str]:
        """The embedding and the head, as `modules_to_save` names them."""
        return [self.embedding_name.rpartition(".")[2], self.head_name]

    def layer_name(self, index: int) -> str:
        return f"{self.layers_name}.{index}"

    def layer_of(self, name: str) -> int | None:
        """The decoder layer that a module or parameter is inside."""
        match = self._layer_name.match(name)
        return int(match[1]) if match else None

    def is_in(self, name: str, layers: Collection[int] | None) -> bool:
        """Whether `layers_to_transform` lets it train. It has no say outside the decoder layers."""
        return layers is None or self.layer_of(name) in (None, *layers)

    def parts(self) -> dict[str, Part]:
        found: dict[str, Part] = {}
        for name in self._spine:
            holder = self.model.get_submodule(name)
            own = [*holder.named_children(), *holder.named_parameters(recurse=False), *stored_buffers(holder)]
            found |= {f"{name}.{leaf}".removeprefix("."): part for leaf, part in own}
        return {name: part for name, part in found.items() if name not in (*self._spine, self.layers_name)}

    def restrict_text(self, parts: Collection[str]) -> None:
        """From now on the text model is the layers and these parts, which are all that a row of text goes through."""
        self._text_prefixes = tuple(f"{name}." for name in (self.layers_name, *parts))

    def resize_vocabulary(self, size: int) -> None:
        old_size = self.decoder.config.vocab_size
        shapes = {name: tensor.shape for name, tensor in self.model.state_dict().items()}
        self.model.resize_token_embeddings(size, mean_resizing=False)
        for name, tensor in self.model.state_dict().items():
            is_by_token = tensor.shape != shapes[name] or (not tensor.is_floating_point() and old_size in tensor.shape)
            is_known = name.startswith((f"{self.embedding_name}.", f"{self.head_name}."))
            if is_by_token and tensor.ndim > 1 and self.is_text(name) and not is_known:
                raise UnsupportedModelError(f"add_tokens would have to grow its table {name} too")

    def switch_outputs_off(self) -> None:
        """A published config may ask for attention weights or router logits, which the stand-ins do not have."""
        for config in (self.model.config, self.decoder.config):
            for flag in ("output_attentions", "output_hidden_states", "output_router_logits"):
                if getattr(config, flag, False):
                    setattr(config, flag, False)

    def switch_dropout_off(self) -> None:
        """The model's own dropout and router noise. The adapters' dropout is set when they are added."""
        for module in self.text_modules().values():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
            for holder in (module, getattr(module, "config", module)):
                for name, rate in list(vars(holder).items()):
                    if isinstance(rate, float) and _RANDOM_RATE.search(name):
                        setattr(holder, name, 0.0)

    def is_text(self, name: str) -> bool:
        return f"{name}.".startswith(self._text_prefixes)

    def text_modules(self) -> dict[str, nn.Module]:
        return {name: module for name, module in self.model.named_modules() if self.is_text(name)}

    def is_router(self, name: str) -> bool:
        """Or a module inside one."""
        return any(f"{name}.".startswith(f"{router}.") for router in self.router_names)

    def routers_in(self, index: int) -> list[str]:
        """Their paths within that decoder layer."""
        prefix = f"{self.layer_name(index)}."
        return [name.removeprefix(prefix) for name in self.router_names if name.startswith(prefix)]

    def quantizable(self) -> dict[str, bool]:
        """The weights of the layers' linear modules and experts, each with whether it is transposed.

        Routers are left out, because rounding them would send tokens to other experts.
        """
        found: dict[str, bool] = {}
        for name, module in self.layers.named_modules(prefix=self.layers_name):
            if name in self.experts:
                found |= {f"{name}.{leaf}": is_transposed(module) for leaf in projections_of(module)}
            elif is_linear(module) and not self.is_router(name) and module.weight.dtype == self.model.dtype:
                found[f"{name}.weight"] = is_transposed(module)
        return found


def stored_buffers(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Its own buffers that a checkpoint holds, such as a router's bias. The others are constants."""
    buffers = module.named_buffers(recurse=False)
    return ((leaf, buffer) for leaf, buffer in buffers if leaf not in module._non_persistent_buffers_set)


def _decoder_layers(model: PreTrainedModel) -> nn.ModuleList:
    count = getattr(model.config.get_text_config(decoder=True), "num_hidden_layers", None)
    root = model.get_decoder() if isinstance(model.get_decoder(), PreTrainedModel) else model
    lists = [module for module in root.modules() if isinstance(module, nn.ModuleList) and len(module)]
    if not lists:
        raise UnsupportedModelError("it has no list of decoder layers")
    inner = {module for layers in lists for layer in layers for module in layer.modules()}
    return max(
        (layers for layers in lists if layers not in inner),
        key=lambda layers: (len(layers) == count, sum(parameter.numel() for parameter in layers.parameters())),
    )


def _drop_values(model: nn.Module) -> None:
    """Some of torch's constructors ignore the default device, and their random values could be taken for weights."""
    for parameter in model.parameters():
        if not parameter.is_meta:
            torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad))


def _keep_in_float32(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Some families name weights that half precision would spoil, and `from_pretrained` leaves those in float32."""
    if patterns := [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]:
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and re.search("|".join(patterns), name):
                tensor.data = tensor.data.float()


def _compute_buffers(model: PreTrainedModel) -> None:
    """No file holds constants such as rotary frequencies, so the model's own initialization has to give them."""
    for module in model.modules():
        for leaf, buffer in module.named_buffers(recurse=False):
            setattr(module, leaf, torch.zeros_like(buffer, device="cpu"))
    with torch.random.fork_rng(devices=[]), NoMetaDraws():
        model.initialize_weights()
