"""What a resumed run may change in its config, and what it may not."""

import hashlib
import json
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from lorapipe.config import Config


class Kind(Enum):
    FREE = auto()
    """Changes where and how the run is computed, watched or saved, and not what it learns."""
    EVAL = auto()
    """Changes what the eval loss measures, so the best loss starts afresh."""
    RECIPE = auto()
    """Changes the steps to come."""
    OBJECTIVE = auto()
    """Both of the last two."""
    OPTIMIZER = auto()
    """Changes the form of the optimizer's state, so it needs `load_optimizer_states = false`."""
    PLAN = auto()
    """Changes an epoch's list of micro-batches, so it may change only between epochs."""
    DATA = auto()
    """May change as long as the rows come out the same, as when a file has moved."""
    WEIGHTS = auto()
    """May change as long as the weights that it points to are the same."""
    FIXED = auto()
    """Changes what the saved weights mean."""


_KEYS = {
    Kind.FREE: """
        trust_remote_code attn_implementation cache_dir
        pipeline_stages stage_layers use_column_major_topology pipeline_schedule zero_stage gpu_memory_gib
        check_memory timeout_seconds activation_checkpointing offload_mlp_to_cpu
        run_name eval_steps eval_before_first_step eval_after_last_step eval_gradient_accumulation_steps
        logging_steps steps_per_print wandb
        output_dir save_steps save_every_n_epochs save_dtype checkpoint_on_save save_checkpoint_on_epoch_end
        checkpoint_steps checkpoint_every_n_minutes keep_states resume_from_checkpoint load_optimizer_states
        hub after_export
        quantization.bnb.bnb_4bit_compute_dtype quantization.bnb.bnb_4bit_quant_storage
        quantization.hqq.compute_dtype quantization.hqq.view_as_float
        quantization.hqq.quant_zero quantization.hqq.quant_scale
    """,
    Kind.EVAL: "eval_datasets eval_max_rows",
    Kind.RECIPE: """
        epochs max_steps gradient_accumulation_steps global_batch_size gradient_clipping
        lr_scheduler warmup_steps warmup_ratio lr_decay_steps lr_polynomial_power lr_step_factor force_constant_lr
        optimizer.lr optimizer.lr_min optimizer.beta1 optimizer.beta2 optimizer.eps optimizer.weight_decay
        optimizer.use_loraplus optimizer.loraplus_lr_ratio
        model_weight_dtype lora_dropout scale_weight_norms sliding_window
    """,
    Kind.OBJECTIVE: """
        loss_reduction loss_type focal_loss_gamma load_balancing_loss_coef rl.dpo_beta rl.orpo_lambda
    """,
    Kind.OPTIMIZER: "optimizer.type optimizer.kahan_sum lora_weight_dtype",
    Kind.PLAN: "micro_batch_size_per_gpu batch_size_tokens group_by_length sample_packing share_prefixes",
    Kind.DATA: """
        datasets dataset_combination_mode dataset_interleave_stopping_strategy
        chat_template chat_template_date tokenizer
    """,
    Kind.WEIGHTS: "model init_adapter",
    Kind.FIXED: """
        model_revision seed rl.method
        lora_rank lora_alpha target_modules layers_to_transform use_dora use_rslora modules_to_save
        full_fine_tune from_scratch add_tokens rope_scaling rope_theta max_position_embeddings
        load_in_4bit quantization.bnb.load_in_4bit quantization.bnb.load_in_8bit quantization.bnb.bnb_4bit_quant_type
        quantization.bnb.bnb_4bit_use_double_quant quantization.bnb.llm_int8_threshold
        quantization.bnb.llm_int8_skip_modules quantization.bnb.llm_int8_enable_fp32_cpu_offload
        quantization.bnb.llm_int8_has_fp16_weight
        quantization.hqq.nbits quantization.hqq.group_size quantization.hqq.axis quantization.hqq.skip_modules
        quantization.hqq.dynamic_config
    """,
}
KINDS = {key: kind for kind, keys in _KEYS.items() for key in keys.split()}
"""A dotted key stands for one value of a table, and a plain key for all that is under it."""


@dataclass(frozen=True)
class Change:
    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        return f"{self.key}: {_shown(self.before)} -> {_shown(self.after)}"


def settings(config: Config) -> dict[str, Any]:
    """The config by dotted key, in JSON values, with two ways of saying one thing made equal."""
    bnb = config.bnb and config.bnb.model_copy(update={"load_in_4bit": config.bnb.bits == 4})
    targets = config.target_modules
    config = config.model_copy(
        update={
            "load_in_4bit": bool(bnb and bnb.load_in_4bit),
            "quantization": config.quantization.model_copy(update={"bnb": bnb}),
            "optimizer": config.optimizer.model_copy(update={"lr": config.peak_lr}),
            "lora_alpha": config.lora_alpha or config.lora_rank,
            "layers_to_transform": config.layer_indices and sorted(config.layer_indices),
            "target_modules": targets if isinstance(targets, str) else sorted(targets),
            "modules_to_save": sorted(config.modules_to_save),
        }
    )
    return {key: _plain(config.lookup(key)) for key in KINDS}


def compare(saved: dict[str, Any], current: dict[str, Any]) -> list[Change]:
    """A key that is newer than the saved settings had its default then."""
    before = _defaults() | saved
    return [Change(key, before[key], after) for key, after in current.items() if before[key] != after]


def kind_of(change: Change, config: Config) -> Kind:
    """The key's kind, where the rest of the config does not make it stricter or milder."""
    if change.key == "model_weight_dtype" and config.full_fine_tune:
        return Kind.OPTIMIZER
    if change.key == "micro_batch_size_per_gpu" and config.batch_size_tokens:
        return Kind.RECIPE
    rows_go_alone = config.micro_batch_size_per_gpu == 1 and not config.batch_size_tokens
    if change.key in ("sample_packing", "share_prefixes") and rows_go_alone:
        return Kind.RECIPE
    return KINDS[change.key]


def recipe_digest(config: Config, data_fingerprint: str, weights: dict[str, str]) -> str:
    """Equal for two configs that train the same model, wherever their files lie."""
    kinds = set(Kind) - {Kind.FREE, Kind.EVAL, Kind.DATA}
    return _digest(config.model_copy(update=weights), kinds, data_fingerprint)


def eval_digest(config: Config) -> str:
    """Equal for two configs of one run whose eval losses can be compared."""
    return _digest(config, {Kind.EVAL, Kind.OBJECTIVE})


def weight_fingerprints(config: Config) -> dict[str, str]:
    """A digest of samples from each local folder of weights: it knows a moved folder, and notices a refilled one."""
    fingerprints = {}
    for key, folder in {"model": config.model, "init_adapter": config.init_adapter}.items():
        if folder and (files := sorted(filter(Path.is_file, Path(folder).glob("*.safetensors")))):
            fingerprints[key] = hashlib.sha256(b"".join(map(_samples, files))).hexdigest()
    return fingerprints


def _samples(path: Path, count: int = 256, length: int = 64) -> bytes:
    size = path.stat().st_size
    samples = []
    with path.open("rb", buffering=0) as file:
        for index in range(count):
            file.seek(size * index // count)
            samples.append(file.read(length))
    return b"".join(samples)


def _digest(config: Config, kinds: set[Kind], *more: str) -> str:
    # Defaults are left out, so that a new key does not change the digest of an old run.
    chosen = {change.key: change.after for change in compare({}, settings(config)) if KINDS[change.key] in kinds}
    return hashlib.sha256(json.dumps([chosen, more], sort_keys=True).encode()).hexdigest()[:16]


def _defaults() -> dict[str, Any]:
    return settings(Config.model_construct(model="", output_dir=Path(), datasets=()))


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", exclude_defaults=True)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return to_jsonable_python(value)


def _shown(value: Any) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 300 else f"{text[:300]}..."
