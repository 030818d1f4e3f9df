from argparse import ArgumentParser

import pytest

from lorapipe.cli import init
from lorapipe.config import load_config
from lorapipe.errors import UserError


def run(*words):
    parser = ArgumentParser()
    init.add_arguments(parser)
    return init.run(parser.parse_args(words))


@pytest.mark.parametrize("name", ["train.jsonl", 'it\'s "$mine" \\ [é].jsonl'])
def test_the_starter_loads_without_a_notice(folder, caplog, name):
    (folder / name).touch()
    assert run("--model", "owner/model", "--data", name) == 0
    config, _ = load_config("config.toml", world_size=1)
    assert (config.model, config.datasets[0].dataset_path) == ("owner/model", str(folder / name))
    assert not caplog.messages


def test_a_starter_in_another_folder_finds_its_files_from_there(folder, monkeypatch):
    (folder / "base").mkdir()
    run("--model", "base", "--data", "train.jsonl", "--output", "configs/a.toml")
    monkeypatch.chdir("configs")
    config, _ = load_config("a.toml")
    assert (config.model, config.datasets[0].dataset_path) == (str(folder / "base"), str(folder / "train.jsonl"))


def test_nothing_is_overwritten(folder):
    (folder / "config.toml").write_text("mine")
    with pytest.raises(UserError, match="--output"):
        run("--model", "owner/model", "--data", "train.jsonl")
    assert (folder / "config.toml").read_text() == "mine"


def test_missing_files_are_named_and_nothing_is_written(folder):
    with pytest.raises(UserError, match=r"--model \./base: no such folder.*\n--data trian\.jsonl: .*'train\.jsonl'"):
        run("--model", "./base", "--data", "trian.jsonl")
    assert not (folder / "config.toml").exists()
