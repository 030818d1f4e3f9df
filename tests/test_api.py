"""The public Python interface, as a script and a notebook use it."""

import json
import re
import signal
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch
from jupyter_client.manager import start_new_kernel

import lorapipe
from lorapipe.errors import LorapipeError
from tests.distributed.launchers import Job
from tests.support.oracle import load_model, make_rows, token_losses
from tests.support.runs import write_config, write_rows

ROWS = make_rows()
TWO_RUNS = """
import json, lorapipe

first = lorapipe.train({path!r}, overrides={{"optimizer.lr": 0.01}})
second = lorapipe.train({keys!r}, {{"pipeline_stages": 1, "optimizer": {{"lr": 0.02}}}})
try:
    lorapipe.train({path!r}, {{"lora_rnak": 8}})
except lorapipe.UserError as error:
    runs = [[str(run.folder), str(run.final), str(run.best), run.metrics] for run in (first, second)]
    print("RESULT", json.dumps([runs, str(error)]))
"""


@pytest.fixture
def keys(llama, tmp_path, monkeypatch):
    for name, value in {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}.items():
        monkeypatch.setenv(name, value)
    return {
        "model": str(llama),
        "output_dir": str(tmp_path / "runs"),
        "cache_dir": str(tmp_path / "cache"),
        "datasets": [{"name": "rows", "dataset_path": str(write_rows(tmp_path / "rows.jsonl", ROWS)), "eval_size": 2}],
        "pipeline_stages": 2,
        "max_steps": 2,
        "run_name": None,
    }


@pytest.fixture
def two_runs(keys, tmp_path):
    return TWO_RUNS.format(path=str(write_config(tmp_path / "config.toml", keys)), keys=keys)


def check_two_runs(output):
    """Returns the first run's final export."""
    assert output.count("step 2/2") == 2, output
    assert "error:" not in output
    runs, error = json.loads(output.rpartition("RESULT")[2])
    assert "Did you mean 'lora_rank'?" in error
    assert runs[0][0] != runs[1][0]
    for (folder, final, best, metrics), lr in zip(runs, (0.01, 0.02), strict=True):
        assert (final, best) == (f"{folder}/final", f"{folder}/best_loss")
        assert [(line["step"], line["train/lr"]) for line in metrics] == [(1, lr), (2, lr)]
    return runs[0][1]


def test_a_script_without_a_main_guard_trains_twice_and_merges(two_runs, llama, tmp_path):
    (tmp_path / "script.py").write_text(two_runs)
    result = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=500)
    assert result.returncode == 0, result.stderr
    final = check_two_runs(result.stdout)
    lorapipe.merge_adapter(final, str(tmp_path / "merged"))
    expected = token_losses(load_model(llama, final), ROWS)
    torch.testing.assert_close(token_losses(load_model(tmp_path / "merged"), ROWS), expected)


@pytest.mark.slow
def test_a_jupyter_kernel_trains_twice_and_shows_the_output(two_runs):
    manager, client = start_new_kernel()
    shown = []
    try:
        reply = client.execute_interactive(two_runs, timeout=500, output_hook=shown.append)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"]
    check_two_runs("".join(message["content"]["text"] for message in shown if message["msg_type"] == "stream"))


@pytest.mark.parametrize(
    "number", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGKILL], ids=["interrupted", "killed"]
)
def test_the_run_saves_when_its_caller_is_stopped(number, keys, tmp_path):
    keys["datasets"][0]["num_repeats"] = keys["max_steps"] = 10_000
    job = Job([sys.executable, "-c", f"import lorapipe; lorapipe.train({keys!r})"], tmp_path / "log")
    try:
        job.wait_until_training()
        job.launcher.send_signal(number)
        assert job.finish() == -number
    finally:
        job.kill()
    assert len(list(tmp_path.glob("runs/*/global_step*"))) == 1
    assert ("KeyboardInterrupt" in job.output) == (number == signal.SIGINT)


def test_a_crash_on_one_rank_is_raised_with_its_cause_whatever_stdout_is(keys, tmp_path):
    class Unwritable:
        def write(self, text):
            raise OSError("closed")

    source = "import lorapipe\nclass Broken(lorapipe.Objective):\n    def loss(self, scores): 1 / 0"
    (tmp_path / "broken.py").write_text(source)
    keys |= {"pipeline_stages": 1, "plugins": [tmp_path / "broken.py"], "rl": {"method": "broken"}}
    with redirect_stdout(Unwritable()), pytest.raises(LorapipeError, match="ZeroDivisionError"):
        lorapipe.train(keys)


def test_a_mistake_that_the_ranks_find_is_raised_too(keys):
    Path(keys["datasets"][0]["dataset_path"]).write_text('{"input_ids": [1, 99999]}\n')
    with pytest.raises(lorapipe.UserError, match="line 1: the token id 99999 is outside"):
        lorapipe.train(keys)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda keys: lorapipe.train("missing.toml"), "missing.toml: no such file"),
        (lambda keys: lorapipe.train(keys | {"lora_rank": 0}), "^The config has a mistake:\n  lora_rank = 0 must be"),
        (lambda keys: lorapipe.train(keys | {"target_modules": [None]}), "TOML cannot"),
        (lambda keys: lorapipe.train(keys, ranks=3), "does not divide the 3 ranks"),
        (lambda keys: lorapipe.train(keys, {"max_steps": None}), "cannot be unset"),
        (lambda keys: lorapipe.train(keys, "max_steps=3"), "must be a dict"),
        (lambda keys: lorapipe.train(keys, 2), "must be a dict"),
        (lambda keys: lorapipe.load_config(keys), "path of a TOML file"),
        (lambda keys: lorapipe.merge_adapter("a", "b", max_shard_bytes="5GB"), "a number above 0"),
        (lambda keys: lorapipe.train(None), "path or a dict"),
        (lambda keys: lorapipe.merge_adapter(None, "merged"), "two folders"),
        (lambda keys: lorapipe.merge_adapter(keys["model"], "merged"), "not a PEFT adapter"),
    ],
)
def test_a_mistake_is_raised_and_not_printed(call, message, keys, capfd):
    capfd.readouterr()
    with pytest.raises(lorapipe.UserError, match=message):
        call(keys)
    out, err = capfd.readouterr()
    # A start that takes over half a second announces itself before the config is judged.
    assert re.fullmatch(r"(lorapipe \S+ is starting \S+\n)?", out)
    assert err == ""


def test_overrides_keep_their_python_values(keys, tmp_path):
    path = write_config(tmp_path / "config.toml", keys | {"optimizer": {"beta1": 0.5}})
    evals = [{"dataset_path": tmp_path / "rows.jsonl", "columns": {"prompt": "a, b"}}]
    values = {"run_name": "1.10 = 'x'", "optimizer": {"lr": 1e-7}, "eval_datasets": evals, "datasets.0.max_rows": 3}
    config, _ = lorapipe.load_config(path, overrides=values)
    assert (config.run_name, config.optimizer.lr, config.optimizer.beta1) == ("1.10 = 'x'", 1e-7, 0.5)
    assert (config.eval_datasets[0].columns, config.datasets[0].max_rows) == ({"prompt": "a, b"}, 3)


def test_importing_the_package_imports_nothing_else_and_training_needs_no_torch():
    program = """
import sys, lorapipe
assert [name for name in sys.modules if name.startswith(("lorapipe.", "pydantic"))] == []
lorapipe.train, lorapipe.load_config, lorapipe.Objective, lorapipe.UserError
assert "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
    assert [getattr(lorapipe, name).__name__ for name in lorapipe.__all__] == lorapipe.__all__
