import json
import logging
import shutil
from typing import Annotated

import pytest

from lorapipe.config.schema.table import Table
from lorapipe.core.key_marks import OnResume
from lorapipe.errors import UserError
from lorapipe.saver.resume_policy import _policies, compare, settings
from tests.saver.fakes import make_config, resume, run, snapshot


def test_a_key_without_a_resume_policy_is_refused():
    class Inner(Table):
        free: Annotated[int, OnResume.FREE] = 0
        forgotten: int | None = None

    class Outer(Table):
        inner: Inner | None = None

    policies = _policies(Outer)
    assert next(policies) == ("inner.free", OnResume.FREE)
    with pytest.raises(TypeError, match=r"inner\.forgotten needs an OnResume"):
        next(policies)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"load_in_4bit": True}, {"quantization": {"bnb": {}}}),
        ({"load_in_4bit": True}, {"quantization": {"bnb": {"load_in_4bit": True}}}),
        ({"lora_rank": 8}, {"lora_rank": 8, "lora_alpha": 8}),
        ({"layers_to_transform": "0:2"}, {"layers_to_transform": [2, 1, 0]}),
        ({"target_modules": ["q_proj", "v_proj"]}, {"target_modules": ["v_proj", "q_proj"]}),
        ({"optimizer": {}}, {"optimizer": {"lr": 2e-4, "type": "AdamW"}}),
    ],
)
def test_two_ways_of_saying_one_thing_are_no_change(before, after):
    saved = json.loads(json.dumps(settings(make_config("runs", **before))))
    assert compare(saved, settings(make_config("runs", **after))) == []


def test_a_key_that_is_newer_than_the_checkpoint_had_its_default():
    saved = settings(make_config("runs"))
    del saved["use_dora"]
    assert compare(saved, settings(make_config("runs"))) == []
    (change,) = compare(saved, settings(make_config("runs", use_dora=True)))
    assert str(change) == "use_dora: false -> true"


@pytest.fixture
def mid_epoch(tmp_path):
    return run(tmp_path, signal_at=2)


@pytest.mark.parametrize(
    ("keys", "report"),
    [
        ({"optimizer": {"lr": 0.3}}, "optimizer.lr: 0.1 -> 0.3"),
        ({"force_constant_lr": 0.01}, "force_constant_lr: unset -> 0.01"),
        ({"pipeline_stages": 3, "gradient_accumulation_steps": 4}, "pipeline_stages: 1 -> 3"),
        ({"logging_steps": 5}, "logging_steps: 1 -> 5"),
        ({"sample_packing": False}, "sample_packing: true -> false"),
        ({"datasets": [{"dataset_path": "moved/data.jsonl"}]}, "moved/data.jsonl"),
        ({"optimizer": {"type": "adamw8bit"}, "load_optimizer_states": False}, '"adamw" -> "adamw8bit"'),
    ],
)
def test_what_may_change_is_reported(tmp_path, mid_epoch, caplog, keys, report):
    caplog.set_level(logging.INFO)
    assert resume(tmp_path, killed_after=3, **keys).steps == [3]
    assert report in caplog.text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lora_rank": 8}, "lora_rank: 16 -> 8.*init_adapter"),
        ({"data": "other rows"}, "training data differs.*init_adapter"),
        ({"seed": 1, "use_dora": True}, "(?=.*seed: 42 -> 1)(?=.*use_dora)"),
        ({"model": "other/model"}, "other/model"),
        ({"load_in_4bit": True}, "load_in_4bit: false -> true"),
        ({"optimizer": {"type": "adamw8bit"}}, "load_optimizer_states = false"),
        ({"micro_batch_size_per_gpu": 2}, "epoch's end"),
        ({"plan_version": 2}, "version 1 of the sampler"),
    ],
)
def test_what_may_not_change_is_refused_with_the_way_forward(tmp_path, mid_epoch, keys, message):
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match=f"(?s){message}"):
        resume(tmp_path, **keys)
    assert snapshot(tmp_path) == before


def test_packing_may_not_change_in_an_epoch_whose_plan_it_shapes(tmp_path):
    run(tmp_path, micro_batch_size_per_gpu=2, signal_at=2)
    with pytest.raises(UserError, match=r"sample_packing.*epoch's end"):
        resume(tmp_path, micro_batch_size_per_gpu=2, sample_packing=False)


def test_the_batches_may_change_between_epochs(tmp_path):
    run(tmp_path, killed_after=4)
    assert resume(tmp_path, micro_batch_size_per_gpu=2, plan_version=2).steps[0] == 5


def test_a_finished_run_is_known_after_its_base_model_has_moved(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/model.safetensors").write_bytes(b"weights")
    run(tmp_path / "runs", model=str(tmp_path / "base"), save_checkpoint_on_epoch_end=False)
    shutil.move(tmp_path / "base", tmp_path / "moved")
    assert resume(tmp_path / "runs", model=str(tmp_path / "moved")).steps == []


def test_the_base_model_may_move_but_not_change(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/model.safetensors").write_bytes(bytes(100_000))
    run(tmp_path / "runs", model=str(tmp_path / "base"), signal_at=2)

    shutil.move(tmp_path / "base", tmp_path / "moved")
    assert resume(tmp_path / "runs", model=str(tmp_path / "moved"), signal_at=3).steps == [3]

    (tmp_path / "moved/model.safetensors").write_bytes(bytes(60_000) + b"\1" * 1000 + bytes(39_000))
    with pytest.raises(UserError, match="not those that the run began with"):
        resume(tmp_path / "runs", model=str(tmp_path / "moved"))
