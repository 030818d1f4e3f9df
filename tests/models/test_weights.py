"""Where weights come from, and what happens when they are not all there."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lorapipe.errors import UserError
from lorapipe.models import open_model
from lorapipe.models.io.tensor_files import TensorFiles
from tests.support.families import FAMILIES, save_family
from tests.support.in_process import WholeModel, make_config
from tests.support.oracle import load_model, make_rows, token_losses

CPU = torch.device("cpu")
UP = "model.layers.2.mlp.up_proj.weight"


@pytest.fixture
def copy(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


def shard_of(folder, name):
    return folder / json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][name]


def rewrite(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def test_a_layer_reads_its_own_tensors_and_no_others(llama, monkeypatch):
    keys, read_key = [], TensorFiles.read
    monkeypatch.setattr(TensorFiles, "read", lambda files, key: keys.append(key) or read_key(files, key))
    model = open_model(make_config(llama, load_in_4bit=True), CPU)
    assert keys == []
    model.build_layer(3)
    assert len(keys) == 9
    assert all(key.startswith("model.layers.2.") for key in keys)


@pytest.mark.parametrize("damage", ["missing", "cut off"])
def test_a_bad_shard_is_named_before_anything_loads(damage, copy):
    shard = shard_of(copy, UP)
    if damage == "missing":
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(UserError, match=f"{shard.name} is {damage}"):
        open_model(make_config(copy), CPU)


def test_a_missing_tensor_is_named(copy):
    rewrite(shard_of(copy, UP), lambda tensors: tensors.pop(UP))
    with pytest.raises(UserError, match=f"lacks {UP}"):
        WholeModel(copy)
    edit_json(copy / "model.safetensors.index.json", lambda index: index["weight_map"].pop(UP))
    with pytest.raises(UserError, match=f"lack {UP}"):
        open_model(make_config(copy), CPU)


def test_a_missing_expert_is_named(tmp_path):
    model, name = save_family(tmp_path, "olmoe"), "model.layers.1.mlp.experts.2.down_proj.weight"
    edit_json(model / "model.safetensors.index.json", lambda index: index["weight_map"].pop(name))
    with pytest.raises(UserError, match=r"layers\.1\.mlp\.experts\.down_proj"):
        WholeModel(model)


def test_a_tensor_of_another_shape_is_named(copy):
    edit_json(copy / "config.json", lambda config: config.update(intermediate_size=64))
    with pytest.raises(UserError, match=r"gate_proj.weight has the shape \[128, 64\] on disk"):
        WholeModel(copy)


def test_other_formats_are_refused_by_name(copy):
    (copy / "model.safetensors.index.json").unlink()
    with pytest.raises(UserError, match="Only safetensors"):
        WholeModel(copy)
    edit_json(copy / "config.json", lambda config: config.update(quantization_config={"quant_method": "awq"}))
    with pytest.raises(UserError, match="quantized with awq"):
        WholeModel(copy)


def test_mxfp4_experts_are_read_as_transformers_reads_them(tmp_path):
    from transformers import Mxfp4Config

    model = save_family(tmp_path / "model", "gpt_oss")
    tensors = {name: tensor for file in model.glob("*.safetensors") for name, tensor in load_file(file).items()}
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 123, (experts, outputs, inputs // 32), dtype=torch.uint8)
    packed = shutil.copytree(model, tmp_path / "packed", ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file(tensors, packed / "model.safetensors")
    edit_json(packed / "config.json", lambda config: config.update(quantization_config={"quant_method": "mxfp4"}))

    rows, reference = make_rows((24, 9)), load_model(packed, quantization_config=Mxfp4Config(dequantize=True)).float()
    torch.testing.assert_close(WholeModel(packed).losses(rows), token_losses(reference, rows))


@pytest.mark.parametrize("family", [f for f in FAMILIES if f in ("llama", "gemma3", "gpt_oss", "qwen3_moe", "qwen3_5")])
def test_from_scratch_draws_as_transformers_does_and_reads_no_weights(family, tmp_path):
    model = save_family(tmp_path, family)
    config = load_model(model).config
    for file in model.glob("*.safetensors*"):
        file.unlink()
    ours = WholeModel(model, full_fine_tune=True, from_scratch=True).parameters
    again = WholeModel(model, full_fine_tune=True, from_scratch=True).parameters
    stock = dict(type(open_model(make_config(model), torch.device("meta")).skeleton.model)(config).named_parameters())
    for name, parameter in ours.items():
        assert torch.equal(parameter, again[name])
        if stock[name].std() == 0:
            assert torch.equal(parameter, stock[name]), name
        elif parameter.numel() > 1000:
            assert parameter.std().item() == pytest.approx(stock[name].std().item(), rel=0.15), name
        else:
            assert parameter.isfinite().all(), name


def test_chat_tokens_with_untrained_frozen_embeddings_are_named(copy, caplog):
    name = "model.embed_tokens.weight"
    rewrite(shard_of(copy, name), lambda tensors: tensors[name][257].mul_(1e-6))
    special_tokens = {257: "<|im_start|>", 258: "<|im_end|>"}
    WholeModel(copy, special_tokens=special_tokens, modules_to_save=["embed_tokens"])
    assert "never trained" not in caplog.text
    WholeModel(copy, special_tokens=special_tokens)
    assert "never trained, and are frozen: <|im_start|>." in caplog.text
