"""Each quantizer's gradients are those of stock Transformers and PEFT on its own dequantized weights."""

import bitsandbytes as bnb
import pytest
import torch
from hqq.core.quantize import BaseQuantizeConfig, HQQLinear
from transformers import BitsAndBytesConfig

from lorapipe.errors import UserError
from lorapipe.models.lora.linear import FrozenLinear
from lorapipe.models.ops.expert_kernels import ExpertKernels
from lorapipe.models.ops.experts import ExpertProjection
from lorapipe.models.quantization import quantizer
from lorapipe.models.quantization.frozen import FourBitWeight, HqqWeight
from tests.support.families import save_family
from tests.support.in_process import DEVICES, WholeModel
from tests.support.oracle import assert_same, gradients_of, load_model, make_rows, save_adapter, token_losses

ROWS = make_rows((24, 9, 40))


def four_bits(**settings):
    def round_trip(name, matrix, device):
        packed, state = bnb.functional.quantize_4bit(
            matrix.reshape(1, -1).to(device), **{"quant_type": "nf4", **settings}
        )
        return bnb.functional.dequantize_4bit(packed, state).view(matrix.shape)

    return round_trip


def hqq(by_name=lambda name: {}, **settings):
    def round_trip(name, matrix, device):
        config = BaseQuantizeConfig(**{"nbits": 4, "group_size": 64, "axis": 0, **settings, **by_name(name)})
        return HQQLinear.from_weights(matrix, None, config, torch.float32, device).dequantize()

    return round_trip


def skipping(substring, round_trip):
    return lambda name, matrix, device: matrix if substring in name else round_trip(name, matrix, device)


QUANTIZERS = {
    "nf4": ({"bnb": {}}, four_bits()),
    "fp4, doubly": (
        {"bnb": {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "float32"}},
        four_bits(quant_type="fp4", compress_statistics=True),
    ),
    "nf4, skipping": ({"bnb": {"llm_int8_skip_modules": ["o_proj"]}}, skipping("o_proj", four_bits())),
    "hqq": ({"hqq": {}}, hqq()),
    "hqq 3-bit": ({"hqq": {"nbits": 3, "axis": 1, "group_size": 32}}, hqq(nbits=3, axis=1, group_size=32)),
    "hqq by module": (
        {"hqq": {"view_as_float": True, "skip_modules": ["k_proj"], "dynamic_config": {"mlp": {"nbits": 2}}}},
        skipping("k_proj", hqq(lambda name: {"nbits": 2} if "mlp" in name else {})),
    ),
}


def expected_gradients(model, adapter, round_trip, device="cpu"):
    reference = load_model(model, adapter)
    with torch.no_grad():
        for name, weight in reference.named_parameters():
            is_router = ".gate." in name or ".router." in name
            if ".layers." in name and weight.ndim > 1 and not (weight.requires_grad or is_router or "bias" in name):
                # GPT-OSS keeps its experts as [inputs, outputs].
                stack = weight.mT if weight.ndim == 3 and reference.config.model_type == "gpt_oss" else weight
                for matrix in stack if weight.ndim == 3 else [weight]:
                    matrix.copy_(round_trip(name, matrix.contiguous().clone(), device))
    return gradients_of(reference, token_losses(reference, ROWS).mean())


def stored_weights(whole):
    for module in whole.layers.modules():
        if isinstance(module, FrozenLinear):
            yield module.stored
        elif isinstance(module, ExpertProjection):
            yield from getattr(module.weights, "members", [module.weights])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", QUANTIZERS)
def test_gradients_are_those_of_the_dequantized_weights(name, device, llama, adapter):
    table, round_trip = QUANTIZERS[name]
    whole = WholeModel(llama, device, init_adapter=adapter, quantization=table, activation_checkpointing=True)
    assert_same(whole.gradients(ROWS), expected_gradients(llama, adapter, round_trip, device))


@pytest.mark.parametrize("name", ["nf4", "hqq"])
def test_dora_on_quantized_weights(name, llama, tmp_path):
    table, round_trip = QUANTIZERS[name]
    adapter = save_adapter(llama, tmp_path, use_dora=True)
    whole = WholeModel(llama, init_adapter=adapter, quantization=table)
    assert_same(whole.gradients(ROWS), expected_gradients(llama, adapter, round_trip))


@pytest.mark.parametrize("storage", ["uint8", "float32"])
def test_quantizing_piece_by_piece_gives_the_same_bits(storage, llama, monkeypatch):
    table = {"bnb": {"bnb_4bit_quant_storage": storage}}
    at_once = stored_weights(WholeModel(llama, quantization=table))
    monkeypatch.setattr(quantizer, "PIECE", 15 * 64)
    for pieces, whole in zip(stored_weights(WholeModel(llama, quantization=table)), at_once, strict=True):
        assert torch.equal(pieces.dequantize(), whole.dequantize())


@pytest.mark.parametrize(("view_as_float", "dtype"), [(False, torch.uint8), (True, torch.float32)])
def test_hqq_keeps_its_bits_as_floats_on_request(view_as_float, dtype, llama):
    whole = WholeModel(llama, quantization={"hqq": {"view_as_float": view_as_float}})
    assert {weight.packed.dtype for weight in stored_weights(whole) if isinstance(weight, HqqWeight)} == {dtype}


def test_int8_matches_bitsandbytes_own_layers(llama, adapter):
    """It also quantizes its inputs, by the outliers of the whole micro-batch; so this is one row."""
    reference = load_model(llama, adapter, quantization_config=BitsAndBytesConfig(load_in_8bit=True), device_map="cpu")
    reference.eval()  # Only then does bitsandbytes take on a CPU the path that it takes on a GPU.
    whole = WholeModel(llama, init_adapter=adapter, quantization={"bnb": {"load_in_8bit": True}})
    assert_same(whole.gradients(ROWS[1:2]), gradients_of(reference, token_losses(reference, ROWS[1:2]).mean()))


@pytest.mark.parametrize("settings", [{"bnb_4bit_use_double_quant": True}, {"load_in_8bit": True}], ids=str)
def test_a_checkpoint_that_was_saved_quantized(settings, llama, adapter, tmp_path):
    four = {} if "load_in_8bit" in settings else {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    saved = load_model(llama, quantization_config=BitsAndBytesConfig(**four, **settings), device_map="cpu")
    saved.save_pretrained(tmp_path)
    expected = WholeModel(llama, init_adapter=adapter, quantization={"bnb": settings}).gradients(ROWS)
    assert_same(WholeModel(tmp_path, init_adapter=adapter).gradients(ROWS), expected)
    with pytest.raises(UserError, match="already quantized"):
        WholeModel(tmp_path, full_fine_tune=True)


@pytest.mark.parametrize(("family", "name"), [("mixtral", "nf4"), ("qwen3_moe", "hqq"), ("gpt_oss", "nf4")])
def test_experts_really_shrink_and_their_adapters_get_gradients(family, name, tmp_path):
    table, round_trip = QUANTIZERS[name]
    model = save_family(tmp_path / "model", family)
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    adapter = save_adapter(model, tmp_path / "adapter", target_modules=["q_proj"], target_parameters=experts)
    whole = WholeModel(model, init_adapter=adapter, quantization=table, activation_checkpointing=True)

    gradients = whole.gradients(ROWS)
    assert_same(gradients, expected_gradients(model, adapter, round_trip))
    of_experts = [gradient for key, gradient in gradients.items() if ".experts." in key]
    assert of_experts
    assert all(gradient.any() for gradient in of_experts)
    in_bfloat16 = WholeModel(model, quantization=table, model_weight_dtype="bfloat16")
    assert all(weight.nbytes < 0.3 * 2 * weight.shape.numel() for weight in stored_weights(in_bfloat16))


def test_without_grouped_mm_only_the_chosen_experts_are_expanded(tmp_path, monkeypatch):
    monkeypatch.setattr(ExpertKernels, "of", lambda *_: ExpertKernels())
    whole = WholeModel(save_family(tmp_path, "mixtral"), load_in_4bit=True)
    expanded, dequantize = [], FourBitWeight.dequantize
    monkeypatch.setattr(FourBitWeight, "dequantize", lambda weight: expanded.append(weight) or dequantize(weight))
    whole.predict([{"input_ids": [7], "labels": [7]}])
    layers, attention_matrices, chosen_experts = 4, 4, 2
    assert len(expanded) == layers * (attention_matrices + 2 * chosen_experts)


@pytest.mark.parametrize("shape", [(64, 32), (64, 96), (7, 100), (32, 64)], ids=str)
def test_four_bits_keep_their_scales_where_a_block_spans_rows(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    packed, state = bnb.functional.quantize_4bit(matrix, quant_type="nf4")
    levels = state.code[torch.stack([packed >> 4, packed & 15], dim=-1).flatten().long()]
    expected = levels * state.absmax.repeat_interleave(64)[: matrix.numel()]
    torch.testing.assert_close(FourBitWeight(packed, state).dequantize(), expected.view(shape))


def test_the_compute_dtype_is_that_of_the_matmuls(llama):
    whole = WholeModel(llama, quantization={"bnb": {"bnb_4bit_compute_dtype": "bfloat16"}})
    assert {weight.dequantize().dtype for weight in stored_weights(whole)} == {torch.bfloat16}
    exact = WholeModel(llama, load_in_4bit=True).losses(ROWS)
    assert 0 < (whole.losses(ROWS) - exact).abs().max() < 0.1


def test_a_group_size_that_does_not_divide_is_refused_before_loading(llama):
    with pytest.raises(UserError, match=r"group_size = 24 does not divide .*q_proj"):
        WholeModel(llama, quantization={"hqq": {"group_size": 24}})


@pytest.mark.parametrize(
    "table", [{"hqq": {"compute_dtype": "bfloat16"}}, {"bnb": {"bnb_4bit_compute_dtype": "bfloat16"}}]
)
def test_matrices_are_expanded_to_the_compute_dtype(table, llama):
    weights = stored_weights(WholeModel(llama, quantization=table))
    assert {weight.dequantize().dtype for weight in weights} == {torch.bfloat16}


def test_the_outlier_threshold_reaches_every_matrix(llama):
    """Only a GPU shows it in the loss: on a CPU, bitsandbytes trains through the expanded matrix."""
    table = {"bnb": {"load_in_8bit": True, "llm_int8_threshold": 0.5}}
    assert {weight.threshold for weight in stored_weights(WholeModel(llama, quantization=table))} == {0.5}
