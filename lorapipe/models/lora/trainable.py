"""Marking on the skeleton what trains: adapters, whole modules beside them, or the model's own weights."""

import copy
import warnings
from dataclasses import dataclass

from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lorapipe.config import Config
from lorapipe.errors import UserError
from lorapipe.models.lora.linear import FusedLoraLinear
from lorapipe.models.lora.peft_config import PEFT_PREFIX, lora_config_for
from lorapipe.models.lora.serving import exported_lora_config, warn_of_serving_limits
from lorapipe.models.lora.targets import Targets
from lorapipe.models.skeleton import NoMetaDraws, Skeleton, stored_buffers


@dataclass(frozen=True)
class Trainable:
    parameters: dict[str, nn.Parameter]
    """On the meta device, by the name that exports and checkpoints use. A tied weight has one name in a full
    fine-tune, and can have several in an adapter."""
    origins: dict[Tensor, str]
    """The base model's tensor that each parameter or stored buffer starts from, frozen or not. Adapters have none."""
    lora_config: LoraConfig | None
    saved_buffers: tuple[str, ...] = ()
    """Those of the modules that train whole. They do not change, but PEFT expects them in the adapter."""
    exported_lora_config: LoraConfig | None = None


def mark_trainable(config: Config, skeleton: Skeleton, targets: Targets, adapter: str) -> Trainable:
    outside = [index for index in config.layer_indices or () if index >= skeleton.layer_count]
    if outside:
        raise UserError(
            f"layers_to_transform names layer {outside[0]}, but the model's layers are 0 to {skeleton.layer_count - 1}."
        )
    origins: dict[Tensor, str] = {parameter: name for name, parameter in skeleton.model.named_parameters()}
    for name, module in skeleton.model.named_modules():
        origins |= {buffer: f"{name}.{leaf}".removeprefix(".") for leaf, buffer in stored_buffers(module)}
    if not config.trains and not config.init_adapter:
        skeleton.model.requires_grad_(False)
        return Trainable({}, origins, None)
    if config.full_fine_tune:
        return Trainable(_pick_own_weights(config, skeleton), origins, None)
    lora_config = lora_config_for(config, skeleton, targets)
    dropout = config.lora_dropout if config.objective.allows_dropout else 0.0
    parameters = add_adapters(skeleton, lora_config, adapter, dropout)
    targets.check_adapted(skeleton)
    if config.trains:
        warn_of_serving_limits(lora_config, skeleton)
    exported = exported_lora_config(lora_config, skeleton, adapter)
    copies = _unwrap_whole_modules(skeleton, adapter, origins)
    buffers = tuple(name for tensor, name in copies.items() if not isinstance(tensor, nn.Parameter))
    return Trainable(parameters, origins | copies, lora_config, buffers, exported)


def _pick_own_weights(config: Config, skeleton: Skeleton) -> dict[str, nn.Parameter]:
    targets = config.target_modules
    substrings = [""] if targets in ("all-linear", ()) else [targets] if isinstance(targets, str) else list(targets)
    skeleton.model.requires_grad_(False)
    for name, parameter in skeleton.model.named_parameters(remove_duplicate=False):
        is_named = any(substring in name for substring in substrings)
        if is_named and skeleton.is_text(name) and skeleton.is_in(name, config.layer_indices):
            parameter.requires_grad_(True)
    parameters = {name: parameter for name, parameter in skeleton.model.named_parameters() if parameter.requires_grad}
    if not parameters:
        raise UserError(f"target_modules: no parameter of the model has any of {substrings} in its name.")
    return parameters


def add_adapters(
    skeleton: Skeleton, lora_config: LoraConfig, adapter: str, dropout: float = 0.0
) -> dict[str, nn.Parameter]:
    """Have PEFT adapt the skeleton in place, and return what trains under the names that PEFT saves it by."""
    injected = copy.deepcopy(lora_config)  # PEFT rewrites the config that it is given.
    injected._register_custom_module({nn.Linear: FusedLoraLinear, Conv1D: FusedLoraLinear})
    try:
        with warnings.catch_warnings(), NoMetaDraws():
            # About merging into tied weights, which `lorapipe merge` unties.
            warnings.filterwarnings("ignore", message=".*tie_word_embeddings.*")
            adapted = get_peft_model(
                skeleton.model, injected, adapter, low_cpu_mem_usage=True, autocast_adapter_dtype=False
            )
    except (ValueError, TypeError) as error:
        raise UserError(f"PEFT cannot put this adapter on the model: {error}") from error
    for module in adapted.modules():
        if isinstance(module, LoraLayer):
            module.lora_dropout[adapter] = nn.Dropout(dropout) if dropout else nn.Identity()
    trained = {name: each for name, each in adapted.named_parameters(remove_duplicate=False) if each.requires_grad}
    saved = get_peft_model_state_dict(adapted, trained, adapter, save_embedding_layers=False)
    return {name.removeprefix(PEFT_PREFIX): parameter for name, parameter in saved.items()}


def _unwrap_whole_modules(skeleton: Skeleton, adapter: str, origins: dict[Tensor, str]) -> dict[Tensor, str]:
    """Keep only the copy that trains: PEFT's wrapper would have the frozen original loaded too."""
    copies: dict[Tensor, str] = {}
    for name, module in list(skeleton.model.named_modules()):
        if not isinstance(module, ModulesToSaveWrapper):
            continue
        if not skeleton.is_text(name):
            raise UserError(f"modules_to_save also picks {name}, outside the text model. Name the modules more fully.")
        trained = module.modules_to_save[adapter]
        originals = module.original_module.state_dict(keep_vars=True)
        copies |= {tensor: origins[originals[leaf]] for leaf, tensor in trained.state_dict(keep_vars=True).items()}
        skeleton.model.set_submodule(name, trained)
    return copies
