"""Every config key of release 0.1.0, with its default and its choices."""

import json
from datetime import date
from pathlib import Path

import pytest

from lorapipe.config import load_config
from tests.support.runs import to_toml, write_config

REQUIRED = object()
DTYPES = ("float32", "bfloat16", "float16")

# Each key has its default, and then other values: every choice, and one of each form that the key takes.
TOP_LEVEL = {
    "model": (REQUIRED, "owner/other", Path("folder")),
    "model_revision": (None, "v1"),
    "tokenizer": (None, "owner/tokenizer", Path("folder")),
    "trust_remote_code": (False, True),
    "model_weight_dtype": (None, *DTYPES),
    "attn_implementation": ("auto", "flash_attention_2", "sdpa", "eager"),
    "load_in_4bit": (False, True),
    "lora_rank": (16, 8),
    "lora_alpha": (None, 32, 0.5),
    "lora_dropout": (0.0, 0.05),
    "lora_weight_dtype": ("float32", "bfloat16"),
    "target_modules": ("all-linear", ["q_proj", "v_proj"], r".*\.q_proj"),
    "layers_to_transform": (None, "0:3,16:31", [0, 2]),
    "init_adapter": (None, Path("folder")),
    "use_dora": (False, True),
    "use_rslora": (False, True),
    "modules_to_save": ([], ["embed_tokens", "lm_head"]),
    "scale_weight_norms": (None, 1.5),
    "full_fine_tune": (False, True),
    "from_scratch": (False, True),
    "add_tokens": ([], ["<|tool|>"]),
    "dataset_combination_mode": ("concatenate", "interleave"),
    "dataset_interleave_stopping_strategy": ("first_exhausted", "all_exhausted"),
    "chat_template": (None, "chatml", "llama3", "tulu", "alpaca", "{{ messages }}", Path("own.jinja")),
    "chat_template_date": (None, date(2026, 1, 31)),
    "cache_dir": (None, Path("cache")),
    "micro_batch_size_per_gpu": (1, 4),
    "batch_size_tokens": (None, 2048),
    "gradient_accumulation_steps": (1, 8),
    "global_batch_size": (None, 16),
    "group_by_length": (False, True),
    "sample_packing": (True, False),
    "share_prefixes": (True, False),
    "pipeline_stages": (1, 4, "auto"),
    "stage_layers": (None, [0, 4]),
    "use_column_major_topology": (False, True),
    "pipeline_schedule": ("auto", "1f1b", "dualpipev"),
    "zero_stage": (0, 1, 2, 3),
    "gpu_memory_gib": (None, 23.5, [24, 16]),
    "check_memory": (True, False),
    "timeout_seconds": (1800, 90.5),
    "activation_checkpointing": (False, True, "cpu", "unsloth", "auto"),
    "offload_mlp_to_cpu": (False, True, 0, 3),
    "seed": (42, 0, -1),
    "epochs": (None, 3),
    "max_steps": (None, 100),
    "gradient_clipping": (1.0, 0, 0.3),
    "lr_scheduler": (
        *("constant", "none", "constant_with_warmup", "cosine", "linear"),
        *("polynomial", "cosine_with_restarts", "step", "wsd"),
    ),
    "warmup_steps": (0, 10, 0.1),
    "warmup_ratio": (None, 0, 0.03, 1),
    "lr_decay_steps": (None, 50),
    "lr_polynomial_power": (1, 2.5),
    "lr_step_factor": (0.1, 0.5, 1),
    "force_constant_lr": (None, 0, 1e-5),
    "loss_reduction": ("mean", "sum"),
    "loss_type": (
        *("cross_entropy_loss", "focal_loss", "focal_loss_star"),
        *("inverse_focal_loss", "exponentiated_cross_entropy_loss"),
    ),
    "focal_loss_gamma": (None, 0, 1.5),
    "load_balancing_loss_coef": (0, 0.02),
    "rope_theta": (None, 1e6),
    "max_position_embeddings": (None, 32768),
    "sliding_window": (None, 1024, [512, 2048]),
    "run_name": (None, "first try"),
    "eval_steps": (None, 20),
    "eval_before_first_step": (False, True),
    "eval_after_last_step": (True, False),
    "eval_gradient_accumulation_steps": (None, 2),
    "eval_max_rows": (None, 100),
    "logging_steps": (1, 10),
    "steps_per_print": (1, 10),
    "output_dir": (REQUIRED, Path("elsewhere")),
    "save_steps": (None, 200),
    "save_every_n_epochs": (1, 0, 2),
    "save_dtype": (None, *DTYPES),
    "checkpoint_on_save": (False, True),
    "save_checkpoint_on_epoch_end": (True, False),
    "checkpoint_steps": (None, 100),
    "checkpoint_every_n_minutes": (None, 0, 7.5),
    "keep_states": (None, 2),
    "resume_from_checkpoint": (False, True, Path("folder")),
    "load_optimizer_states": (True, False),
    "after_export": ([], ["python", "eval.py", "{dir}"]),
}
COLUMNS = [
    *("messages", "role", "content", "system", "tools", "prompt", "completion", "instruction", "input", "output"),
    *("history", "text", "chosen", "rejected", "input_ids", "labels", "rejected_input_ids", "rejected_labels"),
]
DATASET = {
    "dataset_path": (REQUIRED, "owner/other", Path("rows.jsonl"), Path("*.jsonl"), Path("folder")),
    "dataset_type": (None, "textfile", "doclist", "pretokenized", "chat", "axolotl", "preference", "megatron"),
    "sequence_len": (None, 2048),
    "eval_size": (0, 0.05, 100),
    "columns": ({}, *({column: "own"} for column in COLUMNS)),
    "max_rows": (None, 500),
    "subsample": (None, 0.5, 200),
    "num_repeats": (1, 2.5),
    "sample_weight": (1, 0.25),
    "split": (None, "test"),
    "subset": (None, "main"),
    "train_on": ("assistant", "last", "all"),
    "overlong": (None, "truncate", "drop"),
    "on_bad_row": ("error", "skip"),
}
HQQ = {
    "nbits": (4, 1, 2, 3, 8),
    "group_size": (64, 128),
    "axis": (0, 1),
    "view_as_float": (False, True),
    "quant_zero": (None, True, False),
    "quant_scale": (None, True, False),
}
TABLES = {
    "datasets.0": DATASET | {"name": ("dataset0", "own")},
    "eval_datasets.0": DATASET | {"name": ("eval_dataset0", "own")},
    "quantization.bnb": {
        "load_in_4bit": (None, True, False),
        "load_in_8bit": (False, True),
        "bnb_4bit_quant_type": ("nf4", "fp4"),
        "bnb_4bit_compute_dtype": (None, *DTYPES),
        "bnb_4bit_use_double_quant": (False, True),
        "bnb_4bit_quant_storage": ("uint8", "int8", *DTYPES),
        "llm_int8_threshold": (6.0, 0, 4.5),
        "llm_int8_skip_modules": ([], ["down_proj"]),
        # The release took only false for these two.
        "llm_int8_enable_fp32_cpu_offload": (False,),
        "llm_int8_has_fp16_weight": (False,),
    },
    "quantization.hqq": HQQ | {"compute_dtype": (None, *DTYPES), "skip_modules": ([], ["down_proj"])},
    "quantization.hqq.dynamic_config.mlp": HQQ,
    "optimizer": {
        "type": ("adamw", "adamw_kahan", "adamw8bit", "paged_adamw", "paged_adamw8bit"),
        "lr": (None, 0, 1e-3),
        "lr_min": (0, 1e-5),
        "beta1": (0.9, 0, 0.8),
        "beta2": (0.99, 0.999),
        "eps": (1e-6, 1e-8),
        "weight_decay": (0.01, 0, 0.1),
        "kahan_sum": (True, False),
        "use_loraplus": (False, True),
        "loraplus_lr_ratio": (16, 4.5),
    },
    "rl": {"method": (REQUIRED, "dpo", "orpo"), "dpo_beta": (0.1, 0.5), "orpo_lambda": (0.1, 0, 0.5)},
    "rope_scaling": {
        "type": (REQUIRED, "linear", "dynamic", "yarn", "dynamic-yarn"),
        "factor": (1.0, 8),
        "original_max_position_embeddings": (None, 4096),
    },
    "wandb": {"project": ("lorapipe", "own"), "entity": (None, "team"), "tags": ([], ["a", "b"])},
    "hub": {"repo_id": (REQUIRED, "owner/other", "name"), "revision": (None, "v1"), "private": (True, False)},
}
KEYS = TOP_LEVEL | {f"{table}.{key}": values for table, keys in TABLES.items() for key, values in keys.items()}

# What the file needs before it may have a key, or the keys of a table.
NEEDS = {
    "from_scratch": {"full_fine_tune": True},
    "stage_layers": {"pipeline_stages": 2},
    "loss_type": {"focal_loss_gamma": 2},
    "eval_datasets.0": {"eval_datasets": [{"dataset_path": "rows.jsonl"}]},
    "quantization.bnb": {"quantization": {"bnb": {}}},
    "quantization.hqq": {"quantization": {"hqq": {}}},
    "quantization.hqq.dynamic_config.mlp": {"quantization": {"hqq": {"dynamic_config": {"mlp": {}}}}},
    "optimizer": {"optimizer": {}},
    "rl": {"rl": {"method": "dpo"}},
    "rope_scaling": {"rope_scaling": {"type": "linear"}},
    "wandb": {"wandb": {}},
    "hub": {"hub": {"repo_id": "owner/name"}},
}
ABSENT_TABLES = ["quantization.bnb", "quantization.hqq", "rl", "rope_scaling", "wandb", "hub"]
READ_AS = [
    ("keep_states", -1, None),
    ("keep_states", 0, None),
    ("optimizer.type", "AdamW8bit", "adamw8bit"),
    ("lora_weight_dtype", "float16", "float32"),
    ("lora_rank", "8", 8),
    ("use_dora", "true", True),
    ("chat_template_date", "2026-01-31", date(2026, 1, 31)),
]
DEEPSPEED = [
    ({"train_micro_batch_size_per_gpu": 2}, {"micro_batch_size_per_gpu": 2}),
    ({"gradient_accumulation_steps": 3}, {"gradient_accumulation_steps": 3}),
    ({"gradient_clipping": 0.5, "steps_per_print": 5}, {"gradient_clipping": 0.5, "steps_per_print": 5}),
    ({"gradient_clipping": "auto"}, {"gradient_clipping": 1.0}),
    ({"train_batch_size": 8}, {"global_batch_size": 8}),
    ({"zero_optimization": {"stage": 2, "overlap_comm": True}}, {"zero_stage": 2}),
    ({"bf16": {"enabled": True}}, {"model_weight_dtype": "bfloat16"}),
    ({"fp16": {"enabled": True}}, {"model_weight_dtype": "float16"}),
    (
        {"optimizer": {"type": "AdamW", "params": {"lr": 0.1, "betas": [0.2, 0.3], "eps": 0.4, "weight_decay": 0.5}}},
        {f"optimizer.{key}": n / 10 for n, key in enumerate(["lr", "beta1", "beta2", "eps", "weight_decay"], 1)},
    ),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").mkdir()
    (tmp_path / "rows.jsonl").write_text('{"text": "a"}\n')
    (tmp_path / "own.jinja").write_text("{{ messages }}")


def config_for(key):
    least = {"model": "owner/model", "output_dir": "out", "datasets": [{"dataset_path": "rows.jsonl"}]}
    return json.loads(json.dumps(least | NEEDS.get(key, NEEDS.get(key.rpartition(".")[0], {}))))


def read(value, key):
    for name in filter(None, key.split(".")):
        if name.isdecimal():
            value = value[int(name)]
        else:
            value = value[name] if isinstance(value, dict) else getattr(value, name)
    return value


def load(config, **options):
    return load_config(write_config(Path("run.toml"), config), **options)[0]


def in_the_file(key, value):
    config, (table, _, name) = config_for(key), key.rpartition(".")
    read(config, table)[name] = "DATE" if isinstance(value, date) else value
    path = write_config(Path("run.toml"), config)
    path.write_text(path.read_text().replace('"DATE"', str(value)))
    return load_config(path)[0]


def as_an_override(key, value):
    return load(config_for(key), overrides=[f"{key}={value if isinstance(value, date) else to_toml(value)}"])


def assert_reads(config, key, expected):
    """Lists come back as tuples, and local paths as absolute ones. False is not 0."""
    if isinstance(expected, Path):
        expected = Path.cwd() / expected if key == "output_dir" else str(Path.cwd() / expected)
    actual = read(config, key)
    assert actual == (tuple(expected) if isinstance(expected, list) else expected), key
    assert isinstance(actual, bool) == isinstance(expected, bool), key


@pytest.mark.parametrize("key", KEYS)
def test_a_key_keeps_its_default_and_takes_each_value(key):
    default, *values = KEYS[key]
    if default is not REQUIRED:
        assert_reads(load(config_for(key if "." in key else "")), key, default)
        values += [] if default is None else [default]
    for value in values:
        assert_reads(in_the_file(key, value), key, value)
        assert_reads(as_an_override(key, value), key, value)


def test_tables_that_are_left_out():
    config = load(config_for(""))
    assert {table: read(config, table) for table in ABSENT_TABLES} == dict.fromkeys(ABSENT_TABLES)
    assert (config.eval_datasets, config.optimizer.type) == ((), "adamw")
    assert load(config_for("quantization.hqq")).quantization.hqq.dynamic_config == {}


@pytest.mark.parametrize(("key", "written", "meant"), READ_AS)
def test_other_spellings(key, written, meant):
    assert_reads(in_the_file(key, written), key, meant)


@pytest.mark.parametrize(("settings", "expected"), DEEPSPEED)
def test_deepspeed_settings(settings, expected):
    Path("ds.json").write_text(json.dumps(settings))
    config = load(config_for(""), deepspeed_config=Path("ds.json"), world_size=1)
    assert {key: read(config, key) for key in expected} == expected
