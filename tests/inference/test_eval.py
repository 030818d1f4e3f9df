"""`lorapipe eval`, against stock PEFT and against the run's own evals."""

import json
import math
import shutil

import pytest
import torch

from lorapipe.models.io.weights import PretrainedWeights
from tests.support.oracle import load_model, make_rows, save_adapter, token_losses
from tests.support.replies import printed, run_command
from tests.support.runs import write_rows

ROWS = make_rows()


def say_each_read():
    read = PretrainedWeights.read

    def say_and_read(self, name):
        print(f"reading {name}.")
        return read(self, name)

    PretrainedWeights.read = say_and_read


@torch.no_grad()
def test_each_adapter_gets_stock_pefts_loss_after_one_load(llama, adapter, tmp_path):
    settings = {"r": 7, "target_modules": ["q_proj", "down_proj"], "use_dora": True, "modules_to_save": ["lm_head"]}
    adapters = {
        "base": None,
        f"{adapter}/": adapter,
        str(tmp_path / "a"): save_adapter(llama, tmp_path / "a", **settings),
    }
    sets = [{"name": "rows", "dataset_path": write_rows(tmp_path / "rows.jsonl", ROWS)}]
    config = {"model": llama, "pipeline_stages": 2, "eval_datasets": sets, "micro_batch_size_per_gpu": 3}
    flags = [word for name in list(adapters)[1:] for word in ("--adapter", name)]
    run = run_command(tmp_path, "eval", config, *flags, "--json", ranks=4, prepare=say_each_read)
    losses = {name: sets["rows"]["loss"] for name, sets in json.loads(printed(run)).items()}
    expected = {name: token_losses(load_model(llama, each), ROWS).mean().item() for name, each in adapters.items()}
    assert losses == pytest.approx(expected, abs=1e-5)
    assert run.outputs[0].count("reading model.layers.0.mlp.down_proj.weight.") == 1


def test_an_export_alone_gets_the_evals_of_its_run(trained, tmp_path):
    final = str(trained.folder / "final")
    scores = json.loads(printed(run_command(tmp_path, "eval", None, "--adapter", final, "--json")))
    for name in "chats", "rows":
        found = [scores[model][name]["loss"] for model in ("base", final)]
        assert found == pytest.approx(trained.series(f"eval/{name}/loss"), abs=1e-5)


def test_beside_a_moved_export_the_base_model_has_its_tokens_and_its_rope(trained, llama, tmp_path):
    moved = str(shutil.copytree(trained.folder / "final", tmp_path / "moved"))
    sets = [{"name": "chats", "dataset_path": trained.output_dir.parent / "chats.jsonl", "eval_size": 2}]
    config = {"model": llama, "load_in_4bit": True, "datasets": sets}
    scores = json.loads(printed(run_command(tmp_path, "eval", config, "--adapter", moved, "--json")))
    found = [scores[model]["chats"]["loss"] for model in ("base", moved)]
    assert found == pytest.approx(trained.series("eval/chats/loss"), abs=1e-5)


def test_under_dpo_the_base_model_is_the_reference(llama, adapter, tmp_path):
    pairs = [{"prompt": f"Say {n}.", "chosen": str(n), "rejected": "No."} for n in range(4)]
    sets = [{"name": "pairs", "dataset_path": write_rows(tmp_path / "pairs.jsonl", pairs)}]
    config = {"model": llama, "eval_datasets": sets, "rl": {"method": "dpo"}}
    table = printed(run_command(tmp_path, "eval", config, "--adapter", adapter))
    base, adapted = (line.split() for line in table.splitlines() if line.split()[:1] == ["pairs"])
    assert (base[1], base[-1]) == (f"{math.log(2):.4f}", "base")
    assert adapted[1] != base[1]


def test_with_no_eval_set_it_says_so(llama, tmp_path):
    config = {"model": llama, "datasets": [{"dataset_path": write_rows(tmp_path / "rows.jsonl", ROWS)}]}
    run = run_command(tmp_path, "eval", config, check=False)
    assert run.statuses == [2]
    assert "There is nothing to score" in run.output
