"""Tensors on disk that Transformers' model has no place for are handed on."""

import pytest
import torch
from safetensors.torch import save_file
from transformers import BitsAndBytesConfig

from lorapipe.distributed.ranks import Ranks
from lorapipe.merge import merge_adapter
from lorapipe.models import ModelExport
from tests.merge.support import assert_same_logits
from tests.models.test_weights import edit_json
from tests.support.in_process import WholeModel
from tests.support.oracle import load_model, save_adapter
from tests.support.stored_formats import (
    INT4,
    PROJECTIONS,
    compressed,
    compressed_config,
    fp8,
    fp8_config,
    publish,
    tensors_in,
)
from tests.support.tiny import save_tiny_model

DEEPSEEK = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 32,
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
EXTRAS = {
    "mtp.fc.weight": torch.linspace(-1, 1, 128).view(8, 16),
    "mtp.draft_tokens": torch.arange(6).view(2, 3),
    "model.visual.patch_embed.bias": torch.linspace(0, 1, 8).half(),
}


def with_extras(model, folder):
    load_model(model).save_pretrained(folder)
    stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    tensors = {key: tensor.clone() for key, tensor in tensors_in(folder).items()}
    save_file(tensors | EXTRAS | stale, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_merge_keeps_them(dtype, llama, adapter, tmp_path):
    merge_adapter(adapter, tmp_path / "merged", base_location=with_extras(llama, tmp_path / "base"), dtype=dtype)
    merged = tensors_in(tmp_path / "merged")
    expected = {key: t.to(dtype) if dtype and t.is_floating_point() else t for key, t in EXTRAS.items()}
    torch.testing.assert_close(
        {key: merged[key] for key in merged.keys() - tensors_in(llama)}, expected, rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("settings", "encode"),
    [(fp8_config([24, 48]), fp8((24, 48), beside=".input_scale")), (compressed_config(INT4), compressed(INT4))],
    ids=["FP8", "INT4"],
)
def test_deepseeks_prediction_layer_is_expanded(settings, encode, tmp_path):
    """It is stored as one more decoder layer than the config counts."""
    plain = save_tiny_model(tmp_path / "plain", "deepseek_v3", **DEEPSEEK)
    edit_json(plain / "config.json", lambda config: config.update(num_hidden_layers=2))
    checkpoint = publish(plain, tmp_path, settings, {PROJECTIONS: encode})
    adapter = save_adapter(checkpoint.unpacked, tmp_path / "adapter", target_modules=["o_proj", "kv_a_proj_with_mqa"])

    merge_adapter(adapter, tmp_path / "merged", base_location=checkpoint.packed, dtype=torch.float32)
    merged, expected = tensors_in(tmp_path / "merged"), tensors_in(checkpoint.unpacked)
    assert merged.keys() == expected.keys()
    extra = [key for key in expected if ".layers.2." in key]
    assert any(".experts.3." in key for key in extra)
    assert all(torch.equal(merged[key], expected[key]) for key in extra)
    assert_same_logits(load_model(tmp_path / "merged"), load_model(checkpoint.unpacked, adapter))


@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_those_that_bitsandbytes_saved_are_expanded(bits, adapter, tmp_path):
    longer = save_tiny_model(tmp_path / "longer", num_hidden_layers=5)
    quantized = load_model(longer, quantization_config=BitsAndBytesConfig(**{bits: True}), device_map="cpu")
    quantized.save_pretrained(tmp_path / "base")
    edit_json(tmp_path / "base" / "config.json", lambda config: config.update(num_hidden_layers=4))

    merge_adapter(adapter, tmp_path / "merged", base_location=tmp_path / "base")
    merged, expected = tensors_in(tmp_path / "merged"), quantized.dequantize(torch.float32).state_dict()
    assert merged.keys() == tensors_in(longer).keys()
    extra = [key for key in merged if ".layers.4." in key]
    torch.testing.assert_close([merged[key] for key in extra], [expected[key] for key in extra])


def test_a_full_fine_tune_exports_each_from_one_rank(llama, tmp_path):
    trained = WholeModel(with_extras(llama, tmp_path), full_fine_tune=True)
    exported = dict(ModelExport(trained.model, lambda: iter(trained.parameters.items()), Ranks()).export_tensors())
    torch.testing.assert_close({key: exported[key] for key in exported.keys() - tensors_in(llama)}, EXTRAS)
    shares = [key for rank in range(2) for key, _ in trained.model.source.extra_tensors(rank, 2)]
    assert sorted(shares) == sorted(EXTRAS)
