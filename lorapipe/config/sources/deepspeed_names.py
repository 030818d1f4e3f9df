"""DeepSpeed's settings by their dotted names: which equal a key of ours, and what becomes of the others."""

import re
from typing import Any

from lorapipe.config.findings import show
from lorapipe.errors import did_you_mean

EQUALS = {
    "train_micro_batch_size_per_gpu": "micro_batch_size_per_gpu",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "train_batch_size": "global_batch_size",
    "gradient_clipping": "gradient_clipping",
    "steps_per_print": "steps_per_print",
    "zero_optimization.stage": "zero_stage",
    "optimizer.params.lr": "optimizer.lr",
    "optimizer.params.eps": "optimizer.eps",
    "optimizer.params.weight_decay": "optimizer.weight_decay",
}
DTYPES = {"bf16.enabled": "bfloat16", "fp16.enabled": "float16"}
_AS_WE_DO = {
    "fp16.loss_scale": 0,
    "gradient_predivide_factor": 1,
    "gradient_allreduce_op": "mean",
    "optimizer.params.adam_w_mode": True,
    "optimizer.params.bias_correction": True,
    "scheduler.params.warmup_type": "linear",
    "scheduler.params.warmup_min_lr": 0,
    "scheduler.params.warmup_min_ratio": 0,
    "scheduler.params.last_batch_iteration": -1,
    "tensor_parallel.autotp_size": 0,
    "pipeline.activation_checkpoint_interval": 0,
}
"""Settings that are accepted at this one value."""
_TUNING = re.compile(
    r"""(?x) wall_clock_breakdown | memory_breakdown | dump_state | log_level | disable_python_gc | disable_allgather
    | zero_allow_untested_optimizer | zero_force_ds_cpu_optimizer | prescale_gradients | sparse_gradients
    | graph_harvesting | use_data_before_expert_parallelism
    | (flops_profiler | comms_logger | comms_config | monitor_config | tensorboard | csv_monitor | timers | aio) \..*
    | compile\.(?!offload_(activation|opt_states|parameters)$).*
    | checkpoint\.(tag_validation | use_node_local_storage | parallel_write\..*)
    | pipeline\.(pipe_partitioned | grad_partitioned | use_reentrant)
    | activation_checkpointing\.( number_checkpoints | contiguous_memory_optimization | profile
        | synchronize_checkpoint_boundary )
    | fp16\.(initial_scale_power | loss_scale_window | (consecutive_)?hysteresis | min_loss_scale | auto_cast)
    | bf16\.immediate_grad_update
    | optimizer\.(legacy_fusion | params\.(torch_adam | fused | foreach))
    | zero_optimization\.( \w*bucket_size | overlap_comm | contiguous_gradients | allgather_partitions | reduce_scatter
        | round_robin_gradients | sub_group_size | ignore_unused_parameters | use_multi_rank_bucket_allreduce
        | zero_hpz_partition_size | memory_efficient_linear | parameter_alignment | legacy_stage1 | elastic_checkpoint
        | load_from_fp32_weights | pipeline_loading_checkpoint | override_module_apply | log_trace_cache_warnings
        | enable_sanity_checks | retain_gpu_grad_partition_until_step | leaf_module\..*
        | cpu_offload_use_pin_memory | offload_(param|optimizer)\.(?!device$)\w+
        | stage3_\w+ | (param|model)_persistence_threshold | max_live_parameters | max_reuse_distance
        | gather_(16bit|fp16)_weights_on_model_save | module_granularity_threshold | use_all_reduce_for_fetch_params
        | allgather_sequential )"""
)
_INSTEAD = {
    "offload": "To save memory, use more pipeline_stages, offload_mlp_to_cpu or an 8-bit optimizer.",
    "activation_checkpoint": "Use activation_checkpointing in the TOML file.",
    "tensor_parallel": "To split the model over GPUs, use pipeline_stages.",
    "wandb": "Use [wandb] in the TOML file.",
}


def is_comment(name: str) -> bool:
    """JSON has no comments, so people write them as keys, which DeepSpeed passes over."""
    return name.startswith(("_", "#", "//")) or name.lower() in ("comment", "comments", "$schema")


def usual_spelling(name: str) -> str:
    """The one name of a setting that DeepSpeed reads under two."""
    name = re.sub(r"^bfloat16\.", "bf16.", name)
    return "zero_optimization.stage" if name == "zero_optimization" else name


def is_tuning(name: str, value: Any) -> bool:
    """Whether a setting leaves the result alone, and asks for no memory to be moved off the GPU."""
    return name not in _AS_WE_DO and (value is False or _TUNING.fullmatch(name) is not None)


def refusal(name: str, value: Any) -> str | None:
    """For a setting that is neither translated nor tuning. None if lorapipe does what it says anyway."""
    if name in _AS_WE_DO and value == _AS_WE_DO[name]:
        return None
    hint = next((f" {advice}" for word, advice in _INSTEAD.items() if word in name), "")
    if name in DTYPES:
        return f'{name} = {show(value)} must be true, false or "auto".'
    if name in _AS_WE_DO:
        hint = hint or f" Only {show(_AS_WE_DO[name])} is."
    hint = hint or did_you_mean(name, [*EQUALS, *DTYPES, *_AS_WE_DO]) or " Remove it."
    return f"{name} = {show(value)} is not supported.{hint}"
