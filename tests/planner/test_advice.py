"""A run takes the planner's advice from the cache when it can, and does without it when it must."""

import shutil

import pytest
import torch

from lorapipe.cli import main
from lorapipe.config import load_config
from lorapipe.core.layout import Layout
from lorapipe.dataloader import load_tokenizer, prepare_data
from lorapipe.distributed.ranks import Ranks
from lorapipe.errors import UserError
from lorapipe.models import open_model
from lorapipe.planner import Device, Hardware, Planner, advise
from lorapipe.planner.hardware import GIB
from tests.support.oracle import assert_step_matches, load_model, make_rows, one_step
from tests.support.runs import Ranks as Processes
from tests.support.tiny import save_tiny_model

READS_A_VALUE = """
from lorapipe import CausalLMPipe

class Checked(CausalLMPipe):
    model_types = ("llama",)

    def transform_logits(self, logits):
        assert logits.isfinite().all()
        return logits
"""


@pytest.fixture
def advice_for(write):
    def advice_for(model, sizes=(24, 24), **keys):
        config, _ = load_config(write(model, **{"pipeline_stages": len(sizes), **keys}))
        data = prepare_data(config, load_tokenizer(config), Ranks())
        hardware = Hardware(tuple(Device(size * GIB) for size in sizes))
        return advise(config, open_model(config, torch.device("meta")), data, hardware, 0)

    return advice_for


@pytest.fixture
def plans(monkeypatch):
    calls, plan = [], Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda *arguments: calls.append(arguments) or plan(*arguments))
    return calls


@pytest.fixture
def untraceable(monkeypatch):
    monkeypatch.setattr(Planner, "costs", lambda *_: torch.empty(1, device="meta").item())


def test_a_second_start_plans_nothing_unless_the_cache_is_damaged(advice_for, plans, llama, tmp_path):
    first = advice_for(llama)
    assert advice_for(llama, run_name="another", save_steps=5) == first
    assert len(plans) == 1
    (cached,) = tmp_path.glob("cache/plans/*")
    cached.write_bytes(cached.read_bytes()[:-9])
    assert advice_for(llama) == first
    assert len(plans) == 2


@pytest.mark.parametrize(
    "change",
    [
        {"sizes": (24, 12)},
        {"lengths": (500,) * 16},
        {"lora_rank": 64},
        {"load_in_4bit": True},
        {"gradient_accumulation_steps": 8},
    ],
    ids=str,
)
def test_a_change_that_matters_is_planned_again(advice_for, llama, change):
    assert advice_for(llama).forecasts != advice_for(llama, **change).forecasts


def test_another_model_in_the_same_folder_is_planned_again(advice_for, tmp_path):
    assert sum(advice_for(save_tiny_model(tmp_path / "model")).layout.stage_layers) == 4
    shutil.rmtree(tmp_path / "model")
    assert sum(advice_for(save_tiny_model(tmp_path / "model", num_hidden_layers=6)).layout.stage_layers) == 6


def test_a_run_that_does_not_fit_is_warned_or_refused_on_every_start(advice_for, wide, caplog):
    for _ in range(2):
        advice_for(wide, (4, 4), check_memory=False)
    assert caplog.text.count("does not fit") == 2
    with pytest.raises(UserError, match="does not fit"):
        advice_for(wide, (4, 4))


@pytest.mark.parametrize(
    ("sizes", "keys", "layout"),
    [
        # The embedding and the head each weigh about as much as three of the 16 layers.
        ((24, 24, 24), {}, Layout((5, 7, 4), (0, 0, 0), 1)),
        ((48, 24), {}, Layout((12, 4), (0, 0), 1)),
        ((24,) * 4, {"pipeline_stages": 2, "stage_layers": [10, 6]}, Layout((10, 6), (0, 0), 2)),
        ((24, 24), {"pipeline_stages": "auto", "activation_checkpointing": "auto"}, Layout((8, 8), (8, 8), 1)),
        ((24, 24), {"pipeline_schedule": "dualpipev"}, Layout((3, 5, 5, 3), (0,) * 4, 1, "dualpipev")),
    ],
)
def test_without_a_trace_the_layers_are_split_by_size(advice_for, untraceable, wide, sizes, keys, layout):
    advice = advice_for(wide, sizes, **keys)
    assert (advice.layout, advice.forecasts) == (layout, ())


@pytest.mark.parametrize(
    ("sizes", "keys", "message"), [((24, 24), {"stage_layers": [1, 1]}, "must add up"), ((24,) * 8, {}, "too many")]
)
def test_without_a_trace_an_impossible_split_is_still_refused(advice_for, untraceable, llama, sizes, keys, message):
    with pytest.raises(UserError, match=message):
        advice_for(llama, sizes, **keys)


def test_a_model_that_cannot_be_traced_says_so_and_trains(llama, adapter, tmp_path):
    (tmp_path / "checked.py").write_text(READS_A_VALUE)
    rows = make_rows()
    run = one_step(tmp_path, llama, rows, init_adapter=adapter, pipeline_stages=3, plugins=["checked.py"])
    assert run.output.count("The planner cannot trace this model: ") == 1
    assert "split by their size" in run.output
    assert_step_matches(run, load_model(llama, adapter), rows)

    (status,), (output,) = Processes(tmp_path, 1, main, ["plan", "--config", str(tmp_path / "config.toml")]).wait()
    assert status == 1
    assert "error: The planner cannot trace this model" in output
    assert "Traceback" not in output
