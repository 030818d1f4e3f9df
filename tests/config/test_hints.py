"""A hint is given for a likely slip, and for no other word."""

import pytest

from lorapipe.errors import did_you_mean

METHODS = ("dpo", "orpo")
MODULES = ("q_proj", "o_proj", "up_proj", "down_proj", "lm_head")
FILES = ("train.jsonl", "part1.csv", "dpo.toml")
WORDS = (*METHODS, *MODULES, *FILES, "llama3", "chatml", "float16", "test", "data", "plan", "completion", "prompt")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("DPO", "dpo"),
        ("dop", "dpo"),
        ("dppo", "dpo"),
        ("opro", "orpo"),
        ("orp", "orpo"),
        ("tset", "test"),
        ("llama-3", "llama3"),
        ("lama3", "llama3"),
        ("chatlm", "chatml"),
        ("promt", "prompt"),
        ("complitions", "completion"),
        ("ompletion", "completion"),
        ("qproj", "q_proj"),
        ("q_prj", "q_proj"),
        ("donw_proj", "down_proj"),
        ("trian.jsonl", "train.jsonl"),
        ("train.json", "train.jsonl"),
        ("train", "train.jsonl"),
    ],
)
def test_a_slip_gets_its_hint(typed, meant):
    assert did_you_mean(typed, WORDS) == f" Did you mean '{meant}'?"


def test_another_name_gets_none():
    methods = ["grpo", "ppo", "ipo", "cpo", "kto", "dapo", "gspo", "simpo", "rloo", "sft"]
    modules = ["k_proj", "c_proj", "qkv_proj", "in_proj", "gate_up_proj"]
    others = [
        "llama2",
        "llama4",
        "float64",
        "chat",
        "chatglm4",
        "best",
        "valid.jsonl",
        "part2.csv",
        "ipo.toml",
        "",
        ".",
    ]
    assert {word: hint for word in methods + modules + others if (hint := did_you_mean(word, WORDS))} == {}


@pytest.mark.parametrize(
    "text",
    [
        "[rl]\nmethod = 'rloo'",
        "[rl]\nmethod = 'trpo'",
        "[rl]\nmethod = 'dpo'\ncpo_beta = 0.1",
        "save_strategy = 'steps'",
        "eval_batch_size = 4",
        "lora_bias = 'none'",
        "load_in_2bit = true",
        "[optimizer]\ntype = 'adamax'",
        "[optimizer]\nbeta3 = 0.9",
    ],
)
def test_a_key_or_value_that_lorapipe_lacks_is_refused_without_a_guess(mistakes, text):
    (found,) = mistakes(text)
    assert "Did you mean" not in found


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("[optimizer]\nmin_lr = 0", "lr_min"),
        ("stages = 2", "pipeline_stages"),
        ("lora_target_modules = ['q_proj']", "target_modules"),
        ("gradient_acumulation_step = 2", "gradient_accumulation_steps"),
        ("sequnce_len = 2", "sequence_len"),
        ("model_weight_dtype = 'bf16'", "bfloat16"),
        ("[optimizer]\ntype = 'adamw_8bit'", "adamw8bit"),
    ],
)
def test_our_name_for_a_key_or_value_is_given(mistakes, text, meant):
    (found,) = mistakes(text)
    assert f"Did you mean '{meant}'?" in found
