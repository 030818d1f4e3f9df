"""An adapter as other programs will meet it: the config that is exported, and what servers may refuse."""

import copy
import logging
import math
import re

from peft import LoraConfig
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.utils.other import get_pattern_key

from lorapipe.models.lora.peft_config import int_if_whole
from lorapipe.models.lora.targets import adapted_layers
from lorapipe.models.skeleton import Skeleton

logger = logging.getLogger(__name__)


def warn_of_serving_limits(lora: LoraConfig, skeleton: Skeleton) -> None:
    """Of a skeleton that has its adapters."""
    layers = adapted_layers(skeleton)
    on_experts = any(isinstance(layer, ParamWrapper) or ".experts." in name for name, layer in layers.items())
    held = {
        f"whole modules ({', '.join(lora.modules_to_save or ())})": lora.modules_to_save,
        "weights for experts or their routers": on_experts,
        "DoRA's magnitudes": lora.use_dora,
    }
    if unusual := [name for name, is_held in held.items() if is_held]:
        logger.warning(
            "The adapter will hold %s. Some servers do not load those; `lorapipe merge` makes a model that they do.",
            " and ".join(unusual),
        )


def exported_lora_config(lora: LoraConfig, skeleton: Skeleton, adapter: str) -> LoraConfig:
    """Of a skeleton that has its adapters."""
    exported = copy.deepcopy(lora)
    exported.inference_mode = True
    # PEFT's field for the class to load the base with. On the text model alone, no tensor would find its place.
    model_class = type(skeleton.model)
    named = {"base_model_class": model_class.__name__, "parent_library": model_class.__module__}
    exported.auto_mapping = named if skeleton.is_multimodal else None
    if lora.use_rslora:  # llama.cpp does not read this flag, and would divide by the rank instead of its root.
        exported.use_rslora = False
        exported.lora_alpha, exported.alpha_pattern = _plain_alphas(lora, adapted_layers(skeleton), adapter)
    return exported


def _plain_alphas(lora: LoraConfig, layers: dict[str, LoraLayer], adapter: str) -> tuple[float, dict[str, float]]:
    """The `lora_alpha` and `alpha_pattern` that give each layer its rsLoRA scale when they are divided by the rank."""

    def plain(alpha: float, rank: int) -> float:
        return int_if_whole(alpha * math.sqrt(rank))

    default = plain(lora.lora_alpha, lora.r)
    wanted = {name: plain(layer.lora_alpha[adapter], layer.r[adapter]) for name, layer in layers.items()}
    # In the order of the saved file, since the first pattern that matches wins.
    patterns = {
        key: plain(lora.alpha_pattern.get(key, lora.lora_alpha), lora.rank_pattern.get(key, lora.r))
        for key in sorted({*lora.rank_pattern, *lora.alpha_pattern})
    }
    if all(patterns.get(get_pattern_key(patterns, name), default) == alpha for name, alpha in wanted.items()):
        return default, patterns
    # The patterns of an `init_adapter` can overlap.
    return default, {re.escape(name): alpha for name, alpha in wanted.items() if alpha != default}
