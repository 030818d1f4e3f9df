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
        "encoder_ffn_dim decoder_ffn_dim dff d_inner dim_ff": 128,
        "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers": 4,
        "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads": 4,
        "attention_heads swa_num_attention_heads": 4,
        "num_key_value_heads swa_num_key_value_heads": 2,
        "head_dim swa_head_dim dim_head kv_channels": 16,
        "rotary_dim": 8,
        "max_position_embeddings n_positions max_seq_len": 512,
        "initializer_range init_std": 0.1,
        "is_decoder": True,
        "hidden_size_per_layer_input hc_lowrank": 16,
        # Experts
        "num_experts num_local_experts n_routed_experts moe_num_experts": 8,
        "num_experts_per_tok top_k_experts moe_k moe_topk moe_top_k": 2,
        "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 64,
        "shared_experts_intermediate_size expert_ffn_hidden_size": 64,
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
    }
)
# Only where the default turns the mechanism on.
WHERE_ON = _by_name(
    {
        "pad_token_id": 259,
        "sliding_window sliding_window_size attention_chunk_size": 7,
        "attention_window_size local_attention_window_len window_size": 7,
        "unpadded_vocab_size": VOCAB_SIZE - 2,
        "attn_logit_softcapping swiglu_limit mlp_gate_softcap mlp_up_softcap": 1.0,
        "final_logit_softcapping logits_soft_cap output_logit_soft_cap gate_soft_cap": 2.0,
        "logit_scale": 0.5,
    }
)
# On top of the above, for the towers that text never reaches.
TOWER = _by_name(
    {
        "num_hidden_layers depth encoder_layers num_blocks": 1,
        "out_hidden_size output_proj_dims adapter_in_dim adapter_input_size adapter_out_dim": 64,
        "num_position_embeddings position_embedding_size": 16,
        "patch_size": 4,
        "image_size": 16,
    }
)

_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_SLIDING = {"layer_types": _attention("sliding full sliding full")}
_HYBRID = {"layer_types": _attention("linear full linear full")}
_DENSE_FIRST = {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}
_LATENT = {"num_key_value_heads": 4}
_GROUPED_ROUTING = {"n_group": 4, "topk_group": 2}
_DEEPSEEK = {**_LATENT, **_GROUPED_ROUTING, "rope_parameters": _yarn(mscale=1.0, mscale_all_dim=1.0)}
_MULTIMODAL_ROPE = {"rope_parameters": {**_ROPE, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}}
_QWEN4 = {**_MULTIMODAL_ROPE, "layer_types": _attention("linear indexed linear indexed"), "output_gate_type": "sigmoid"}
_NGRAMS = {
    "ple_layer_ids": [3],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 200,
    "make_ngram_vocab_size_divisible_by": 8,
    "split_ngram_parts": 4,
}
_SHARED_KEYS = {"num_hidden_layers": 6, "layer_types": _attention("sliding full") * 3, "num_kv_shared_layers": 2}
_GEMMA4 = {
    **_SHARED_KEYS,
    "use_double_wide_mlp": True,
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "final_logit_softcapping": 2.0,
}
_GRANITE_SLIDING = {"layer_rope_theta": [0, 1e4, 1e4, 1e3]}
_INKLING = {"layer_types": ["hybrid_sliding", "hybrid"] * 2, "rel_extent": 12, "log_scaling_n_floor": 8}
_INKLING2 = {**_INKLING, "n_layers_per_attn_res_block": 2, "qk_l2_clip_threshold": 3.0, "rel_l2_clip_threshold": 3.0}
_ZAMBA = {"num_key_value_heads": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2}

# By model type. A dict under the name of a sub-config adds to that sub-config's settings.
BY_TYPE = {
    **TEXT_MODELS,
    "afmoe": {"mup_enabled": True},
    "axk1": _DEEPSEEK,
    "axk2": _DEEPSEEK,
    "bailing_hybrid": {
        **_LATENT,
        **_GROUPED_ROUTING,
        **_HYBRID,
        "expert_swiglu_limit_list": [0, 0, 1.2, 1.2],
        "share_expert_swiglu_limit_list": [0, 0, 0, 1.2],
    },
    "bamba": {"attn_layer_indices": [1, 3]},
    "beam": {**_GROUPED_ROUTING, **_SLIDING, **_DENSE_FIRST},
    "blt": {
        "encoder_hash_byte_group_vocab": 100,
        "encoder_config": {"hidden_size_global": 128, "num_hidden_layers": 1},
        "decoder_config": {"hidden_size_global": 128},
        "global_config": {"hidden_size": 128},
        "patcher_config": {"num_hidden_layers": 1},
        # About the median entropy of the random patcher, so that patches have several lengths.
        "patching_threshold": 5.07,
    },
    "cohere2_moe": {"first_k_dense_replace": 1, "sliding_window_pattern": 2, "prefix_dense_intermediate_size": 192},
    "cohere_compass_text": {
        **_SLIDING,
        "logit_scale": 0.5,
        "rope_parameters": {"sliding_attention": {**_ROPE, "mrope_section": [4, 2, 2]}, "full_attention": None},
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "clip_qkv": 1.0, "rope_theta": 1e4}},
    "deepseek_v2": {**_DEEPSEEK, "topk_method": "group_limited_greedy", "n_group": 2, "topk_group": 1},
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK,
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
    "doge": {"keep_window_size": 12},
    "dory": {**_SLIDING, "n_input_layers": 1, "n_output_layers": 1, "ngpt_alpha_init": 0.3},
    "dots1": {"max_window_layers": 2},
    "dots3_note_audio_encoder": {"downsample_hidden_size": 8},
    "dots3_note_text": {
        **_LATENT,
        "head_dim": 24,
        "sliding_window": 7,
        **_by_name(
            {
                "swa_num_attention_heads swa_num_key_value_heads": 2,
                "swa_q_lora_rank swa_kv_lora_rank swa_head_dim": 32,
                "swa_qk_nope_head_dim swa_v_head_dim": 16,
            }
        ),
    },
    "dots3_note_vision_encoder": {"mlp_layer_types": ["dense"]},
    "emu3": {"vocabulary_map": {"<image>": 260, "<|extra_200|>": 261}},
    "emu3_vqgan": {"codebook_size": 16, "base_channels": 32, "channel_multiplier": [1, 2], "num_res_blocks": 1},
    "ergo": {"first_dense_intermediate_size": 192},
    "falcon_h1": {
        "mamba_d_ssm": 128,
        "mamba_rms_norm": True,
        "mlp_multipliers": [0.8, 1.2],
        "ssm_multipliers": [0.8, 1.2, 0.9, 1.1, 0.7],
        **_by_name(
            {
                "lm_head_multiplier key_multiplier attention_out_multiplier ssm_out_multiplier": 0.7,
                "attention_in_multiplier ssm_in_multiplier": 1.2,
            }
        ),
    },
    "gemma3n_text": {**_SHARED_KEYS, "laurel_rank": 16, "activation_sparsity_pattern": [0.8] * 2 + [0.0] * 4},
    "gemma4": {"vision_config": {}},
    "gemma4_assistant": {
        "text_config": _by_name(
            {
                "hidden_size_per_layer_input vocab_size_per_layer_input num_kv_shared_layers": 0,
                "enable_moe_block use_double_wide_mlp": False,
                "model_type": "gemma4_text",
            }
        )
    },
    "gemma4_text": {**_GEMMA4, "enable_moe_block": True},
    "gemma4_unified_text": _GEMMA4,
    "glm4_moe": {"head_dim": 16, "attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": _LATENT,
    "glm4v_moe_text": _MULTIMODAL_ROPE,
    "glm4v_text": _MULTIMODAL_ROPE,
    "glm_moe_dsa": {**_LATENT, "indexer_types": ["full", "shared"] * 2},
    "got_ocr2": {"vision_config": {"mlp_dim": 64, "output_channels": 16}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granite_swa": _GRANITE_SLIDING,
    "granitemoe_swa": _GRANITE_SLIDING,
    "granitemoehybrid": {**_HYBRID, "position_embedding_type": "nope"},
    "inkling2_loop_text": {
        **_INKLING2,
        "num_hidden_layers": 6,
        "layer_types": ["hybrid_sliding", "hybrid"] * 3,
        "loop_layer_index_start": 2,
        "loop_layer_index_end": 4,
        "loop_gate_rank": 16,
    },
    "inkling2_text": _INKLING2,
    "inkling_text": {**_INKLING, **_DENSE_FIRST, "logits_mup_width_multiplier": 2.0},
    "jamba": {"attn_layer_period": 3, "attn_layer_offset": 0},
    "kimi_linear": {**_LATENT, **_HYBRID},
    "kolibri1": _SLIDING,
    "kolibri1_1": {
        "num_hidden_layers": 6,
        "layer_types": _attention("sliding indexed") * 3,
        "mlp_only_intermediate_size": 128,
        "index_pool_size": 16,
        "index_compression": 2,
        "index_num_heads": 2,
        "index_num_local_tokens": 4,
        "index_num_sink_tokens": 2,
    },
    "laguna": {**_SLIDING, "num_attention_heads_per_layer": [6, 4, 6, 4]},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "block_multiple_of": 64},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm3": {"layer_types": ["conv", "sliding_attention", "conv", "full_attention"]},
    "llama4_text": {"interleave_moe_layer_step": 2, "no_rope_layer_interval": 3, "floor_scale": 8, "attn_scale": 0.3},
    "llama4_vision_model": {
        "intermediate_size": 256,
        **_by_name({"vision_output_dim projector_input_dim projector_output_dim": 64}),
    },
    "longcat_flash": {**_LATENT, "head_dim": 8, "zero_expert_num": 2},
    "mamba2": {"num_heads": 8},
    "mellum": _SLIDING,
    "minicpm3": {**_LATENT, "dim_model_base": 32},
    "minimax": {
        "block_size": 16,
        **_by_name(
            {
                "full_attn_alpha_factor linear_attn_alpha_factor mlp_alpha_factor": 1.3,
                "full_attn_beta_factor linear_attn_beta_factor mlp_beta_factor": 0.8,
            }
        ),
    },
    "minimax_m2": {"rotary_dim": 8},
    "minimax_m3_vl_text": {
        **_DENSE_FIRST,
        "layer_types": _attention("full indexed indexed indexed"),
        "index_n_heads": 2,
        "index_block_size": 4,
        "index_topk_blocks": 3,
    },
    "mllama_text_model": {"num_hidden_layers": 5, "cross_attention_layers": [2]},
    "mllama_vision_model": {"num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 128},
    "modernbert-decoder": {"local_attention": 14},
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp", "linear_attention", "moe"],
        "moe_shared_expert_intermediate_size": 128,
        "moe_latent_size": 32,
    },
    "olmo": {"clip_qkv": 1.0},
    "olmo3": {"rope_parameters": {"sliding_attention": {"rope_type": "default"}, "full_attention": _yarn()}},
    "phi4_multimodal_audio": _by_name({"ext_pw_out_channel depthwise_separable_out_channel nemo_conv_channels": 64}),
    "phi4_multimodal_vision": {"crop_size": 16},
    "phimoe": {"sliding_window": 7},
    "prophetnet": {
        "pad_token_id": 0,
        **_by_name(
            {"num_encoder_layers num_decoder_layers num_encoder_attention_heads num_decoder_attention_heads": 4}
        ),
    },
    "qwen2_moe": {"mlp_only_layers": [1], "use_sliding_window": True},
    "qwen3_5_moe_text": {**_MULTIMODAL_ROPE, **_HYBRID},
    "qwen3_next": {**_HYBRID, "mlp_only_layers": [1]},
    "qwen4_exp_text": {**_QWEN4, **_NGRAMS},
    "qwen4_moe_text": {**_QWEN4, **_NGRAMS},
    "qwen4_text": _QWEN4,
    "recurrent_gemma": {"w_init_variance_scale": 1.0},
    "rembert": {"input_embedding_size": 32, "output_embedding_size": 128},
    "roc_bert": {
        "pronunciation_embed_dim": 16,
        "shape_embed_dim": 16,
        "pronunciation_vocab_size": VOCAB_SIZE,
        "shape_vocab_size": VOCAB_SIZE,
    },
    "sarvam_mla": _LATENT,
    "smollm3": {"no_rope_layer_interval": 2},
    "starcoder2": {"sliding_window": 7},
    "whisper": {"begin_suppress_tokens": None},
    "xlm": {"causal": True},
    "xlnet": {"attn_type": "uni"},
    "xmod": {"default_language": "en_XX"},
    "youtu": _LATENT,
    "zamba": _ZAMBA,
    "zamba2": {**_ZAMBA, "use_mem_rope": True, "use_shared_attention_adapter": True, "adapter_rank": 8},
    "zaya": {"num_experts_per_tok": 1, "router_hidden_size": 64},
}
