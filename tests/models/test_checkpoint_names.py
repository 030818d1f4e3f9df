"""The weight source finds each of a model's tensors wherever Transformers would."""

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig
from transformers.core_model_loading import revert_weight_conversion

from lorapipe.models.io.weights import PretrainedWeights
from lorapipe.models.quantization.formats import bnb
from tests.support.every_type import MULTIMODAL, REQUIRED, auto_class, save_tiny
from tests.support.stored_formats import tensors_in


def open_source(folder, model_class):
    with torch.device("meta"):
        skeleton = model_class.from_config(AutoConfig.from_pretrained(folder), attn_implementation="eager")
    source = PretrainedWeights(skeleton, str(folder), None)
    source.check(skeleton.state_dict())
    return skeleton, source


def assert_reads(source, expected):
    torch.testing.assert_close({name: source.read(name) for name in expected}, expected, rtol=0, atol=0)


def save_without_prefix(folder):
    """As GPT-2 is published: saved from the model without its head, with the causal masks of that time."""
    stock = AutoModelForCausalLM.from_pretrained(save_tiny(folder / "whole", "gpt2"))
    stock.config.save_pretrained(folder / "bare")
    mask = {"h.0.attn.bias": torch.ones(1, 1, 8, 8).tril()}
    save_file(stock.transformer.state_dict() | mask, folder / "bare" / "model.safetensors")
    return folder / "bare"


# Transformers splits some of hrm_text's tensors as it loads them.
@pytest.mark.parametrize("model_type", [*REQUIRED, *MULTIMODAL, "hrm_text"])
def test_parameters_and_buffers_are_those_of_from_pretrained(model_type, tmp_path):
    model_class = auto_class(AutoConfig.from_pretrained(save_tiny(tmp_path, model_type)))
    _, source = open_source(tmp_path, model_class)
    assert_reads(source, model_class.from_pretrained(tmp_path, attn_implementation="eager").state_dict())
    assert not list(source.extra_tensors())


@pytest.mark.parametrize(
    "save",
    [save_without_prefix, lambda folder: save_tiny(folder, "qwen3_5_moe")],
    ids=["no base prefix", "the text part of a multimodal model"],
)
def test_a_checkpoint_with_other_prefixes_is_read_and_written_back_whole(save, tmp_path):
    folder = save(tmp_path)
    skeleton, source = open_source(folder, AutoModelForCausalLM)
    stock = AutoModelForCausalLM.from_pretrained(folder)
    assert_reads(source, stock.state_dict())

    written = dict(source.extra_tensors())
    assert written
    for name, parameter in stock.named_parameters():
        written |= source.under_own_keys(revert_weight_conversion(skeleton, {name: parameter.detach()}))
    torch.testing.assert_close(written, tensors_in(folder), rtol=0, atol=0)


def test_a_conv1d_that_bitsandbytes_saved_is_transposed_back(tmp_path):
    plain = save_tiny(tmp_path / "plain", "gpt2")
    settings = BitsAndBytesConfig(load_in_4bit=True)
    quantized = AutoModelForCausalLM.from_pretrained(plain, quantization_config=settings, device_map="cpu")
    quantized.save_pretrained(tmp_path / "saved")
    skeleton, original = open_source(plain, AutoModelForCausalLM)
    source = PretrainedWeights(skeleton, str(tmp_path / "saved"), None)
    for name in ("transformer.h.0.attn.c_attn.weight", "transformer.h.0.attn.c_proj.weight"):
        # fp4's own error is about an eighth, and a matrix that is the wrong way round is off by more than its norm.
        assert 0 < torch.dist(source.read(name), original.read(name)) < 0.2 * original.read(name).norm()


def test_weight_normalization_is_not_taken_for_bitsandbytes():
    convolution = torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv1d(2, 2, 1))
    assert bnb.find_parts(convolution.state_dict(prefix="audio_tower.conv.")) == {}
