"""An adapter as servers meet it."""

import pytest
import torch

from tests.support.exports import Trained, json_of
from tests.support.families import save_family
from tests.support.in_process import WholeModel
from tests.support.oracle import load_model, make_rows, save_adapter, token_losses

ROWS = make_rows((30,))


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("mixtral"), "mixtral")


def scales(model):
    return {name: module.scaling["default"] for name, module in model.named_modules() if hasattr(module, "r")}


@torch.no_grad()
@pytest.mark.parametrize("expert_rank", [None, 2])
def test_rslora_is_exported_as_plain_lora_of_the_same_scale(expert_rank, mixtral, tmp_path):
    trained = Trained(mixtral, use_rslora=True, lora_rank=8, lora_alpha=6, expert_lora_rank=expert_rank)
    export = trained.export(tmp_path / "export")
    config = json_of(export / "adapter_config.json")
    assert not config["use_rslora"]
    assert config["lora_alpha"] / config["r"] == pytest.approx(6 / 8**0.5)
    expected = trained.losses(ROWS)
    torch.testing.assert_close(token_losses(load_model(mixtral, export), ROWS), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(WholeModel(mixtral, init_adapter=export).losses(ROWS), expected)


@pytest.mark.parametrize(
    "patterns",
    [
        {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 20}},
        {"rank_pattern": {"q_proj": 2, "up_proj": 7}, "alpha_pattern": {r"layers\.1\..*": 20}},
    ],
    ids=["apart", "overlapping"],
)
def test_the_patterns_of_an_rslora_init_adapter_keep_their_scales(patterns, llama, tmp_path):
    start = save_adapter(llama, tmp_path / "start", use_rslora=True, **patterns)
    export = Trained(llama, init_adapter=start).export(tmp_path / "export")
    assert not json_of(export / "adapter_config.json")["use_rslora"]
    assert scales(load_model(llama, export)) == pytest.approx(scales(load_model(llama, start)))


@pytest.mark.parametrize(
    ("keys", "held"),
    [
        ({}, "weights for experts or their routers"),
        ({"target_modules": ["q_proj"], "use_dora": True}, "DoRA's magnitudes"),
        ({"target_modules": ["q_proj"]}, None),
    ],
    ids=["experts", "DoRA", "neither"],
)
def test_what_servers_may_refuse_is_named_before_training(keys, held, mixtral, caplog):
    WholeModel(mixtral, **keys)
    assert (f"will hold {held}. Some servers do not load" if held else "") in caplog.text
    assert caplog.text.count("Some servers") == bool(held)


def test_the_dora_of_an_init_adapter_is_named_too(llama, tmp_path, caplog):
    WholeModel(llama, init_adapter=save_adapter(llama, tmp_path, use_dora=True))
    assert "DoRA's magnitudes. Some servers" in caplog.text
