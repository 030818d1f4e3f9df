"""A merged model, loaded by stock Transformers, gives the logits of its adapter under stock PEFT."""

import json
import re

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig, Mxfp4Config

from lorapipe.merge import deltas, merge_adapter
from tests.merge.support import assert_same_logits, logits, merged, rewrite
from tests.support.families import FAMILIES, save_family
from tests.support.oracle import PREFIX, load_model, save_adapter
from tests.support.tiny import VOCAB_SIZE

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def assert_merges(model, adapter, reference=None):
    result, expected = merged(adapter), logits(reference or load_model(model, adapter))
    assert (expected - logits(load_model(model))).abs().max() > 1e-2
    torch.testing.assert_close(logits(result), expected, atol=1e-4, rtol=1e-4)
    return result


def names_on_disk(folder):
    return {name for file in folder.glob("*.safetensors") for name in load_file(file)}


@pytest.fixture(autouse=True)
def several_blocks_a_matrix(monkeypatch):
    monkeypatch.setattr(deltas, "ELEMENTS_AT_ONCE", 1500)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(family, tmp_path):
    model = save_family(tmp_path / "base", family)
    settings = {"target_parameters": [*EXPERTS, "mlp.router.weight"]} if family == "gpt_oss" else {}
    adapter = save_adapter(model, tmp_path / "adapter", **settings)
    result = assert_merges(model, adapter)

    assert names_on_disk(tmp_path / "merged") == names_on_disk(model)
    # The logits do not pass through a vision tower, or through experts that no token chose.
    expected = load_model(model, adapter).merge_and_unload().state_dict()
    torch.testing.assert_close(result.state_dict(), expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True},
        {"use_dora": True},
        {"rank_pattern": {"q_proj": 2, "layers.1.mlp.up_proj": 7}, "alpha_pattern": {"v_proj": 20}},
        {"target_modules": ["embed_tokens", "lm_head", "o_proj"]},
        {"target_modules": ["embed_tokens"], "use_dora": True},
        {"target_modules": ["q_proj"], "layers_to_transform": [1], "modules_to_save": ["mlp", "norm", "lm_head"]},
        {"target_modules": r".*\.[12]\..*_proj", "lora_dropout": 0.5},
    ],
    ids=["rsLoRA", "DoRA", "patterns", "embeddings", "DoRA on the embedding", "whole modules", "regex"],
)
def test_kinds_of_adapter(settings, llama, tmp_path):
    assert_merges(llama, save_adapter(llama, tmp_path / "adapter", **settings))


def test_trained_biases(tmp_path):
    model = save_family(tmp_path / "base", "qwen2")
    assert_merges(model, save_adapter(model, tmp_path / "adapter", target_modules=["q_proj"], bias="all"))


@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({}, True),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["lm_head"], "use_dora": True}, False),
    ],
    ids=str,
)
def test_a_tied_model_is_untied_only_where_it_must_be(settings, stays_tied, tied_llama, tmp_path):
    assert_merges(tied_llama, save_adapter(tied_llama, tmp_path / "adapter", **settings))
    assert AutoConfig.from_pretrained(tmp_path / "merged").tie_word_embeddings == stays_tied
    assert ("lm_head.weight" not in names_on_disk(tmp_path / "merged")) == stays_tied


def test_a_tied_multimodal_model_with_a_scaled_embedding(tmp_path):
    model = save_family(tmp_path / "base", "gemma3")
    targets = ["embed_tokens", "v_proj", "patch_embedding"]
    adapter = save_adapter(model, tmp_path / "adapter", target_modules=targets, use_dora=True)
    result = assert_merges(model, adapter)
    expected = load_model(model, adapter).merge_and_unload().model.vision_tower.state_dict()
    torch.testing.assert_close(result.model.vision_tower.state_dict(), expected)


@pytest.mark.parametrize("whole", [["embed_tokens", "lm_head"], None], ids=["trained", "frozen"])
@pytest.mark.parametrize("base", ["llama", "tied_llama"])
def test_added_tokens(base, whole, request, tmp_path):
    model = load_model(request.getfixturevalue(base))
    model.resize_token_embeddings(VOCAB_SIZE + 3, mean_resizing=False)
    lora = LoraConfig(target_modules=["q_proj"], modules_to_save=whole, init_lora_weights=False)
    model = get_peft_model(model, lora)
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        parameter.data.add_(0.03 * torch.randn_like(parameter))
    model.save_pretrained(tmp_path / "adapter")

    tokens = torch.tensor([[5, VOCAB_SIZE + 2, 9, VOCAB_SIZE]])
    assert_same_logits(merged(tmp_path / "adapter"), model, tokens)


@pytest.mark.parametrize("family", ["gemma3", "mistral3"])
def test_the_prefixes_of_transformers_4(family, tmp_path):
    model = save_family(tmp_path / "base", family)
    adapter = save_adapter(model, tmp_path / "adapter", target_modules=["q_proj"], modules_to_save=["lm_head"])
    reference = load_model(model, adapter)

    def old_name(name):
        name = name.removeprefix(PREFIX).replace("model.language_model.", "language_model.model.")
        return PREFIX + name.replace("lm_head", "language_model.lm_head").removeprefix("model.")

    rewrite(adapter, lambda tensors: {old_name(name): tensor for name, tensor in tensors.items()})
    assert_merges(model, adapter, reference)


def test_an_adapter_for_the_text_model_of_a_multimodal_checkpoint(tmp_path):
    model = save_family(tmp_path / "base", "qwen3_5")
    text_model = AutoModelForCausalLM.from_pretrained(model)
    assert not hasattr(text_model.model, "language_model")
    reference = get_peft_model(text_model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    reference.save_pretrained(tmp_path / "adapter")
    assert_merges(model, tmp_path / "adapter", reference)


def test_an_adapter_for_each_expert_as_transformers_4_had_them(tmp_path):
    model, adapter = save_family(tmp_path / "base", "mixtral"), tmp_path / "adapter"
    LoraConfig(r=2, lora_alpha=6, target_modules=["w1", "w2", "w3", "gate"]).save_pretrained(adapter)
    base = {name: tensor for file in model.glob("*.safetensors") for name, tensor in load_file(file).items()}
    tensors, expected = {}, dict(base)
    for name in filter(re.compile(r"block_sparse_moe").search, base):
        down, up = torch.randn(2, base[name].shape[1]), torch.randn(base[name].shape[0], 2)
        stem = PREFIX + name.removesuffix("weight")
        tensors |= {f"{stem}lora_A.weight": down, f"{stem}lora_B.weight": up}
        expected[name] = base[name] + 3 * up @ down
    save_file(tensors, adapter / "adapter_model.safetensors")

    merge_adapter(adapter, tmp_path / "merged", base_location=str(model))
    torch.testing.assert_close(load_file(next((tmp_path / "merged").glob("*.safetensors"))), expected)


@pytest.mark.parametrize(
    "settings",
    [{"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}, {"load_in_8bit": True}],
    ids=["nf4", "int8"],
)
def test_a_base_that_was_saved_quantized(settings, llama, adapter, tmp_path):
    quantized = load_model(llama, quantization_config=BitsAndBytesConfig(**settings), device_map="cpu")
    quantized.save_pretrained(tmp_path / "base")
    reference = PeftModel.from_pretrained(quantized.dequantize(torch.float32), adapter)

    merge_adapter(adapter, tmp_path / "merged", base_location=str(tmp_path / "base"))
    assert "quantization_config" not in json.loads((tmp_path / "merged" / "config.json").read_text())
    assert_same_logits(load_model(tmp_path / "merged"), reference)


def test_a_base_in_mxfp4(tmp_path):
    plain = load_model(save_family(tmp_path / "plain", "gpt_oss"), dtype=torch.bfloat16)
    adapter = save_adapter(tmp_path / "plain", tmp_path / "adapter", target_parameters=EXPERTS)
    tensors = plain.state_dict()
    for name in [name for name in tensors if name.endswith(tuple(EXPERTS))]:
        groups = tensors.pop(name).mT.unflatten(-1, (-1, 32)).shape[:-1]
        tensors[f"{name}_scales"] = torch.full(groups, 121, dtype=torch.uint8)
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
    plain.config.quantization_config = {"quant_method": "mxfp4"}
    plain.config.save_pretrained(tmp_path / "base")
    save_file(tensors, tmp_path / "base" / "model.safetensors")

    expanded = load_model(tmp_path / "base", quantization_config=Mxfp4Config(dequantize=True)).float()
    result = merged(adapter, base_location=str(tmp_path / "base"), dtype=torch.float32)
    assert_same_logits(result, PeftModel.from_pretrained(expanded, adapter))


def test_half_precision_is_rounded_once(llama, adapter, tmp_path):
    load_model(llama, dtype=torch.bfloat16).save_pretrained(tmp_path / "base")
    exact = load_model(tmp_path / "base", adapter).merge_and_unload().state_dict()
    for dtype, expected_dtype in [(None, torch.bfloat16), (torch.float32, torch.float32)]:
        out = tmp_path / str(dtype)
        merge_adapter(adapter, out, base_location=str(tmp_path / "base"), dtype=dtype)
        result = AutoModelForCausalLM.from_pretrained(out, dtype="auto").state_dict()
        torch.testing.assert_close(result, {name: tensor.to(expected_dtype) for name, tensor in exact.items()})
        assert {tensor.dtype for tensor in load_file(next(out.glob("*.safetensors"))).values()} == {expected_dtype}


@pytest.mark.parametrize(("scale", "is_told"), [(1, False), (0.01, True)])
def test_a_change_that_rounding_blurs_is_told(scale, is_told, llama, tmp_path, caplog):
    load_model(llama, dtype=torch.bfloat16).save_pretrained(tmp_path / "base")
    adapter = save_adapter(tmp_path / "base", tmp_path / "adapter", lora_alpha=6 * scale)
    result = merged(adapter, rounding="nearest").state_dict()
    base, exact = load_model(tmp_path / "base").state_dict(), load_model(tmp_path / "base", adapter).merge_and_unload()
    error, change = (
        torch.cat([(tensor - other[name]).flatten() for name, tensor in exact.state_dict().items()]).norm()
        for other in (result, base)
    )
    assert (f"rounding error is {error / change:.0%} of it" in caplog.text) == is_told
    assert ("rounding error" in caplog.text) == is_told


def test_an_architecture_that_lorapipe_does_not_train(tmp_path):
    """GPT-2 stores its matrices as [inputs, outputs]."""
    config = AutoConfig.for_model("gpt2", vocab_size=VOCAB_SIZE, n_embd=32, n_layer=2, n_head=2)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    assert_merges(tmp_path / "base", save_adapter(tmp_path / "base", tmp_path / "adapter", use_dora=True))
