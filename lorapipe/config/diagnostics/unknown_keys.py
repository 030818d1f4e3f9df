"""What the user may have meant by a key that does not exist."""

import re
from difflib import SequenceMatcher

from lorapipe.config.findings import Findings
from lorapipe.config.key_types import config_type, dotted, header

MIN_LIKENESS = 0.7

_OTHER_NAMES = {
    "base_model": "model",
    "model_name_or_path": "model",
    "torch_dtype": "model_weight_dtype",
    "bf16": "model_weight_dtype",
    "fp16": "model_weight_dtype",
    "lora_r": "lora_rank",
    "learning_rate": "optimizer.lr",
    "betas": "optimizer.beta1",
    "lr_scheduler_type": "lr_scheduler",
    "num_epochs": "epochs",
    "num_train_epochs": "epochs",
    "max_train_steps": "max_steps",
    "max_grad_norm": "gradient_clipping",
    "batch_size": "micro_batch_size_per_gpu",
    "per_device_train_batch_size": "micro_batch_size_per_gpu",
    "gradient_checkpointing": "activation_checkpointing",
    "save_total_limit": "keep_states",
    "path": "datasets.N.dataset_path",
    "max_length": "datasets.N.sequence_len",
    "max_seq_length": "datasets.N.sequence_len",
    "val_set_size": "datasets.N.eval_size",
    "bnb_compute_dtype": "quantization.bnb.bnb_4bit_compute_dtype",
    "use_double_quant": "quantization.bnb.bnb_4bit_use_double_quant",
}
"""Other trainers' names for our keys."""


def report_unknown_key(table: str, name: str, findings: Findings) -> None:
    key = dotted(table, name)
    if name.startswith("rejected_sampling") or key == "sampling":
        findings.reject(key, f"{name} belongs to qlora-pipe's rejected sampling, which lorapipe lacks. Remove it.")
        return
    meant = _meant(table, name)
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


def _meant(table: str, name: str) -> str | None:
    """The likeliest key. One in the same table beats one that is as like elsewhere."""
    tables = dict(config_type().tables())
    own = next(other for other in tables if re.fullmatch(_pattern(other), table))
    word = name.lower().replace("-", "_")
    if word in _OTHER_NAMES:
        home, _, key = _OTHER_NAMES[word].rpartition(".")
        return dotted(table if key in tables[own].keys else home, key)
    scored = [
        (_likeness(word, key, is_near=other == own), dotted(table if other == own else other, key))
        for other, key_type in tables.items()
        for key in key_type.keys
    ]
    likeness, best = max(scored, key=lambda pair: pair[0])
    return best if likeness >= MIN_LIKENESS else None


def _pattern(table: str) -> str:
    return re.escape(table).replace("NAME", ".+").replace("N", r"\d+")


def _likeness(word: str, key: str, *, is_near: bool) -> float:
    ratio = SequenceMatcher(None, word, key).ratio()
    if not is_near:
        return ratio if ratio > 0.8 else 0
    # `type` in a dataset is its `dataset_type`, not the optimizer's.
    return (1 if key == f"dataset_{word}" else ratio) + 0.05


def _misplaced(table: str, home: str, origin: int | str | None) -> str:
    if isinstance(origin, str):
        return f"belongs {f'in {header(home)}' if home else 'at the top level'}."
    if home:
        return f"belongs under {header(home)}. Move it there."
    return (
        f"is a top-level key, but it follows {header(table)} and so is part of that. Move it above the first [table]."
    )
