"""`lorapipe plan`, and whether its advice holds when it is followed."""

import pytest

from lorapipe.cli import main
from tests.planner.models import save_shape
from tests.support.runs import to_toml

PARTS = "weights", "adapters", "gradients", "optimizer", "activations", "workspace", "head"
KEYS = {"pipeline_stages": 2, "gradient_accumulation_steps": 2, "trained_share": 0.1}


def test_the_parts_add_up_and_the_longest_sequence_is_the_longest(write, plan_json, wide):
    keys = KEYS | {"activation_checkpointing": True, "trained_share": 1.0}
    plan = plan_json(write(wide, **keys), "16,18")
    assert plan["fits"]
    assert sum(stage["layers"] for stage in plan["stages"]) == 16
    for stage, device in zip(plan["stages"], (16, 18), strict=True):
        assert stage["peak_gib"] == pytest.approx(sum(stage[f"{part}_gib"] for part in PARTS))
        assert 0 < stage["headroom_gib"] < device - stage["peak_gib"]

    longest = plan["longest_sequence"]
    assert 512 < longest < 16384
    for length, fits in (longest, True), (round(1.03 * longest), False):
        assert plan_json(write(wide, [length] * 4, **keys), "16,18")["fits"] == fits


@pytest.mark.parametrize(
    ("gpus", "cheapest"),
    [
        ("20,20", {"micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4}),
        ("6,6", {"activation_checkpointing": "cpu", "offload_mlp_to_cpu": True, "load_in_4bit": True}),
    ],
)
def test_every_change_that_is_offered_makes_the_run_fit(gpus, cheapest, write, plan_json, wide):
    path = write(wide, [1024] * 16, micro_batch_size_per_gpu=4, **KEYS)
    plan = plan_json(path, gpus)
    assert not plan["fits"]
    for remedy in plan["remedies"]:
        flags = [f"--set={key}={to_toml(value)}" for key, value in remedy["set"].items()]
        assert plan_json(path, gpus, *flags)["fits"]
    assert plan["remedies"][0]["set"] == cheapest


def test_the_table_names_every_part_and_the_assumptions(write, llama, capsys):
    assert main(["plan", "--config", str(write(llama, [40] * 4))]) == 0
    output = capsys.readouterr().out
    for words in (*PARTS, "headroom", "stage 0 |", "Idle share", "512 tokens, the model's whole context", "TFLOP/s"):
        assert words in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpus", "24GB"], "as in 24,24,16, not '24GB'"),
        (["--gpus", "24,0"], "as in 24,24,16"),
        (["--gpus", "24,24,16", "--set", "pipeline_stages=2"], "does not divide the 3 ranks"),
        (["--set", "stage_layers=[3]"], "must add up to the model's 4 layers"),
    ],
)
def test_mistakes_are_named(flags, message, write, llama, capsys):
    assert main(["plan", "--config", str(write(llama, [40] * 4)), *flags]) == 2
    assert message in capsys.readouterr().err


def test_smaller_adapters_on_the_experts_are_offered(write, plan_json, tmp_path):
    path = write(save_shape(tmp_path / "model", "qwen3_moe", num_hidden_layers=2), [64] * 4, lora_rank=64)
    assert {"expert_lora_rank": 16} in [remedy["set"] for remedy in plan_json(path, "5")["remedies"]]
