from unittest.mock import Mock

import pytest
import torch
from huggingface_hub import constants

from lorapipe.models import open_model
from lorapipe.models.io import tensor_files
from tests.support.in_process import WholeModel, make_config
from tests.support.oracle import load_model, make_rows, token_losses
from tests.support.tiny import save_tiny_model

ROWS = make_rows((24,))
COMMITS = {"main": "2" * 40, "deeper": "3" * 40}


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A cache that stands for the Hub, with a model of two layers and one of three."""
    folder = tmp_path / "models--owner--tiny"
    (folder / "refs").mkdir(parents=True)
    for name, commit in COMMITS.items():
        save_tiny_model(folder / "snapshots" / commit, num_hidden_layers=int(commit[0]))
        (folder / "refs" / name).write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return folder


@pytest.mark.parametrize("revision", [None, "deeper"])
def test_a_hub_model_is_read_at_its_revision(revision, repository):
    expected = token_losses(load_model(repository / "snapshots" / COMMITS[revision or "main"]), ROWS)
    torch.testing.assert_close(WholeModel("owner/tiny", model_revision=revision).losses(ROWS), expected)


def test_each_file_is_looked_up_once(repository, monkeypatch):
    monkeypatch.setattr(tensor_files, "find_model_file", find := Mock(wraps=tensor_files.find_model_file))
    WholeModel("owner/tiny")
    names = [call.args[1] for call in find.call_args_list]
    assert "model.safetensors.index.json" in names
    assert len(names) == len(set(names))


def test_a_push_during_loading_does_not_mix_two_commits(repository):
    reference = load_model(repository / "snapshots" / COMMITS["main"])
    model = open_model(make_config("owner/tiny"), torch.device("cpu"))
    (repository / "refs/main").write_text(COMMITS["deeper"])
    assert torch.equal(model.source.read("lm_head.weight"), reference.lm_head.weight)
