import pytest
import torch
from huggingface_hub import constants

from tests.support.in_process import WholeModel
from tests.support.oracle import load_model, make_rows, token_losses
from tests.support.tiny import save_tiny_model

ROWS = make_rows((24,))


@pytest.mark.parametrize(("revision", "layers"), [(None, 2), ("deeper", 3)])
def test_a_hub_model_is_read_at_its_revision(revision, layers, tmp_path, monkeypatch):
    """From a cache that stands for the Hub."""
    repository = tmp_path / "models--owner--tiny"
    (repository / "refs").mkdir(parents=True)
    for name, count in {"main": 2, "deeper": 3}.items():
        save_tiny_model(repository / "snapshots" / (str(count) * 40), num_hidden_layers=count)
        (repository / "refs" / name).write_text(str(count) * 40)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    expected = token_losses(load_model(repository / "snapshots" / (str(layers) * 40)), ROWS)
    torch.testing.assert_close(WholeModel("owner/tiny", model_revision=revision).losses(ROWS), expected)
