"""Scaled rope and windows against Transformers, with a fresh model for each row, since its dynamic rope has state."""

import pytest
import torch
from transformers import AutoConfig

from tests.support.families import save_family
from tests.support.in_process import WholeModel
from tests.support.oracle import load_model, make_rows, token_losses
from tests.support.tiny import save_tiny_model

ROWS = make_rows((61, 9, 40, 24))
ORIGINAL = 32


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    rope = {"rope_type": "default", "rope_theta": 500.0}
    return save_tiny_model(tmp_path_factory.mktemp("model"), max_position_embeddings=ORIGINAL, rope_parameters=rope)


def stock_losses(model, rope_for_length, **changes):
    losses = []
    for row in ROWS:
        config = AutoConfig.from_pretrained(model, **changes)
        parameters = config.rope_parameters.get("full_attention", config.rope_parameters)
        parameters.update(rope_for_length(len(row["input_ids"])))
        losses.append(token_losses(load_model(model, config=config), [row]))
    return torch.cat(losses)


def yarn(factor, original=ORIGINAL):
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize(
    ("kind", "rope_for_length", "new_length"),
    [
        ("linear", lambda _: {"rope_type": "linear", "factor": 4.0}, 128),
        ("dynamic", lambda _: {"rope_type": "dynamic", "factor": 4.0}, ORIGINAL),
        ("yarn", lambda _: yarn(4.0), 128),
        ("dynamic-yarn", lambda length: yarn(max(1.0, length / ORIGINAL)), ORIGINAL),
    ],
    ids=["linear", "dynamic", "yarn", "dynamic-yarn"],
)
def test_scaled_rope_equals_transformers(kind, rope_for_length, new_length, packed, model):
    whole = WholeModel(model, rope_scaling={"type": kind, "factor": 4}, sample_packing=packed)
    expected = stock_losses(model, rope_for_length, max_position_embeddings=new_length)
    torch.testing.assert_close(whole.losses(ROWS), expected)
    assert not torch.allclose(WholeModel(model).losses(ROWS), expected, atol=1e-3)
    assert whole.model.exported_config.max_position_embeddings == new_length
    assert whole.model.exported_config.rope_parameters["rope_theta"] == 500


def test_theta_and_the_lengths_can_be_set(model):
    scaling = {"type": "yarn", "factor": 2, "original_max_position_embeddings": 20}
    whole = WholeModel(model, rope_scaling=scaling, rope_theta=9000, max_position_embeddings=99)
    torch.testing.assert_close(whole.losses(ROWS), stock_losses(model, lambda _: {**yarn(2.0, 20), "rope_theta": 9e3}))
    assert whole.model.exported_config.max_position_embeddings == 99


def test_gemma_3_scales_only_its_global_layers(tmp_path):
    model = save_family(tmp_path, "gemma3_text")
    whole = WholeModel(model, rope_scaling={"type": "linear", "factor": 8})
    torch.testing.assert_close(
        whole.losses(ROWS), stock_losses(model, lambda _: {"rope_type": "linear", "factor": 8.0})
    )


def test_phi_3_switches_to_its_long_factors_row_by_row(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
    model = save_tiny_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=ORIGINAL)
    torch.testing.assert_close(WholeModel(model).losses(ROWS), stock_losses(model, lambda _: {}))


def test_dynamic_yarn_says_that_transformers_cannot_reproduce_it(model, caplog):
    WholeModel(model, rope_scaling={"type": "dynamic-yarn", "factor": 2})
    assert "cannot reproduce" in caplog.text
