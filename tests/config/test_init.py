import json
import shutil
from unittest.mock import MagicMock

import pytest
from huggingface_hub import HfApi
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from lorapipe.cli import build_parser
from lorapipe.config import load_config
from lorapipe.dataloader import load_tokenizer, prepare_data
from lorapipe.distributed.ranks import Ranks
from lorapipe.errors import UserError
from tests.dataloader.support import chat
from tests.support.runs import write_rows

CHATS = [chat(f"Q{number}", "A") for number in range(4)]
PAIRS = [{"prompt": f"Q{number}", "chosen": "A", "rejected": "B"} for number in range(4)]


@pytest.fixture(autouse=True)
def hub(monkeypatch, folder):
    """Stands in for the Hub, which at first is out of reach."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    monkeypatch.setattr(HfApi, "repo_info", MagicMock(side_effect=ConnectionError("no network")))
    return HfApi.repo_info


@pytest.fixture
def base(llama, folder):
    """A model with no chat template."""
    shutil.copytree(llama, folder / "base", ignore=shutil.ignore_patterns("*.jinja"))
    return "base"


def run(model, data, *flags):
    args = build_parser().parse_args(["init", "--model", str(model), "--data", str(data), *flags])
    return args.run(args)


def starter(model, data):
    """The config, whose data is then prepared as for training."""
    assert run(model, data) == 0
    config, _ = load_config("config.toml", world_size=1)
    return config, prepare_data(config, load_tokenizer(config), Ranks())


def warnings_of(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("name", ["train.jsonl", 'it\'s "$mine" \\ [é].jsonl'])
def test_the_starter_loads_without_a_notice(llama, folder, caplog, name):
    config, data = starter(llama, write_rows(folder / name, CHATS).name)
    assert (config.model, config.datasets[0].dataset_path) == (str(llama), str(folder / name))
    assert (config.rl, config.chat_template, config.datasets[0].sequence_len) == (None, None, 512)
    assert (len(data.train), len(data.evals["dataset0"])) == (3, 1)
    assert not warnings_of(caplog)


def test_a_starter_in_another_folder_finds_its_files_from_there(base, folder, monkeypatch):
    run(base, "train.jsonl", "--output", "configs/a.toml")
    monkeypatch.chdir("configs")
    config, _ = load_config("a.toml")
    assert (config.model, config.datasets[0].dataset_path) == (str(folder / "base"), str(folder / "train.jsonl"))


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (CHATS, {"chat_template": "tulu", "rl": None}),
        ([row | {"tools": [{"name": "look"}]} for row in CHATS], {"chat_template": "chatml"}),
        (PAIRS, {"rl.method": "dpo", "optimizer.lr": 5e-6}),
        ([{"text": "Short."}] * 3, {"chat_template": None, "datasets.0.eval_size": 0, "eval_steps": None}),
        ([{"input_ids": [number] * 3000} for number in range(3)], {"datasets.0.sequence_len": None}),
    ],
)
def test_what_is_detected_is_filled_in(base, folder, rows, expected):
    config, _ = starter(base, write_rows(folder / "rows.jsonl", rows))
    assert {key: config.lookup(key) for key in expected} == expected


def test_an_axolotl_file_is_named_as_one(llama, folder):
    write_rows(folder / "rows.jsonl", PAIRS)
    (folder / "sets.yml").write_text("datasets: [{path: rows.jsonl, type: chat_template.default}]")
    config, _ = starter(llama, "sets.yml")
    assert (config.datasets[0].dataset_type, config.rl.method) == ("axolotl", "dpo")


def test_unknown_columns_are_listed_for_the_user_to_map(llama, folder, caplog):
    run(llama, write_rows(folder / "rows.jsonl", [{"riddle": "Q", "punch\nline": "A"}]))
    assert "# Say which of 'riddle', \"punch\\nline\" holds what" in (folder / "config.toml").read_text()
    assert "no known format" in warnings_of(caplog)[0]
    assert load_config("config.toml")[0].datasets[0].columns == {}


def test_nothing_is_overwritten(folder):
    (folder / "config.toml").write_text("mine")
    with pytest.raises(UserError, match="--output"):
        run("owner/model", "train.jsonl")
    assert (folder / "config.toml").read_text() == "mine"


@pytest.mark.parametrize(
    ("model", "model_cause", "data", "data_cause"),
    [
        ("./none", "no such folder", "trian.jsonl", "Did you mean 'train.jsonl'"),
        ("models/lama", "Did you mean 'llama'", "train", "Did you mean 'train.jsonl'"),
        ("modles", "Did you mean 'models'", "models/rows", "no such file or folder"),
        ("models", "no config.json. Did you mean '.*models/llama'", "empty.jsonl", "no rows"),
        ("models/llama", "no usable config.json", "broken.jsonl", "line 1"),
        ("adapter", "init_adapter", "sheet.xlsx", "this kind of file"),
        ("t5", "cannot be trained", "adapter/none", "no such file"),
    ],
)
def test_both_wrong_paths_are_named_and_nothing_is_written(folder, model, model_cause, data, data_cause):
    files = {
        "models/llama/config.json": "{}",
        "adapter/adapter_config.json": "{}",
        "empty.jsonl": "",
        "sheet.xlsx": "PK",
    }
    for name, text in (files | {"broken.jsonl": "{oops\n", "t5/config.json": json.dumps({"model_type": "t5"})}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    with pytest.raises(UserError, match=f"(?s)--model {model}: .*{model_cause}.*\n--data {data}: .*{data_cause}"):
        run(model, data)
    assert not (folder / "config.toml").exists()


def test_names_that_the_hub_does_not_have_are_refused(hub):
    hub.side_effect = RepositoryNotFoundError("404", response=MagicMock())
    with pytest.raises(UserError, match=r"--model me/none: .*no such model.*\n--data me/none: .*no such dataset"):
        run("me/none", "me/none")


def test_hub_ids_that_cannot_be_looked_up_are_written_with_a_warning(caplog):
    run("owner/model", "owner/data")
    assert load_config("config.toml")[0].model == "owner/model"
    assert ["was not checked" in warning for warning in warnings_of(caplog)] == [True, True]


def test_a_gated_model_is_written_with_a_warning(hub, monkeypatch, caplog):
    hub.side_effect = None
    gate = MagicMock(side_effect=GatedRepoError("401", response=MagicMock(status_code=401)))
    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", gate)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    run("owner/model", "train.jsonl")
    assert "is gated" in warnings_of(caplog)[0]
