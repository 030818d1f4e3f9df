"""Keys that have no effect given the others, and values that are changed for the user. Neither passes in silence."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from lorapipe.config.findings import Findings, listed, show
from lorapipe.config.schema import Config
from lorapipe.objectives import RowKind

Unused = Iterator[tuple[str, list[str]]]
"""Each is a reason, and the keys that it leaves without effect."""


def adjust(config: Config, findings: Findings) -> Config:
    """Make good what qlora-pipe allowed and lorapipe cannot take as it is."""
    changes: dict[str, Any] = {}
    if config.lora_weight_dtype == "float16" and not config.full_fine_tune:
        changes["lora_weight_dtype"] = "float32"
        findings.notice(
            "lora_weight_dtype = 'float16' would lose small updates, so the adapters train in float32. "
            "Use 'float32' or 'bfloat16'; save_dtype = 'float16' exports them in float16."
        )
    # A dataset's name and a row's index identify the row, so a training set and an eval set cannot share a name.
    eval_names = {entry.name for entry in config.eval_datasets}
    taken = eval_names | {entry.name for entry in config.datasets}
    datasets = list(config.datasets)
    for index, entry in enumerate(datasets):
        if entry.name in eval_names:
            name = f"{entry.name}_train"
            while name in taken:
                name += "_"
            datasets[index] = entry.model_copy(update={"name": name})
            findings.notice(f"An eval set is named {show(entry.name)} too, so the training set goes by {show(name)}.")
    return config.model_copy(update=changes | {"datasets": tuple(datasets)})


def give_notices(config: Config, findings: Findings) -> None:
    for reason, keys in unused_keys(config):
        if given := [key for key in keys if config.is_given(key) and _asks_for_something(config, key)]:
            findings.notice(f"{listed(given)} {'has' if len(given) == 1 else 'have'} no effect {reason}.")
    if config.trains and config.full_fine_tune and config.layers_to_transform:
        findings.notice(
            "Of the decoder layers, only layers_to_transform train. qlora-pipe's full_fine_tune ignored it."
        )
    if hqq := config.quantization.hqq:
        retired = {name for table in (hqq, *hqq.dynamic_config.values()) for name in table.model_fields_set}
        if names := sorted(retired & {"quant_zero", "quant_scale"}):
            findings.notice(f"HQQ has retired {listed(names)}: scales and zero points are never quantized.")


def unused_keys(config: Config) -> Unused:
    of_training = [_model(config), _quantization(config), _recipe(config), _data(config)] if config.trains else []
    return chain(*of_training, _sampling(config))


def _asks_for_something(config: Config, key: str) -> bool:
    """False, 0 and [] ask for nothing, so nothing is lost with them. A rank of 0 asks that the experts be left out."""
    return bool(config.lookup(key)) or key == "expert_lora_rank"


def _model(config: Config) -> Unused:
    ranks = ["lora_rank", "expert_lora_rank"]
    if config.full_fine_tune:
        yield "with full_fine_tune", [*ranks, "lora_alpha", "lora_dropout", "lora_weight_dtype", "use_rslora"]
    elif not config.objective.allows_dropout:
        yield "with [rl], which trains without dropout", ["lora_dropout"]
    if config.init_adapter:
        settings = [*ranks, "lora_alpha", "target_modules", "layers_to_transform", "use_dora", "use_rslora"]
        yield "with init_adapter, which brings its own settings", settings
    if Path(config.model).is_absolute():
        yield "on a model in a local folder", ["model_revision"]
    if config.pipeline_stages == 1:
        yield "with one stage", ["use_column_major_topology"]
        yield "with one stage", ["pipeline_schedule"] * (config.pipeline_schedule == "dualpipev")


def _quantization(config: Config) -> Unused:
    if bnb := config.quantization.bnb:
        keys = [f"quantization.bnb.{name}" for name in type(bnb).model_fields]
        if bnb.bits is None:
            yield "with load_in_4bit = false", keys
        elif bnb.bits == 8:
            yield "with load_in_8bit", [key for key in keys if "bnb_4bit" in key]
        else:
            yield "at four bits", ["quantization.bnb.llm_int8_threshold"]


def _recipe(config: Config) -> Unused:
    decay = ["lr_decay_steps", "optimizer.lr_min"]
    if config.force_constant_lr is not None:
        yield "with force_constant_lr", ["optimizer.lr", "lr_scheduler", "warmup_steps", "warmup_ratio", *decay]
    elif not config.lr_decays:
        yield f"with lr_scheduler = '{config.lr_scheduler}'", decay
    for scheduler, key in ("polynomial", "lr_polynomial_power"), ("step", "lr_step_factor"):
        if config.lr_scheduler != scheduler:
            yield f"unless lr_scheduler = '{scheduler}'", [key]
    if not config.early_stopping_patience:
        yield "without early_stopping_patience", ["early_stopping_min_delta"]
    elif not config.eval_steps:
        yield "without eval_steps", ["early_stopping_patience"]
    if config.optimizer.type != "adamw_kahan":
        yield "unless optimizer.type = 'adamw_kahan'", ["optimizer.kahan_sum"]
    if not config.optimizer.use_loraplus:
        yield "without optimizer.use_loraplus", ["optimizer.loraplus_lr_ratio"]
    if config.loss_type == "cross_entropy_loss":
        yield "with loss_type = 'cross_entropy_loss'", ["focal_loss_gamma"]
    if not config.rejected_sampling:
        yield "without rejected_sampling", ["rejected_sampling_max_new_tokens"]
    if config.objective.rows == RowKind.PROMPTS:
        names = (f"datasets.{index}.train_on" for index in range(len(config.datasets)))
        yield "on prompts, of which only the samples are trained", list(names)
    if rl := config.rl:
        others = sorted(rl.model_fields_set - {"method", *type(rl.objective).model_fields})
        yield f"with rl.method = '{rl.method}'", [f"rl.{name}" for name in others]


def _sampling(config: Config) -> Unused:
    if config.sampling.temperature == 0:
        filters = [f"sampling.{name}" for name in ("top_k", "min_p", "temperature_last")]
        yield "with sampling.temperature = 0", filters + ["sampling.top_p"] * (config.sampling.top_p < 1)


def _data(config: Config) -> Unused:
    if config.batch_size_tokens:
        yield "with batch_size_tokens", ["micro_batch_size_per_gpu"]
    if not config.sample_packing:
        yield "without sample_packing", ["share_prefixes"]
    if config.dataset_combination_mode != "interleave":
        weights = [f"datasets.{index}.sample_weight" for index in range(len(config.datasets))]
        yield "unless dataset_combination_mode = 'interleave'", ["dataset_interleave_stopping_strategy", *weights]
    for index in range(len(config.eval_datasets)):
        names = "eval_size", "num_repeats", "sample_weight"
        yield "on a set that is only evaluated", [f"eval_datasets.{index}.{name}" for name in names]
    # An Axolotl file may hold out rows of its own.
    may_split = any(entry.eval_size or entry.dataset_path.endswith((".yml", ".yaml")) for entry in config.datasets)
    if not config.eval_datasets and not may_split:
        timing = ("eval_steps", "eval_before_first_step", "eval_after_last_step") if config.sample_prompts else ()
        yield (
            "without an eval set: give a dataset an eval_size, or add [[eval_datasets]]",
            [key for key in Config.model_fields if key.startswith(("eval_", "early_stopping_")) and key not in timing],
        )
