"""The config settings that make a model of any type tiny, and make its mechanisms matter on rows of 61 tokens."""

from tests.support.families import TEXT_MODELS
from tests.support.tiny import VOCAB_SIZE


def _by_name(values):
    return {name: value for names, value in values.items() for name in names.split()}


def _attention(kinds):
    return [f"{kind}_attention" for kind in kinds.split()]


def _yarn(**settings):
    return {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 16, **settings}


# For every config that has a field of that name.
COMMON = _by_name(
    {
        "vocab_size vocab_size_per_layer_input": VOCAB_SIZE,
        "bos_token_id": 256,
        "eos_token_id": 258,
        "hidden_size n_embd d_model emb_dim": 64,
        "intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim ffn_hidden_size": 128,
        "encoder_ffn_dim decoder_ffn_dim": 128,
        "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers": 4,
        "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads": 4,
        "num_key_value_heads swa_num_key_value_heads": 2,
        "swa_num_attention_heads": 4,
        "head_dim swa_head_dim": 16,
        "max_position_embeddings n_positions max_seq_len": 512,
        "initializer_range init_std": 0.1,
        "is_decoder": True,
        # Experts
        "num_experts num_local_experts n_routed_experts moe_num_experts": 8,
        "num_experts_per_tok top_k_experts moe_k moe_topk": 2,
        "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 64,
        "first_k_dense_replace num_dense_layers n_shared_experts num_shared_experts": 1,
        "routed_scaling_factor moe_routed_scaling_factor route_scale router_scaling_factor": 1.5,
        # Latent attention
        "q_lora_rank kv_lora_rank": 32,
        "qk_nope_head_dim v_head_dim": 16,
        "qk_rope_head_dim": 8,
        # Sparse attention. With few heads, whole scores are zero after the ReLU, and top-k breaks such ties freely.
        "index_n_heads indexer_n_heads": 16,
        "index_head_dim indexer_head_dim": 16,
        "index_topk indexer_budget": 8,
        "indexer_compress_ratio": 2,
        "indexer_kv_heads": 1,
        # Recurrent layers
        "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_head_dim": 16,
        "linear_num_key_heads mamba_n_groups mamba_ngroups n_groups": 2,
        "linear_num_value_heads linear_num_heads": 4,
        "mamba_n_heads mamba_num_heads": 8,
        "mamba_d_state ssm_state_size state_size": 8,
        "mamba_chunk_size chunk_size": 16,
        # Multipliers
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.15,
        "logits_scaling": 2.0,
        "query_pre_attn_scalar": 8,
        "hc_lowrank": 16,
    }
)
# Only where the default turns the mechanism on.
WHERE_ON = _by_name(
    {
        "pad_token_id": 259,
        "sliding_window sliding_window_size attention_chunk_size": 7,
        "attn_logit_softcapping swiglu_limit": 1.0,
        "final_logit_softcapping": 2.0,
        "logit_scale": 0.5,
    }
)
# On top of the above, for the towers that text never reaches.
TOWER = _by_name(
    {
        "num_hidden_layers depth encoder_layers": 1,
        "out_hidden_size output_proj_dims": 64,
        "num_position_embeddings position_embedding_size": 16,
        "patch_size": 4,
        "image_size": 16,
    }
)

_LATENT = {"num_key_value_heads": 4}
_GROUPED_ROUTING = {"n_group": 4, "topk_group": 2}
_MULTIMODAL_ROPE = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
    }
}
_QWEN35 = {**_MULTIMODAL_ROPE, "layer_types": _attention("linear full linear full")}
_QWEN4 = {**_MULTIMODAL_ROPE, "layer_types": _attention("linear indexed linear indexed"), "output_gate_type": "sigmoid"}
_NGRAMS = {
    "ple_layer_ids": [3],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 200,
    "make_ngram_vocab_size_divisible_by": 8,
    "split_ngram_parts": 4,
}
_GEMMA4 = {
    "num_hidden_layers": 6,
    "layer_types": _attention("sliding full") * 3,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "final_logit_softcapping": 2.0,
}

# By model type. A dict under the name of a sub-config adds to that sub-config's settings.
BY_TYPE = {
    **TEXT_MODELS,
    "deepseek_v3": {**_LATENT, **_GROUPED_ROUTING, "rope_parameters": _yarn(mscale=1.0, mscale_all_dim=1.0)},
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "layer_types": _attention("sliding compressed_sparse heavily_compressed compressed_sparse"),
        "mlp_layer_types": ["hash_moe", "hash_moe", "moe", "moe"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        "index_topk": 3,
        "partial_rotary_factor": 0.5,
        "rope_parameters": _yarn(),
        "o_groups": 2,
        "o_lora_rank": 32,
    },
    "gemma4": {"vision_config": {}},
    "gemma4_text": {**_GEMMA4, "hidden_size_per_layer_input": 16, "enable_moe_block": True},
    "glm4_moe": {"head_dim": 16, "attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": _LATENT,
    "granitemoehybrid": {"layer_types": _attention("linear full linear full"), "position_embedding_type": "nope"},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "block_multiple_of": 64},
    "llama4": {"vision_config": {"intermediate_size": 256, "vision_output_dim": 64}},
    "llama4_text": {"interleave_moe_layer_step": 2, "no_rope_layer_interval": 3, "floor_scale": 8, "attn_scale": 0.3},
    "llama4_vision_model": {"projector_input_dim": 64, "projector_output_dim": 64},
    "minimax_m2": {"rotary_dim": 8},
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp", "linear_attention", "moe"],
        "moe_shared_expert_intermediate_size": 128,
        "moe_latent_size": 32,
    },
    "olmo3": {"rope_parameters": {"sliding_attention": {"rope_type": "default"}, "full_attention": _yarn()}},
    "qwen2_moe": {"mlp_only_layers": [1], "use_sliding_window": True},
    "qwen3_5_moe_text": _QWEN35,
    "qwen3_next": {"layer_types": _attention("linear full linear full"), "mlp_only_layers": [1]},
    "qwen4_moe_text": {**_QWEN4, **_NGRAMS},
    "qwen4_text": _QWEN4,
    "smollm3": {"no_rope_layer_interval": 2},
}
