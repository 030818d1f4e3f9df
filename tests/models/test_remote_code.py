import json

import pytest
import torch
from transformers import dynamic_module_utils

from lorapipe.dataloader import load_tokenizer
from lorapipe.errors import UserError
from tests.support.in_process import WholeModel, make_config
from tests.support.oracle import load_model, make_rows, token_losses
from tests.support.tiny import save_tiny_model

ROWS = make_rows((24,))
CODE = """
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

class OwnConfig(LlamaConfig): pass
class OwnModel(LlamaForCausalLM): pass
class OwnTokenizer(PreTrainedTokenizerFast): pass
"""


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.fixture
def model(tmp_path, monkeypatch):
    """A Llama that brings code of its own."""
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = save_tiny_model(tmp_path / "model")
    (folder / "own.py").write_text(CODE)
    edit(folder / "config.json", auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"})
    edit(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "own.OwnTokenizer"]})
    return folder


@pytest.mark.parametrize("is_trusted", [False, True])
def test_only_the_tokenizer_runs_its_own_code_and_only_when_trusted(model, is_trusted):
    tokenizer = load_tokenizer(make_config(model, trust_remote_code=is_trusted))
    assert (type(tokenizer).__name__ == "OwnTokenizer") == is_trusted

    whole = WholeModel(model, trust_remote_code=is_trusted)
    torch.testing.assert_close(whole.losses(ROWS), token_losses(load_model(model), ROWS))
    assert "auto_map" not in whole.model.exported_config.to_dict()


def test_an_architecture_that_needs_its_own_code_is_refused(model):
    edit(model / "config.json", model_type="own")
    with pytest.raises(UserError, match="needs code of its own"):
        WholeModel(model, trust_remote_code=True)
