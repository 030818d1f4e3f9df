"""Every command and flag of release 0.1.0, each shown to work."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lorapipe.cli import main
from lorapipe.config import load_config
from tests.promises.support import lorapipe, on_ranks
from tests.support.oracle import TOLERANCE, assert_same, load_model, make_rows, token_losses
from tests.support.runs import Run, write_config, write_rows

FLAGS = {
    "init": ["--model", "--data", "--output"],
    "data": ["--config", "--set", "--dump", "--debug_dataset"],
    "plan": ["--config", "--set", "--gpus", "--json"],
    "train": [
        *("--config", "--set", "--ranks", "--resume_from_checkpoint"),
        *("--debug_dataset", "--no_quantiles", "--deepspeed_config"),
    ],
    "merge": ["--base", "--dequantized", "--dtype", "--max_shard_size"],
    "doctor": ["--ranks", "--link_timeout"],
}
HIDDEN_FLAGS = {
    "train": ["--local_rank=0", "--local-rank=0", "--deepspeed"],
    "doctor": ["--local_rank=0", "--local-rank=0"],
}
PLAN_KEYS = {
    *("fits", "stages", "replicas", "schedule", "chunk_layers", "micro_batches", "largest_micro_batch", "host_gib"),
    *("idle_share", "longest_sequence", "step_seconds", "epoch_seconds", "assumed_speeds", "remedies"),
}
PLAN_STAGE_KEYS = {
    *("layers", "recomputed_layers", "micro_batches_in_flight", "peak_gib", "card_gib", "headroom_gib", "host_gib"),
    *("weights_gib", "adapters_gib", "gradients_gib", "optimizer_gib", "activations_gib", "workspace_gib", "head_gib"),
    "idle_share",
}
PLAN_MICRO_BATCH_KEYS = {"tokens", "sequences", "longest", "trained", "shared"}
PLAN_SPEED_KEYS = {"operations", "memory", "link", "kernel_seconds"}
PLAN_REMEDY_KEYS = {"set", "epoch_seconds", "changes_numbers"}

ROOT = Path(__file__).parents[2]
ROWS = make_rows()


@pytest.fixture
def project(tmp_path, llama):
    write_rows(tmp_path / "rows.jsonl", ROWS)
    config = {"model": llama, "output_dir": "out", "datasets": [{"dataset_path": "rows.jsonl"}]}
    write_config(tmp_path / "run.toml", config | {"save_every_n_epochs": 0})
    return tmp_path


def run_script(name, *argv):
    sys.argv = [name, *argv]
    if name.endswith(".py"):
        runpy.run_path(str(ROOT / name), run_name="__main__")
    else:
        runpy.run_module(name, run_name="__main__")


def help_of(capsys, *argv):
    try:
        status = main(list(argv))
    except SystemExit as stop:
        status = stop.code
    assert status == 0
    return capsys.readouterr().out.replace(",", " ").split()


@pytest.mark.parametrize("argv", [[], ["-h"], ["--help"]])
def test_the_help_lists_every_command(argv, capsys):
    assert set(help_of(capsys, *argv)) >= {*FLAGS, "--version"}


@pytest.mark.parametrize("command", FLAGS)
def test_a_commands_help_lists_every_flag(command, capsys):
    assert set(help_of(capsys, command, "--help")) >= {*FLAGS[command], "-h", "--help"}


def test_version_through_python_m(tmp_path):
    from lorapipe import __version__

    assert on_ranks(tmp_path, run_script, "lorapipe", "--version") == f"lorapipe {__version__}\n"


@pytest.mark.parametrize(("flags", "written"), [([], "config.toml"), (["--output", "new/own.toml"], "new/own.toml")])
def test_init(project, llama, flags, written):
    lorapipe(project, "init", "--model", llama, "--data", "rows.jsonl", *flags)
    config, _ = load_config(project / written)
    assert (config.model, config.datasets[0].dataset_path) == (str(llama), str(project / "rows.jsonl"))


def test_data(project):
    flags = ["--set", "datasets.0.max_rows=5", "--set", "datasets.0.name=own", "--dump", "dump.jsonl"]
    lorapipe(project, "data", "--config", "run.toml", *flags)
    dumped = [json.loads(line) for line in (project / "dump.jsonl").read_text().splitlines()]
    assert [(row["dataset"], row["input_ids"], row["labels"]) for row in dumped] == [
        ("own", row["input_ids"], row["labels"]) for row in ROWS[:5]
    ]


@pytest.mark.parametrize("command", ["data", "train"])
def test_debug_dataset_shows_so_many_rows_and_trains_nothing(project, command):
    write_rows(project / "rows.jsonl", [{"prompt": "Say it.", "completion": f"Reply{index}."} for index in range(5)])
    output = lorapipe(project, command, "--config", "run.toml", "--debug_dataset", 3)
    assert [f"Reply{index}." in output for index in range(5)] == [True, True, True, False, False]
    assert not list(project.glob("out/*/metrics.jsonl"))


def plan_to_file(*flags):
    with Path("plan.json").open("w") as sys.stdout:
        status = main(["plan", "--config", "run.toml", "--json", *flags])
    sys.stdout = sys.__stdout__
    return status


def test_plan(project):
    on_ranks(project, plan_to_file, "--gpus", "24,16", "--set", "pipeline_stages=2")
    plan = json.loads((project / "plan.json").read_text())
    assert plan.keys() >= PLAN_KEYS
    assert plan["largest_micro_batch"].keys() >= PLAN_MICRO_BATCH_KEYS
    assert plan["assumed_speeds"].keys() >= PLAN_SPEED_KEYS
    assert [PLAN_STAGE_KEYS - stage.keys() for stage in plan["stages"]] == [set(), set()]
    assert [stage["card_gib"] for stage in plan["stages"]] == [24, 16]
    assert sum(stage["layers"] for stage in plan["stages"]) == 4
    assert plan["fits"] is True


def test_a_plan_that_does_not_fit_has_status_1_and_remedies(project):
    write_rows(project / "rows.jsonl", make_rows([500] * 32))
    on_ranks(project, plan_to_file, "--gpus", "0.08", "--set", "micro_batch_size_per_gpu=32", status=1)
    plan = json.loads((project / "plan.json").read_text())
    assert plan["fits"] is False
    assert plan["remedies"]
    assert all(remedy.keys() >= PLAN_REMEDY_KEYS for remedy in plan["remedies"])


def test_train_py_with_the_flags_that_a_launcher_passes(project):
    (project / "ds.json").write_text(json.dumps({"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0.5}))
    flags = ["--config", "run.toml", "--deepspeed_config", "ds.json", "--ranks", "2", "--no_quantiles"]
    flags += ["--set", "optimizer.lr=0.003", "--set", "pipeline_stages=2", *HIDDEN_FLAGS["train"]]
    on_ranks(project, run_script, "train.py", *flags, ranks=2)
    run = Run(project / "out", [], [])
    assert run.series("train/lr") == [0.003] * 4
    assert "train/stage1/idle_share" in run.metrics[0]
    assert not [tag for line in run.metrics for tag in line if "quantile" in tag]
    assert run.tensors()


@pytest.mark.parametrize("flag", ["--local_rank=0", "--local-rank=0"])
def test_a_launchers_flag_may_come_before_the_command(flag, capsys):
    assert "--resume_from_checkpoint" in help_of(capsys, flag, "train", "--help")


def test_ranks_is_checked_against_the_stages(project, monkeypatch, capsys):
    monkeypatch.chdir(project)
    assert main(["train", "--config", "run.toml", "--set", "pipeline_stages=2", "--ranks", "3"]) == 2
    assert "3 ranks" in capsys.readouterr().err


def test_resume_from_checkpoint_alone_and_with_a_folder(project):
    train = ["train", "--config", "run.toml", "--set", "checkpoint_steps=1"]
    lorapipe(project, *train, "--set", "max_steps=2", "--resume_from_checkpoint")
    run = Run(project / "out", [], [])
    first, lines = run.folder, run.metrics
    assert run.series("step") == [1, 2]
    lorapipe(project, *train, "--set", "max_steps=3", "--resume_from_checkpoint", first / "global_step1")
    assert run.folder != first
    assert run.series("step") == [1, 2, 3]
    assert run.metrics[0] == lines[0]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_merge(tmp_path, tied_llama, adapter, dtype):
    lorapipe(tmp_path, "merge", adapter, "merged", "--base", tied_llama, "--dtype", dtype, "--max_shard_size", "100KB")
    shards = [load_file(file) for file in (tmp_path / "merged").glob("*.safetensors")]
    assert len(shards) > 2
    assert {tensor.dtype for shard in shards for tensor in shard.values()} == {getattr(torch, dtype)}
    expected = load_model(tied_llama, adapter).merge_and_unload().state_dict()
    rounded = {name: tensor.to(getattr(torch, dtype)) for name, tensor in expected.items()}
    # Either of the two neighbours in that dtype will do.
    tolerance = TOLERANCE if dtype == "float32" else torch.finfo(getattr(torch, dtype)).eps
    assert_same(load_model(tmp_path / "merged").state_dict(), rounded, tolerance)


def test_merge_dequantized_gives_the_model_that_training_saw(project):
    keys = ["load_in_4bit=true", "max_steps=1", "eval_datasets=[{name = 'held', dataset_path = 'rows.jsonl'}]"]
    lorapipe(project, "train", "--config", "run.toml", *(f"--set={key}" for key in keys))
    run = Run(project / "out", [], [])
    lorapipe(project, "merge", run.folder / "final", "merged", "--dequantized")
    loss = token_losses(load_model(project / "merged"), ROWS).mean().item()
    assert [loss] == pytest.approx(run.series("eval/held/loss"), rel=1e-5)


def test_doctor(tmp_path):
    output = lorapipe(tmp_path, "doctor", "--ranks", 1, "--link_timeout", 60, *HIDDEN_FLAGS["doctor"])
    assert "All checks passed" in output
