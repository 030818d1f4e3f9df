"""Greedy replies, against stock `generate` with PEFT."""

from functools import cache

import bitsandbytes as bnb
import pytest
import torch

from tests.support.every_type import save_tiny
from tests.support.families import TEXT_MODELS, save_family
from tests.support.oracle import load_model, save_adapter
from tests.support.replies import GREEDY, NEW_TOKENS, generate, stock_replies, with_many_stop_tokens
from tests.support.tiny import save_tiny_model

KINDS = {"dense": "llama", "windowed": "qwen3", "latent": "deepseek_v3", "recurrent with experts": "qwen3_next"}
LAYOUTS = {"1": (1, 1), "2": (2, 1), "3": (3, 1), "4": (4, 1), "2x2": (2, 2)}


@pytest.fixture(scope="module")
def case_of(tmp_path_factory):
    @cache
    def make(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        save = save_family if model_type in TEXT_MODELS else save_tiny
        model = with_many_stop_tokens(save(folder / "model", model_type))
        # On some models, PEFT's 'all-linear' takes modules that it cannot run.
        targets = "all-linear" if model_type in KINDS.values() else r".*\.(q_proj|q_a_proj|c_attn|out_proj)"
        adapter = save_adapter(model, folder / "adapter", target_modules=targets)
        expected = stock_replies(load_model(model, adapter))
        return model, adapter, expected

    return make


def _cases():
    for row, (kind, model_type) in enumerate(KINDS.items()):
        for column, (name, layout) in enumerate(LAYOUTS.items()):
            is_quick = name == "3" or column == (0, 1, 3, 4)[row]
            yield pytest.param(model_type, *layout, id=f"{kind}-{name}", marks=[] if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("model_type", "stages", "replicas"), list(_cases()))
def test_greedy_tokens_are_those_of_stock_generate(case_of, tmp_path, model_type, stages, replicas):
    model, adapter, expected = case_of(model_type)
    assert min(map(len, expected)) < NEW_TOKENS == max(map(len, expected)), "Rows must leave the batch."
    config = {"model": model, "pipeline_stages": stages, "sampling": GREEDY}
    assert generate(tmp_path, config, "--adapter", adapter, ranks=stages * replicas) == expected


@pytest.mark.parametrize(
    "model_type",
    [
        "gpt_oss",  # Sinks.
        "gemma4_text",  # Layers that read the keys of others, across stages.
        "qwen4_text",  # Transformers' own masks, on stages that lack the first layers.
        pytest.param("llama4_text", marks=pytest.mark.slow),  # Only prompts of one length together.
        pytest.param("minimax", marks=pytest.mark.slow),  # No cache.
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("gemma2", "ministral3", "deepseek_v4", "lfm2", "gpt2")
        ),
    ],
)
def test_other_kinds_of_cache_across_stages(case_of, tmp_path, model_type):
    model, adapter, expected = case_of(model_type)
    config = {"model": model, "pipeline_stages": 3, "sampling": GREEDY}
    assert generate(tmp_path, config, "--adapter", adapter) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", KINDS.values())
def test_greedy_tokens_on_gpus(case_of, tmp_path, model_type):
    model, adapter, expected = case_of(model_type)
    config = {"model": model, "pipeline_stages": 2, "model_weight_dtype": "float32", "sampling": GREEDY}
    assert generate(tmp_path, config, "--adapter", adapter, gpu=True) == expected


def test_nf4_gives_the_tokens_of_the_same_quantized_values(case_of, tmp_path):
    model, adapter, unquantized = case_of("llama")
    reference = load_model(model, adapter)
    for name, weight in reference.named_parameters():
        if name.endswith("proj.base_layer.weight"):
            weight.data = bnb.functional.dequantize_4bit(*bnb.functional.quantize_4bit(weight.data, quant_type="nf4"))
    config = {"model": model, "pipeline_stages": 2, "load_in_4bit": True, "sampling": GREEDY}
    assert generate(tmp_path, config, "--adapter", adapter) == stock_replies(reference) != unquantized


def test_long_replies_outgrow_the_cache_and_its_window(tmp_path):
    """The cache is copied twice, and the long prompts take several passes."""
    model = save_family(tmp_path / "model", "qwen3")
    prompts = [
        torch.randint(256, (length,), generator=torch.manual_seed(length)).tolist() for length in range(345, 350)
    ]
    expected = stock_replies(load_model(model), prompts, 140)
    config = {"model": model, "sampling": {"temperature": 0, "max_new_tokens": 140}}
    assert max(map(len, expected)) == 140
    assert generate(tmp_path, config, prompts=prompts) == expected


def test_a_row_that_outgrows_longropes_short_factors_is_predicted_as_a_whole_row_is(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 16}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    model = save_tiny_model(tmp_path / "model", "phi3", rope_parameters=rope, original_max_position_embeddings=16)
    reference, prompts, expected = load_model(model), [list(range(5, 5 + length)) for length in (9, 12, 16, 20)], []
    for row in map(list, prompts):
        for _ in range(NEW_TOKENS):
            row.append(int(reference(torch.tensor([row]), use_cache=False).logits[0, -1].argmax()))
        expected.append(row[-NEW_TOKENS:])
    assert generate(tmp_path, {"model": model, "sampling": GREEDY}, prompts=prompts) == expected
