"""What trains, against stock PEFT."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict

from lorapipe.errors import UserError
from lorapipe.models.lora.linear import LowRank, project
from lorapipe.models.lora.norms import STACKED_AT_ONCE, cap_adapter_norms
from lorapipe.models.quantization.frozen import PlainWeight
from tests.support.families import save_family
from tests.support.in_process import DEVICES, WholeModel
from tests.support.oracle import PREFIX, assert_same, gradients_of, load_model, make_rows, save_adapter, token_losses

ROWS = make_rows((24, 9, 40))

SETTINGS = [
    {"use_dora": True},
    {"use_rslora": True},
    {"modules_to_save": ["embed_tokens", "lm_head"]},
    {"modules_to_save": ["input_layernorm", "down_proj"]},
    {"target_modules": ["embed_tokens", "lm_head", "v_proj"]},
    {"target_modules": r".*\.1\.mlp\.(up|down)_proj"},
    {"target_modules": ["q_proj", "o_proj"], "layers_to_transform": [1, 3]},
]


@pytest.mark.parametrize(
    "settings", [*SETTINGS, {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"k_proj": 9}}], ids=str
)
def test_gradients_match_stock_peft(settings, tied_llama, tmp_path):
    adapter = save_adapter(tied_llama, tmp_path, **settings)
    reference = load_model(tied_llama, adapter)
    expected = gradients_of(reference, token_losses(reference, ROWS).mean())
    assert_same(WholeModel(tied_llama, init_adapter=adapter).gradients(ROWS), expected)


@pytest.mark.parametrize(
    ("family", "settings"),
    [*(("llama", settings) for settings in SETTINGS), ("mixtral", {}), ("mixtral", {"target_modules": ["w1", "w3"]})],
    ids=str,
)
def test_a_new_adapter_is_the_one_that_peft_would_make(family, settings, tmp_path):
    model = save_family(tmp_path, family)
    whole = WholeModel(model, lora_rank=4, lora_alpha=6, **settings)
    stock = get_peft_model(
        load_model(model), LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **settings})
    )
    loss = token_losses(stock, ROWS).mean()
    expected = gradients_of(stock, loss)
    assert {name: p.shape for name, p in whole.parameters.items()} == {name: g.shape for name, g in expected.items()}
    assert whole.losses(ROWS).mean().item() == pytest.approx(loss.item(), rel=1e-6)

    # With B at zero, its gradient is where a wrong scale would show.
    set_peft_model_state_dict(stock, {PREFIX + name: tensor for name, tensor in whole.parameters.items()})
    assert_same(whole.gradients(ROWS), gradients_of(stock, token_losses(stock, ROWS).mean()))


def test_adapters_are_seeded_by_name(llama):
    name = "model.layers.2.self_attn.v_proj.lora_A.weight"
    everywhere = WholeModel(llama).parameters
    alone = WholeModel(llama, target_modules=["v_proj"], layers_to_transform="2:2").parameters
    assert torch.equal(everywhere[name], alone[name])
    assert not torch.equal(everywhere[name], everywhere[name.replace("v_proj", "k_proj")])
    assert not torch.equal(everywhere[name], WholeModel(llama, seed=1).parameters[name])
    assert 0.9 / 8 < everywhere[name].abs().max() <= 1 / 8


def test_layers_to_transform_also_limits_all_linear_and_experts(tmp_path):
    whole = WholeModel(save_family(tmp_path, "mixtral"), layers_to_transform="0:0,2:3", lora_dropout=0.1)
    assert {name.split(".")[2] for name in whole.parameters} == {"0", "2", "3"}
    assert any(".experts." in name for name in whole.parameters)


def test_dropout_in_the_fused_operation_is_dropout():
    torch.manual_seed(0)
    inputs, down, up = (torch.randn(shape).double().requires_grad_() for shape in ((200, 8), (3, 8), (5, 3)))
    matrix, upstream = torch.randn(5, 8).double(), torch.randn(200, 5).double()
    torch.manual_seed(1)
    kept = torch.empty(200, 8, dtype=torch.bool).bernoulli_(0.75)
    expected = inputs @ matrix.T + 2 * (inputs * kept / 0.75) @ down.T @ up.T
    torch.manual_seed(1)
    actual = project(inputs, PlainWeight(matrix), LowRank(down, up, 2.0, dropout=0.25))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out, (inputs, down, up), upstream) for out in (actual, expected)))


def test_dora_with_dropout_matches_peft_on_the_same_masks(llama, tmp_path):
    adapter = save_adapter(llama, tmp_path, use_dora=True, lora_dropout=0.3)
    ours = WholeModel(llama, init_adapter=adapter, lora_dropout=0.3).layers[1].layer.mlp.up_proj
    stock = load_model(llama, adapter).train().base_model.model.model.layers[0].mlp.up_proj
    inputs, outputs = torch.randn(1, 10, 64), []
    for layer in (ours, stock):
        torch.manual_seed(0)
        outputs.append(layer(inputs))
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("device", DEVICES)
def test_dropout_depends_on_the_place_in_the_plan_and_is_off_in_eval(device, llama, adapter):
    whole = WholeModel(llama, device, init_adapter=adapter, lora_dropout=0.5)
    first = whole.losses(ROWS, place=(0, 1))
    assert not torch.allclose(whole.losses(ROWS, place=(0, 2)), first)
    assert torch.equal(whole.losses(ROWS, place=(0, 1)), first)
    whole.layers.eval()
    assert torch.equal(whole.losses(ROWS), WholeModel(llama, device, init_adapter=adapter).losses(ROWS))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("stacked_at_once", [STACKED_AT_ONCE, 2000])
def test_norms_and_their_cap_are_those_of_the_whole_product(family, stacked_at_once, tmp_path, monkeypatch):
    monkeypatch.setattr("lorapipe.models.lora.norms.STACKED_AT_ONCE", stacked_at_once)
    model = save_family(tmp_path / "model", family)
    adapter = save_adapter(model, tmp_path / "adapter")
    deltas = [m.get_delta_weight("default") for m in load_model(model, adapter).modules() if hasattr(m, "lora_A")]
    expected = torch.cat([delta.norm(dim=(-2, -1)).flatten() for delta in deltas]).sort().values
    cap, layers = expected.median().item(), WholeModel(model, init_adapter=adapter).layers
    torch.testing.assert_close(torch.tensor(sorted(cap_adapter_norms(layers, "default", cap))), expected)
    torch.testing.assert_close(
        torch.tensor(sorted(cap_adapter_norms(layers, "default", None))), expected.clamp(max=cap)
    )


def test_full_fine_tuning_picks_parameters_by_substring(llama):
    whole = WholeModel(llama, full_fine_tune=True, target_modules=["3.mlp.up", "model.norm"])
    assert set(whole.parameters) == {"model.layers.3.mlp.up_proj.weight", "model.norm.weight"}
    reference = load_model(llama)
    expected = gradients_of(reference, token_losses(reference, ROWS).mean())
    assert_same(whole.gradients(ROWS), {name: expected[name] for name in whole.parameters})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"target_modules": ["qproj"]}, "no 'qproj'. Did you mean 'q_proj'"),
        ({"target_modules": "(q_proj"}, "not a valid regular expression"),
        ({"modules_to_save": ["lmhead"]}, "Did you mean 'lm_head'"),
        ({"layers_to_transform": "2:4"}, "layer 4, but the model's layers are 0 to 3"),
        ({"full_fine_tune": True, "target_modules": ["wq"]}, "no parameter"),
        ({"offload_mlp_to_cpu": 2}, "the model has none"),
    ],
    ids=str,
)
def test_mistakes_are_named(keys, message, llama):
    with pytest.raises(UserError, match=message):
        WholeModel(llama, **keys)


def test_dora_on_experts_is_refused_with_the_way_forward(tmp_path):
    with pytest.raises(UserError, match="no DoRA for experts"):
        WholeModel(save_family(tmp_path, "mixtral"), use_dora=True)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"r": 8}, r"is \[4, 64\], where the model needs \[8, 64\]"),
        ({"target_modules": ["q_proj"]}, "has no place for"),
        ({"init_lora_weights": "pissa"}, "changes the base model"),
    ],
    ids=str,
)
def test_an_init_adapter_that_does_not_fit_is_refused(edit, message, llama, tmp_path):
    path = save_adapter(llama, tmp_path) / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | edit))
    with pytest.raises(UserError, match=message):
        WholeModel(llama, init_adapter=tmp_path)


def test_whole_modules_get_a_notice(llama, caplog):
    WholeModel(llama, modules_to_save=["lm_head"])
    assert "Some servers do not load" in caplog.text
