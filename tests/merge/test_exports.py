"""From lorapipe's own layers and exports to a merged model: it is the model that was trained."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import save_file
from transformers import AutoConfig, AutoTokenizer, BitsAndBytesConfig

from lorapipe.distributed.ranks import Ranks
from lorapipe.errors import UserError
from lorapipe.models import ModelExport
from tests.merge.support import assert_same_logits, merge, merged
from tests.support.families import FAMILIES, save_family
from tests.support.in_process import DEVICES, WholeModel
from tests.support.oracle import load_model, make_rows, token_losses
from tests.support.runs import train, write_rows
from tests.support.tiny import CHATML, save_tiny_model

ROWS = make_rows((30, 9))
NF4 = {"bnb": {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["k_proj"]}}
HQQ = {"hqq": {"nbits": 3, "dynamic_config": {"down_proj": {"nbits": 2, "group_size": 32, "axis": 1}}}}


@torch.no_grad()
def export(model, folder, device="cpu", **keys):
    """Export an adapter that is well away from its start, and give the losses that the trainer's layers compute."""
    trained = WholeModel(model, device, lora_rank=4, lora_alpha=6, **keys)
    torch.manual_seed(0)
    for parameter in trained.parameters.values():
        parameter.add_(0.03 * torch.randn_like(parameter))
    exported = ModelExport(trained.model, lambda: iter(trained.parameters.items()), Ranks())
    folder.mkdir()
    exported.write_configs(folder)
    tensors = {name: tensor.cpu().clone() for name, tensor in exported.export_tensors()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return trained.losses(ROWS, window=keys.get("sliding_window")).cpu()


@torch.no_grad()
def assert_has_losses(model, expected):
    torch.testing.assert_close(token_losses(model, ROWS), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_on_the_dequantized_base(family, tmp_path):
    expected = export(save_family(tmp_path / "base", family), tmp_path / "adapter", quantization=NF4)
    assert_has_losses(merged(tmp_path / "adapter", dequantized=True), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "keys",
    [
        {"quantization": HQQ, "use_rslora": True},
        {"load_in_4bit": True, "use_dora": True, "modules_to_save": ["o_proj", "embed_tokens"]},
    ],
    ids=["HQQ and rsLoRA", "DoRA and whole modules"],
)
def test_other_quantizations_and_adapters(keys, device, llama, tmp_path):
    expected = export(llama, tmp_path / "adapter", device, **keys)
    assert_has_losses(merged(tmp_path / "adapter", dequantized=True), expected)


def test_int8_gives_the_weights_that_bitsandbytes_expands(llama, tmp_path):
    """Its matmuls quantize their inputs too, which no merged weight can stand for."""
    export(llama, tmp_path / "adapter", quantization={"bnb": {"load_in_8bit": True}}, target_modules=["q_proj"])
    quantized = load_model(llama, quantization_config=BitsAndBytesConfig(load_in_8bit=True), device_map="cpu")
    result, expected = merged(tmp_path / "adapter", dequantized=True), quantized.dequantize(torch.float32)
    torch.testing.assert_close(result.model.layers[1].mlp.state_dict(), expected.model.layers[1].mlp.state_dict())


def test_the_experts_of_a_base_that_was_saved_with_all_else_quantized(tmp_path):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    original = save_family(tmp_path / "original", "mixtral")
    load_model(original, quantization_config=settings, device_map="cpu").save_pretrained(tmp_path / "base")
    expected = export(tmp_path / "base", tmp_path / "adapter")
    assert_has_losses(merged(tmp_path / "adapter", dequantized=True), expected)


def test_a_half_precision_base_is_not_rounded_between_dequantizing_and_merging(llama, tmp_path):
    load_model(llama, dtype=torch.bfloat16).save_pretrained(tmp_path / "base")
    expected = export(tmp_path / "base", tmp_path / "adapter", load_in_4bit=True)
    assert_has_losses(merged(tmp_path / "adapter", dequantized=True, dtype=torch.float32), expected)


def test_the_original_base_is_the_default_and_the_other_is_offered(llama, tmp_path, caplog):
    caplog.set_level("INFO", "lorapipe")
    export(llama, tmp_path / "adapter", load_in_4bit=True)
    assert_same_logits(merged(tmp_path / "adapter"), load_model(llama, tmp_path / "adapter"))
    assert "add --dequantized" in caplog.text


def test_there_is_nothing_to_dequantize_after_plain_training(llama, tmp_path):
    export(llama, tmp_path / "adapter")
    with pytest.raises(UserError, match="trained without quantization"):
        merged(tmp_path / "adapter", dequantized=True)


@pytest.mark.parametrize("family", ["qwen3", "mistral3"])
def test_the_rope_and_the_window_that_were_trained(family, tmp_path):
    keys = {"rope_theta": 500.0, "rope_scaling": {"type": "yarn", "factor": 4}, "sliding_window": 5}
    expected = export(save_family(tmp_path / "base", family), tmp_path / "adapter", **keys)
    assert_has_losses(merged(tmp_path / "adapter"), expected)


def test_a_run_with_new_tokens_and_a_new_template_on_a_tied_model(tmp_path):
    model = save_tiny_model(tmp_path / "base", vocab_size=259, tie_word_embeddings=True)
    template = CHATML.replace("<|im_end|>", "<|done|>")
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]
    data = write_rows(tmp_path / "chat.jsonl", [{"messages": chat}] * 3)
    keys = {"add_tokens": ["<|done|>"], "chat_template": template, "optimizer": {"lr": 0.01}, "pipeline_stages": 2}
    run = train(tmp_path, {"model": model, "datasets": [{"dataset_path": data}], **keys})
    assert run.output.count("Some servers do not load") == 1
    final, out = run.folder / "final", tmp_path / "merged"
    assert merge(final, out, "--max_shard_size", "200KB") == 0

    tokenizer, result = AutoTokenizer.from_pretrained(out), load_model(out)
    tokens = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
    assert (tokenizer.chat_template, tokens.max()) == (template, 259)
    assert_same_logits(result, AutoPeftModelForCausalLM.from_pretrained(final), tokens)
    assert result.generation_config.eos_token_id == [258, 259]
    assert not AutoConfig.from_pretrained(out).tie_word_embeddings
    shards = set(json.loads((out / "model.safetensors.index.json").read_text())["weight_map"].values())
    assert len(shards) > 2
    assert all((out / shard).stat().st_size < 205_000 for shard in shards)
    card = (out / "README.md").read_text()
    assert "library_name: transformers" in card
    assert f"| `train/loss` | {run.series('train/loss')[-1]:.6g} |" in card
    assert "Peft" not in card
    assert str(tmp_path) not in card
