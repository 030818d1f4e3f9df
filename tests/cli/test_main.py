import os
import subprocess
import sys

import pytest

from lorapipe import __version__, cli
from lorapipe.cli import train
from lorapipe.distributed import devices, launcher

HEAVY = {"torch", "transformers", "deepspeed", "datasets", "numpy"}


@pytest.fixture
def config(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text("{}")
    (tmp_path / "data.txt").write_text("text")
    path = tmp_path / "run.toml"
    path.write_text(
        f"model = '{tmp_path}/model'\noutput_dir = '{tmp_path}/out'\n[[datasets]]\ndataset_path = '{tmp_path}/data.txt'"
    )
    return path


@pytest.fixture
def calls(monkeypatch):
    """What `train` would go on to do on a machine with no GPU."""
    calls = []
    monkeypatch.setattr(devices, "count_gpus", lambda: 0)
    monkeypatch.setattr(train, "_train", lambda args, config, source: calls.append(config) or 0)
    monkeypatch.setattr(launcher, "start_ranks", lambda *arguments: calls.append(arguments) or 0)
    return calls


def run_listing_imports(*words):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "lorapipe", *words], capture_output=True, text=True, check=False
    )
    return result, {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


@pytest.mark.parametrize(
    ("words", "expected"),
    [(["--version"], f"lorapipe {__version__}\n"), ([], "commands:"), (["train", "--help"], "--resume_from")],
)
def test_help_and_version_import_nothing_slow(words, expected):
    result, imported = run_listing_imports(*words)
    assert result.returncode == 0
    assert expected in result.stdout
    assert "lorapipe.cli" in imported
    assert not imported & (HEAVY | {"pydantic", "rich"})


def test_a_config_mistake_comes_before_any_heavy_import(config):
    result, imported = run_listing_imports(
        "train", "--config", config, "--set", "lora_rnak=8", "--set", "rl.method=dpo"
    )
    assert result.returncode == 2
    assert "lora_rnak" in result.stderr
    assert "Traceback" not in result.stderr
    assert not imported & HEAVY


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["trian"], "Did you mean 'train'?"),
        (["train"], "required: --config"),
        (["train", "--config", "x.toml", "--ranks", "0"], "--ranks: expected a whole number above 0"),
        (["train", "--config", "missing.toml"], "missing.toml"),
    ],
)
def test_a_wrong_command_line_is_one_message(words, expected, capsys):
    assert cli.main(words) == 2
    error = capsys.readouterr().err
    assert error.count("error: ") == 1
    assert expected in error


@pytest.mark.parametrize(
    ("flag", "expected"),
    [([], False), (["--resume_from_checkpoint"], True), (["--resume_from_checkpoint", "{}"], "{}")],
)
def test_the_resume_flag_reaches_the_config(config, calls, flag, expected):
    folder = config.parent / 'it\'s a "földer" \\ = 1'
    folder.mkdir()
    assert cli.main(["train", "--config", str(config), *(word.format(folder) for word in flag)]) == 0
    assert calls[0].resume_from_checkpoint == (str(folder) if expected == "{}" else expected)


def test_several_stages_start_the_same_command_once_each(config, calls):
    words = ["train", "--config", str(config), "--set", "pipeline_stages=3"]
    assert cli.main(words) == 0
    assert calls == [(words, 3)]


def test_under_a_launcher_nothing_is_started(config, calls, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    words = ["--local_rank=0", "train", "--deepspeed", "--config", str(config), "--set", "pipeline_stages=2"]
    assert cli.main(words) == 0
    assert [call.pipeline_stages for call in calls] == [2]
    assert cli.main([*words, "--ranks", "4"]) == 2


def test_a_rank_that_keeps_quiet_about_a_mistake_still_exits_with_its_status():
    program = "import time; time.sleep = lambda _: __import__('signal').raise_signal(15); import lorapipe.cli as cli"
    result = subprocess.run(
        [sys.executable, "-c", f"{program}; cli.main(['train', '--config', 'missing.toml'])"],
        env=os.environ | {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"},
        capture_output=True,
        check=False,
    )
    assert (result.returncode, result.stdout + result.stderr) == (2, b"")


@pytest.mark.parametrize("plugin", ["", "import sys; sys.stdin.read()"], ids=["plain", "slow plugin"])
def test_the_first_line_comes_before_any_heavy_import(config, plugin):
    (config.parent / "plugin.py").write_text(plugin)
    command = [sys.executable, "-X", "importtime", "-m", "lorapipe", "train", "--config", config]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*command, "--set", "plugins=['plugin.py']"], text=True, **pipes) as process:
        imported = set()
        while (line := process.stdout.readline()).startswith("import time"):
            imported.add(line.rpartition("|")[2].strip().partition(".")[0])
        process.kill()
    assert line.startswith(f"lorapipe {__version__} is starting {config}.")
    assert not imported & HEAVY


def test_escape_codes_in_a_mistake_stay_text(config, capsys):
    assert cli.main(["train", "--config", str(config), "--set", "lora_rank=\x1b[2J"]) == 2
    assert "\x1b" not in capsys.readouterr().err
