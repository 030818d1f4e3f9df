"""What the user may have meant by a key that does not exist."""

import re
from collections.abc import Iterable

from lorapipe.config.findings import Findings
from lorapipe.config.key_types import config_type, dotted, header
from lorapipe.errors import closest_spelling

_OTHER_NAMES = {
    "base_model": "model",
    "model_name_or_path": "model",
    "torch_dtype": "model_weight_dtype",
    "bf16": "model_weight_dtype",
    "fp16": "model_weight_dtype",
    "lora_r": "lora_rank",
    "lora_target_modules": "target_modules",
    "lora_modules_to_save": "modules_to_save",
    "tokenizer_name": "tokenizer",
    "adam_beta1": "optimizer.beta1",
    "adam_beta2": "optimizer.beta2",
    "adam_epsilon": "optimizer.eps",
    "epsilon": "optimizer.eps",
    "learning_rate": "optimizer.lr",
    "betas": "optimizer.beta1",
    "lr_scheduler_type": "lr_scheduler",
    "num_epochs": "epochs",
    "num_train_epochs": "epochs",
    "max_train_steps": "max_steps",
    "max_grad_norm": "gradient_clipping",
    "batch_size": "micro_batch_size_per_gpu",
    "micro_batch_size": "micro_batch_size_per_gpu",
    "train_micro_batch_size_per_gpu": "micro_batch_size_per_gpu",
    "train_batch_size": "global_batch_size",
    "grad_accumulation_steps": "gradient_accumulation_steps",
    "num_warmup_steps": "warmup_steps",
    "num_stages": "pipeline_stages",
    "packing": "sample_packing",
    "per_device_train_batch_size": "micro_batch_size_per_gpu",
    "gradient_checkpointing": "activation_checkpointing",
    "save_total_limit": "keep_states",
    "path": "datasets.N.dataset_path",
    "data_path": "datasets.N.dataset_path",
    "seq_len": "datasets.N.sequence_len",
    "sequence_length": "datasets.N.sequence_len",
    "max_length": "datasets.N.sequence_len",
    "max_seq_length": "datasets.N.sequence_len",
    "val_set_size": "datasets.N.eval_size",
    "bnb_compute_dtype": "quantization.bnb.bnb_4bit_compute_dtype",
    "use_double_quant": "quantization.bnb.bnb_4bit_use_double_quant",
}
"""Other trainers' names for our keys."""


def report_unknown_key(table: str, name: str, findings: Findings) -> None:
    key = dotted(table, name)
    meant = likeliest_key(table, name)
    if meant is None:
        findings.reject(key, f"unknown key {key}. docs/config.md lists the keys.")
        return
    home, _, right_name = meant.rpartition(".")
    if home == table:
        message = f"unknown key {key}. Did you mean '{right_name}'?"
    elif right_name == name:
        message = f"{name} {_misplaced(table, home, findings.origin(key))}"
    else:
        message = f"unknown key {key}. Did you mean '{right_name}'? It {_misplaced(table, home, findings.origin(key))}"
    findings.reject(key, message)
    # Until this is mended, it is no news that the right key is missing.
    if (right_key := meant.replace(".N.", ".0.")) not in findings.origins:
        findings.unreadable.add(right_key)


def likeliest_key(table: str, name: str) -> str | None:
    """One in the same table beats one that is as like elsewhere."""
    tables = dict(config_type().tables())
    own = next(other for other in tables if re.fullmatch(_pattern(other), table))
    word = name.lower().replace("-", "_")
    if word in _OTHER_NAMES:
        home, _, key = _OTHER_NAMES[word].rpartition(".")
        return dotted(table if key in tables[own].keys else home, key)
    near = list(tables[own].keys)
    homes = {key: other for other, key_type in reversed(tables.items()) for key in key_type.keys}
    # `type` in a dataset is its `dataset_type`, not the optimizer's.
    if f"dataset_{word}" in near:
        return dotted(table, f"dataset_{word}")
    if word in homes and word not in near:
        return dotted(homes[word], word)
    if meant := closest_spelling(name, near) or _by_words(word, near):
        return dotted(table, meant)
    if meant := closest_spelling(name, homes) or _by_words(word, homes):
        return dotted(homes[meant], meant)
    return None


def _by_words(name: str, keys: Iterable[str]) -> str | None:
    """The only key that has the same words in another order, or one word more: `min_lr`, `stages`."""
    words = set(name.split("_"))
    found = [key for key in keys if words <= set(key.split("_")) and key.count("_") <= len(words)]
    return found[0] if len(found) == 1 else None


def _pattern(table: str) -> str:
    return re.escape(table).replace("NAME", ".+").replace("N", r"\d+")


def _misplaced(table: str, home: str, origin: int | str | None) -> str:
    if isinstance(origin, str):
        return f"belongs {f'in {header(home)}' if home else 'at the top level'}."
    if home:
        return f"belongs under {header(home)}. Move it there."
    return (
        f"is a top-level key, but it follows {header(table)} and so is part of that. Move it above the first [table]."
    )
