"""A tiny model of each family, with windows shorter than the test rows and caps small enough to bite."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.tiny import SHAPE, byte_tokenizer, save_tiny_model, with_lasting_state

_MIXED = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"] * 2}
_EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 64}
_GEMMA = {**_MIXED, "query_pre_attn_scalar": 8}
_QWEN35 = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

TEXT_MODELS = {
    "llama": {"attention_bias": True},
    "mistral": {"sliding_window": 7},
    "ministral3": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 32.0,
            "original_max_position_embeddings": 16,
            "llama_4_scaling_beta": 0.3,
        }
    },
    "mixtral": {**_EXPERTS, "num_local_experts": 4, "sliding_window": 7},
    "qwen2": {**_MIXED, "use_sliding_window": True},
    "cohere": {"logit_scale": 0.5, "tie_word_embeddings": True, "use_qk_norm": True},
    "phi3": {"sliding_window": 7},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, "tie_word_embeddings": True},
    "olmoe": {**_EXPERTS, "num_experts": 4},
    "olmo2": {},
    "cohere2": {**_MIXED, "logit_scale": 0.5},
    "gemma3_text": {**_GEMMA, "final_logit_softcapping": 2.0, "tie_word_embeddings": True},
    "qwen3": {**_MIXED, "use_sliding_window": True},
    "qwen3_moe": {**_EXPERTS, "num_experts": 4, "moe_intermediate_size": 64, "mlp_only_layers": [1]},
    "gpt_oss": {**_MIXED, **_EXPERTS, "num_local_experts": 4, "max_position_embeddings": 131072},
    "qwen3_5_text": _QWEN35,
}
MULTIMODAL_MODELS = {
    "gemma3": ({**_GEMMA, "final_logit_softcapping": 2.0}, {**_VISION, "image_size": 32, "patch_size": 2}),
    "mistral3": ({"sliding_window": 7}, {**_VISION, "head_dim": 8, "image_size": 28}),
    "qwen3_5": (_QWEN35, {**_VISION, "depth": 1, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 4}),
}
FAMILIES = [*TEXT_MODELS, *MULTIMODAL_MODELS]


def save_family(folder, model_type):
    if model_type in TEXT_MODELS:
        return save_tiny_model(folder, model_type, **TEXT_MODELS[model_type])
    text, vision = MULTIMODAL_MODELS[model_type]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, text_config={**SHAPE, **text}, vision_config=vision)
    with_lasting_state(AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder
