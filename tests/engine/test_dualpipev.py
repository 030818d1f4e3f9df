import pytest

from tests.support.families import save_family
from tests.support.oracle import assert_step_matches, load_model, make_rows, one_step, save_adapter, token_losses
from tests.support.runs import write_rows
from tests.support.tiny import save_tiny_model

ROWS = make_rows()
V = {"pipeline_schedule": "dualpipev", "micro_batch_size_per_gpu": 1}


@pytest.mark.parametrize(
    "keys",
    [
        {"pipeline_stages": 2},
        {"pipeline_stages": 3, "activation_checkpointing": True, "sample_packing": False},
        {"pipeline_stages": 2, "ranks": 4, "micro_batch_size_per_gpu": 3},
    ],
    ids=["two stages", "three, recomputed", "two replicas with too few micro-batches"],
)
def test_gradients_and_eval_match_the_reference(keys, tmp_path):
    model = save_tiny_model(tmp_path / "model", num_hidden_layers=6)
    adapter = save_adapter(model, tmp_path / "adapter")
    held_out = make_rows((50, 7, 12), seed=1)
    evals = [{"name": "held", "dataset_path": write_rows(tmp_path / "held.jsonl", held_out)}]
    run = one_step(tmp_path, model, ROWS, init_adapter=adapter, eval_datasets=evals, **V | keys)

    assert_step_matches(run, load_model(model, adapter), ROWS)
    expected = token_losses(load_model(model, run.folder / "final"), held_out).mean().item()
    assert run.series("eval/held/loss") == [pytest.approx(expected, rel=1e-5)]


def test_tied_weights_on_one_rank(tied_llama, tmp_path):
    run = one_step(tmp_path, tied_llama, ROWS, full_fine_tune=True, pipeline_stages=2, **V)
    assert_step_matches(run, load_model(tied_llama), ROWS)


@pytest.mark.parametrize("first_layer", [1, 3])
def test_experts_behind_frozen_chunks(first_layer, tmp_path):
    model = save_family(tmp_path / "model", "mixtral")
    adapter = save_adapter(model, tmp_path / "adapter", target_modules=["q_proj"], layers_to_transform=[first_layer])
    run = one_step(tmp_path, model, ROWS, init_adapter=adapter, pipeline_stages=2, **V)
    assert_step_matches(run, load_model(model, adapter), ROWS)
