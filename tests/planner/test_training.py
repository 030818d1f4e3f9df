"""Real runs that go by the plan."""

import re

import pytest
import torch

from benchmarks import memory_prediction
from lorapipe.planner.hardware import FRAGMENTATION, RUNTIME_SHARE
from tests.planner.models import dataset_of
from tests.support.oracle import assert_step_matches, load_model, make_rows, one_step
from tests.support.runs import train
from tests.support.tiny import save_tiny_model

ROWS = make_rows()


@pytest.fixture
def config(llama, tmp_path):
    datasets = [dataset_of(tmp_path / "rows.jsonl", [200] * 4)]
    return {"model": llama, "datasets": datasets, "pipeline_stages": 2, "gradient_accumulation_steps": 4}


def test_auto_splits_and_recomputes_as_memory_demands_and_the_step_stays_the_same(llama, adapter, tmp_path, plan_json):
    keys = {"init_adapter": adapter, "pipeline_stages": "auto", "activation_checkpointing": "auto"}
    keys |= {"micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4, "global_batch_size": None}
    roomy = one_step(tmp_path / "roomy", llama, ROWS, ranks=2, **keys)
    # On GPUs far too small, the plan is the one that needs least. GPUs for just that leave no other choice.
    least = plan_json(tmp_path / "roomy" / "config.toml", None, "--set=gpu_memory_gib=[1e-5, 1e-5]")["stages"]
    sizes = [1.01 * stage["peak_gib"] / (1 - FRAGMENTATION - RUNTIME_SHARE) for stage in least]
    tight = one_step(tmp_path / "tight", llama, ROWS, ranks=2, gpu_memory_gib=sizes, **keys)
    assert "layers 4 by stage, 2 replicas" in roomy.output
    assert "Recomputing 0 of" in roomy.output
    assert re.search(r"layers \d \+ \d by stage, 1 replica", tight.output)
    assert re.search(r"Recomputing [1-9] \+ \d of", tight.output)
    for run in roomy, tight:
        assert_step_matches(run, load_model(llama, adapter), ROWS)
    assert len(re.findall(r"stage \d: predicted [\d.]+ MiB, measured [\d.]+ MiB", tight.output)) == 2


def test_a_run_that_cannot_fit_is_stopped_unless_the_check_is_off(config, tmp_path):
    config |= {"gpu_memory_gib": 0.004}
    run = train(tmp_path, config, check=False)
    assert run.statuses == [2, 2]
    for words in "does not fit", "activation_checkpointing = 'auto'", "check_memory = false":
        assert run.output.count(words) == 1
    assert "Loading" not in run.output
    assert not run.output_dir.exists()

    run = train(tmp_path, config | {"check_memory": False})
    assert "does not fit" in run.output
    assert run.tensors()


def exhaust_the_head():
    from lorapipe.models.layers import HeadPipe

    forward = HeadPipe.forward  # The planner's and the proof's batches have no place in a run.
    HeadPipe.forward = lambda self, inputs, batch: (
        torch.empty(2**60, dtype=torch.uint8) if batch.place != (0, 0) else forward(self, inputs, batch)
    )


def test_running_out_of_memory_names_the_stage_and_what_to_change(config, tmp_path):
    run = train(tmp_path, config, check=False, prepare=exhaust_the_head)
    assert run.statuses == [1, 1]
    assert run.output.count("Stage 1 (rank 1) ran out of memory") == 1
    assert "activation_checkpointing = true" in run.output
    assert "Traceback" not in run.output


@pytest.mark.parametrize(
    "keys", [{"pipeline_schedule": "dualpipev"}, {"activation_checkpointing": True, "load_in_4bit": True}], ids=str
)
def test_the_prediction_is_within_a_tenth_of_what_the_allocator_sees(keys, llama, tmp_path):
    case = memory_prediction.Case("", "llama", 256, 2, keys)
    for predicted, measured in memory_prediction.compare(case, llama, tmp_path):
        assert predicted == pytest.approx(measured, rel=memory_prediction.TOLERANCE)


@pytest.mark.parametrize("zero_stage", [2, 3])
def test_so_is_the_prediction_under_zero(zero_stage, tmp_path):
    model = save_tiny_model(tmp_path / "model", **memory_prediction.SHAPE)
    case = memory_prediction.Case("", "llama", 32, 1, {"full_fine_tune": True, "zero_stage": zero_stage}, replicas=2)
    ((predicted, measured),) = memory_prediction.compare(case, model, tmp_path)
    assert predicted == pytest.approx(measured, rel=memory_prediction.TOLERANCE)


@pytest.mark.gpu
def test_the_prediction_holds_on_a_gpu(tmp_path):
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "head_dim": 128, "max_position_embeddings": 8192}
    config = {
        "model": save_tiny_model(tmp_path / "model", **shape),
        "datasets": [dataset_of(tmp_path / "rows.jsonl", [8192] * 2)],
        "gradient_accumulation_steps": 2,
    }
    output = train(tmp_path, config, gpu=True).output
    predicted, measured = map(float, re.search(r"predicted ([\d.]+) GiB, measured ([\d.]+) GiB", output).groups())
    assert predicted == pytest.approx(measured, rel=memory_prediction.TOLERANCE)
