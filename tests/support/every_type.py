"""A tiny random model of every causal type in Transformers."""

import copy
import dataclasses
import re

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from tests.support.tiny import byte_tokenizer
from tests.support.type_settings import BY_TYPE, COMMON, TOWER, WHERE_ON

CAUSAL_TYPES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
REQUIRED = [
    "qwen4_text",
    "qwen4_moe_text",
    "qwen3_5_moe_text",
    "qwen3_next",
    "qwen2_moe",
    "gemma4_text",
    "glm4",
    "glm4_moe",
    "glm4_moe_lite",
    "deepseek_v3",
    "deepseek_v4",
    "llama4_text",
    "granite",
    "granitemoehybrid",
    "nemotron_h",
    "smollm3",
    "olmo3",
    "lfm2",
    "minimax_m2",
    "seed_oss",
    "gpt2",
]
MULTIMODAL = ["gemma4", "glm4v", "glm4v_moe", "llama4", "qwen3_5_moe", "qwen4", "qwen4_moe"]
CANNOT_BUILD = {
    "gemma3n": "Its vision tower needs timm. gemma3n_text builds.",
    "gemma4_assistant": "A draft model: it takes another model's hidden states, keys and values, not tokens.",
    "gemma4_unified_assistant": "A draft model: it takes another model's hidden states, keys and values, not tokens.",
    "musicgen": "It predicts audio codebooks, and AutoModelForCausalLM cannot build it from its own config.",
    "musicgen_melody": "It predicts audio codebooks, and AutoModelForCausalLM cannot build it from its own config.",
    "reformer": "Its backward pass runs only in training mode, where a row must fill its grid of positions exactly.",
}

_RANDOM_RATE = re.compile("dropout|pdrop|layerdrop|jitter")
_SPECIAL_TOKEN = re.compile("_token_(id|index)$")
_TOWER = re.compile("vision|audio|vq")
# Neither the tokenizer nor the test rows use these ids.
_IMAGE_TOKEN, _OTHER_TOKEN = 260, 261


def tiny_config(model_type):
    return _shrunk(CONFIG_MAPPING[model_type], {})


def auto_class(config):
    is_multimodal = config.get_text_config() is not config
    if is_multimodal and config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def save_tiny(folder, model_type):
    config = tiny_config(model_type)
    torch.manual_seed(0)
    model = auto_class(config).from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            _vary(name, tensor, config.get_text_config())
        for module in model.modules():
            # Gemma 4 leaves the scale of its attention scores to this norm. At one, rounding moves its gradients.
            if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
                module.q_norm.weight.mul_(0.3)
    model.save_pretrained(folder, max_shard_size="400KB")
    byte_tokenizer().save_pretrained(folder)
    return folder


def _shrunk(config_class, from_parent, is_tower=False):
    settings = {}
    for field in dataclasses.fields(config_class):
        name, default = field.name, field.default
        if is_tower and name in TOWER:
            settings[name] = TOWER[name]
        elif name in COMMON:
            settings[name] = COMMON[name]
        elif name in WHERE_ON and default is not None:
            settings[name] = WHERE_ON[name]
        elif _RANDOM_RATE.search(name) and isinstance(default, float):
            settings[name] = 0.0
        elif _SPECIAL_TOKEN.search(name) and default is not None:
            settings[name] = _IMAGE_TOKEN if name.startswith("image") else _OTHER_TOKEN
    settings |= copy.deepcopy(BY_TYPE.get(config_class.model_type, {}) | from_parent)
    for name in config_class.sub_configs:
        # A sub-config's class may be left open, or be optional, so the settings or the default config have to show it.
        stated = settings.get(name, {}).pop("model_type", None)
        default = CONFIG_MAPPING[stated]() if stated else getattr(config_class(), name)
        if default is not None or name in settings:
            sub_class = config_class.sub_configs[name] if default is None else type(default)
            settings[name] = _shrunk(sub_class, settings.get(name, {}), is_tower or bool(_TOWER.search(name)))
    return config_class(**settings)


def _vary(name, tensor, config):
    """Move a tensor off a start at which failing to load it, or to use it, would go unseen."""
    if name.endswith("tid2eid"):
        tensor.copy_(torch.rand(len(tensor), config.n_routed_experts).argsort()[:, : tensor.shape[1]])
    elif not tensor.is_floating_point():
        return
    elif name.endswith("A_log"):
        # With the step sizes below, recurrent state lasts for some tens of tokens.
        tensor.uniform_(-1, 0.5)
    elif name.endswith("dt_bias"):
        tensor.uniform_(-3, -2)
    elif name.endswith("igate_preact.bias"):
        # xLSTM's input gates start all but shut, where rounding decides their gradients.
        tensor.uniform_(-1, 1)
    elif tensor.ndim <= 1 or tensor.min() == tensor.max():
        tensor.add_(0.1 * torch.randn_like(tensor))
