"""`sample_prompts` during training."""

import json

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lorapipe.config import load_config
from lorapipe.errors import UserError
from tests.support.oracle import load_model, make_rows
from tests.support.replies import GREEDY, PROMPTS, printed, read_rows, run_command, stock_replies
from tests.support.runs import train, write_config, write_rows


@pytest.fixture
def keys(llama, tmp_path):
    return {
        "model": llama,
        "datasets": [{"dataset_path": write_rows(tmp_path / "rows.jsonl", make_rows())}],
        "gradient_accumulation_steps": 4,
        "epochs": 2,
        "lora_dropout": 0.2,
        "optimizer": {"lr": 0.02},
        "eval_steps": 2,
        "eval_before_first_step": True,
        "sampling": GREEDY,
        "sample_prompts": write_rows(tmp_path / "prompts.jsonl", [{"input_ids": prompt} for prompt in PROMPTS]),
    }


def samples_at(run, step):
    return [row["completion_ids"] for row in read_rows(run.folder / "samples.jsonl") if row["step"] == step]


@pytest.mark.parametrize(
    ("layout", "ranks"),
    [
        ({"pipeline_stages": 2, "pipeline_schedule": "dualpipev"}, 2),
        pytest.param({"pipeline_stages": 3, "activation_checkpointing": True}, 3, marks=pytest.mark.slow),
        pytest.param({"zero_stage": 2}, 2, marks=pytest.mark.slow),
    ],
    ids=["dualpipev", "1f1b", "zero2"],
)
def test_samples_are_the_models_own_and_change_no_bit_of_the_run(llama, keys, tmp_path, layout, ranks):
    run = train(tmp_path / "with", keys | layout, ranks=ranks)
    without = train(tmp_path / "without", keys | layout | {"sample_prompts": None}, ranks=ranks)
    assert all(torch.equal(tensor, without.tensors()[name]) for name, tensor in run.tensors().items())
    assert run.series("train/loss") == without.series("train/loss")
    assert samples_at(run, 0) == stock_replies(load_model(llama))
    assert samples_at(run, len(run.series("train/loss"))) == stock_replies(load_model(llama, run.folder / "final"))
    assert not (without.folder / "samples.jsonl").exists()


def test_a_resumed_run_has_each_steps_samples_once_in_the_file_and_in_tensorboard(keys, tmp_path):
    keys |= {"sample_prompts": ["<b>Why?</b>"], "sampling": {"max_new_tokens": 6}, "optimizer": {"lr": 0}}
    run = train(tmp_path, keys)
    whole = read_rows(run.folder / "samples.jsonl")
    assert [row["step"] for row in whole] == [0, 2, 4]
    assert whole[0]["completion_ids"] != whole[1]["completion_ids"], "The step is part of the seed."
    events = EventAccumulator(str(run.folder), {"tensors": 0}).Reload().Tensors("samples/0/text_summary")
    assert [event.step for event in events] == [0, 2, 4]
    assert b"\n    <b>Why?</b>" in events[0].tensor_proto.string_val[0]
    resumed = train(tmp_path, keys, "--resume_from_checkpoint", run.folder / "global_step2")
    assert read_rows(resumed.folder / "samples.jsonl") == whole


def test_the_plan_counts_the_cache_up_to_its_budget(keys, tmp_path):
    keys |= {"output_dir": tmp_path / "runs", "sampling": {"max_new_tokens": 400, "cache_gib": 0.004}}
    (stage,) = json.loads(printed(run_command(tmp_path, "plan", keys, "--json")))["stages"]
    assert stage["cache_gib"] == pytest.approx(0.004)


def test_zero_3_cannot_answer(keys, tmp_path):
    with pytest.raises(UserError, match="it cannot answer sample_prompts"):
        load_config(write_config(tmp_path / "config.toml", keys | {"output_dir": tmp_path, "zero_stage": 3}))
