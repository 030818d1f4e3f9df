import json

import pytest


@pytest.fixture
def write(folder):
    def write(settings):
        (folder / "ds.json").write_text(settings if isinstance(settings, str) else json.dumps(settings))
        return {"deepspeed_config": folder / "ds.json"}

    return write


def scheduler(kind, **params):
    return {"scheduler": {"type": kind, "params": {"warmup_type": "linear", "warmup_num_steps": 10} | params}}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3, "gradient_clipping": 0},
            {"micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3, "gradient_clipping": 0},
        ),
        ({"steps_per_print": 7, "zero_optimization": {"stage": 2}}, {"steps_per_print": 7, "zero_stage": 2}),
        ('{\n// as DeepSpeed allows\n"steps_per_print": 7,\n}', {"steps_per_print": 7}),
        ({"train_batch_size": 8}, {"global_batch_size": 8, "micro_batch_size_per_gpu": 1}),
        ({"train_batch_size": 12, "gradient_accumulation_steps": 2}, {"micro_batch_size_per_gpu": 3}),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": False, "loss_scale": 8}}, {"model_weight_dtype": "bfloat16"}),
        ({"bfloat16": {"enabled": True}, "bf16": {"enabled": True}}, {"model_weight_dtype": "bfloat16"}),
        ({"bfloat16": {"enabled": True}, "_comment": "Mine"}, {"model_weight_dtype": "bfloat16"}),
        ({"zero_optimization": True}, {"zero_stage": 1}),
        ({"fp16": {"enabled": True, "loss_scale": 0}}, {"model_weight_dtype": "float16"}),
        ({"zero_optimization": {"stage": 1, "offload_optimizer": {"device": "none", "pin_memory": True}}}, {}),
        (
            {"optimizer": {"type": "Adam", "params": {"lr": 3e-5, "betas": [0.8, 0.95], "weight_decay": 0}}},
            {"optimizer.lr": 3e-5, "optimizer.beta1": 0.8, "optimizer.beta2": 0.95, "optimizer.weight_decay": 0},
        ),
        (
            scheduler("WarmupLR", warmup_max_lr=0.5, warmup_min_lr=0),
            {"lr_scheduler": "constant", "warmup_steps": 10, "optimizer.lr": 0.5},
        ),
        (scheduler("WarmupDecayLR", total_num_steps=50), {"lr_scheduler": "linear", "lr_decay_steps": 40}),
        (
            scheduler("WarmupCosineLR", cos_min_ratio=0.25) | {"optimizer": {"params": {"lr": 0.5}}},
            {"lr_scheduler": "cosine", "optimizer.lr_min": 0.125},
        ),
    ],
)
def test_settings_become_our_keys(load, write, caplog, settings, expected):
    config = load(world_size=2, **write(settings))
    assert {key: config.lookup(key) for key in expected} == expected
    assert not caplog.messages


def test_auto_is_unset(load, write):
    settings = {
        "train_batch_size": "auto",
        "gradient_clipping": " Auto",
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto"}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": "auto", "warmup_num_steps": "auto"}},
    }
    text = "gradient_clipping = 0.3\nwarmup_steps = 4"
    assert load(text, **write(settings)).model_dump() == load(text).model_dump()


def test_it_wins_over_the_file_and_loses_to_the_command_line(load, write, caplog):
    settings = {"gradient_accumulation_steps": 1, "gradient_clipping": 1.0, "steps_per_print": 5}
    config = load("gradient_accumulation_steps = 4\ngradient_clipping = 1", "steps_per_print=2", **write(settings))
    assert (config.gradient_accumulation_steps, config.steps_per_print) == (1, 2)
    over_file, under_command_line = caplog.messages
    assert "gradient_accumulation_steps = 1; that wins over 4" in over_file
    assert "--set gives 2" in under_command_line


@pytest.mark.parametrize("text", ["gradient_accumulation_steps = 9", "batch_size_tokens = 99"])
def test_the_train_batch_size_sets_the_micro_batches(load, write, text):
    settings = {"train_batch_size": 16, "train_micro_batch_size_per_gpu": 2}
    assert load(f"{text}\npipeline_stages = 2", world_size=4, **write(settings)).micro_batches_per_step(2) == 8


def test_tuning_gets_a_notice(load, write, caplog):
    load(**write({"wall_clock_breakdown": True, "zero_optimization": {"overlap_comm": True, "reduce_bucket_size": 5}}))
    (notice,) = caplog.messages
    assert all(name in notice for name in ("wall_clock_breakdown", "overlap_comm", "reduce_bucket_size"))


def test_both_spellings_of_each_of_deepspeeds_zero_settings_get_a_notice(load, write, caplog):
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    fields = DeepSpeedZeroConfig.model_fields
    names = [spelling for name, field in fields.items() if field.alias for spelling in (name, field.alias)]
    assert "max_live_parameters" in names
    assert load(**write({"zero_optimization": {"stage": 3} | dict.fromkeys(names, 1)})).zero_stage == 3
    (notice,) = caplog.messages
    assert all(f"zero_optimization.{name}" in notice for name in names)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"compile": {"backend": "inductor"}}, "compile.backend"),
        ({"monitor_config": {"enabled": True, "tag": "mine"}}, "monitor_config.tag"),
        ({"zero_optimization": {"zero_hpz_partition_size": 8}}, "zero_hpz_partition_size"),
        ({"zero_optimization": {"offload_param": {"buffer_count": 4}}}, "buffer_count"),
        ({"bfloat16": {"enabled": "auto", "immediate_grad_update": True}}, "immediate_grad_update"),
        ({"prescale_gradients": True}, "prescale_gradients"),
    ],
)
def test_what_only_tunes_speed_changes_no_key(load, write, caplog, settings, name):
    assert load(**write(settings)).model_dump() == load().model_dump()
    (notice,) = caplog.messages
    assert name in notice


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"bf16": {"enabled": False}, "bfloat16": {"enabled": True}}, "are one setting"),
        ({"bf16": {"enabled": "yes"}}, "must be true, false"),
        ({"zero_optimization": {"cpu_offload": True}}, "To save memory"),
        ({"compile": {"offload_opt_states": True}}, "To save memory"),
        ({"tensor_parallel": {"autotp_size": 2}}, "pipeline_stages"),
        ("compute_environment: LOCAL_MACHINE\nnum_processes: 2\n", "Accelerate"),
        ({"zero_optimization": {"offload_optimizer": {"device": "cpu", "pin_memory": True}}}, "offload_optimizer"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, "zero_quantized_weights"),
        ({"gradient_cliping": 1}, "Did you mean 'gradient_clipping'?"),
        ({"gradient_clipping": -1}, "gradient_clipping = -1 must be"),
        ({"train_batch_size": 7}, "not a multiple"),
        ({"train_batch_size": 8, "train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}, "contradicts"),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True}}, "both enabled"),
        ({"fp16": {"enabled": True, "loss_scale": 128}}, "fp16.loss_scale"),
        ({"optimizer": {"type": "Lamb", "params": {"max_coeff": 1}}}, "'Lamb'"),
        ({"optimizer": {"type": "Adam", "params": {"adam_w_mode": False}}}, "adam_w_mode"),
        ({"optimizer": {"params": {"betas": 0.9}}}, "two numbers"),
        (scheduler("OneCycle"), "'OneCycle'"),
        (scheduler("WarmupLR", warmup_type="log"), "warmup_type"),
        (scheduler("WarmupLR", warmup_type=None), "warmup_type"),
        (scheduler("WarmupLR", warmup_min_lr=1e-6), "warmup_min_lr"),
        ('{\n"a": 1,\n"b" 2}', "line 3"),
        ('{"steps_per_print": 1, "steps_per_print": 2}', "steps_per_print twice"),
        ('{"steps_per_print": 1 /* ', "ds.json"),
        ('```json\n{"steps_per_print": 1}\n```', "line 1: this is a Markdown fence"),
        ({"train_batch_size": "many"}, "ds.json, train_batch_size: "),
        ("[]", "one JSON object"),
        ("", "at least one setting"),
    ],
)
def test_refused_by_name_with_the_files_own_mistakes(mistakes, write, settings, words):
    in_toml, in_json = mistakes("lora_rnak = 1", world_size=2, **write(settings))
    assert "lora_rnak" in in_toml
    assert "ds.json" in in_json
    assert words in in_json
