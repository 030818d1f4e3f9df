import pytest
import torch

from lorapipe.core.capabilities import Capabilities
from lorapipe.errors import UserError
from lorapipe.models import open_model
from lorapipe.models.checks import output_and_gradients, random_tensors
from lorapipe.models.fingerprint import model_fingerprint
from lorapipe.models.lora.linear import FrozenLinear
from lorapipe.models.quantization.fp8_matmul import Fp8Operand, fp8_matmul
from lorapipe.models.quantization.frozen import PlainWeight
from tests.support.in_process import DEVICES, WholeModel, make_config
from tests.support.oracle import make_rows

ROWS = make_rows()


def rounded(rows):
    scales = rows.abs().amax(dim=1, keepdim=True) / 448
    return (rows / scales).to(torch.float8_e4m3fn).float(), scales


@pytest.mark.parametrize("device", DEVICES)
def test_both_ways_are_the_matmul_of_the_rounded_values(device):
    if not Capabilities.of(device := torch.device(device)).has_fp8:
        pytest.skip("needs FP8")
    inputs, matrix, upstream = random_tensors([(37, 64), (48, 64), (37, 48)], device, torch.float32)
    inputs, matrix = (each * torch.logspace(-3, 3, len(each), device=device)[:, None] for each in (inputs, matrix))
    weight = Fp8Operand.of(PlainWeight(matrix), matrix)
    output = fp8_matmul(inputs.requires_grad_(), weight)
    (gradient,) = torch.autograd.grad(output, inputs, upstream)

    (values, scales), (levels, row_scales) = rounded(inputs.detach()), rounded(matrix)
    back, back_scales = rounded(upstream * row_scales.T)
    # The kernel's result is rounded to bfloat16.
    torch.testing.assert_close(output / scales / row_scales.T, values @ levels.T, rtol=2**-7, atol=100)
    torch.testing.assert_close(gradient / back_scales, back @ levels, rtol=2**-7, atol=100)


def test_rows_of_zeros_stay_zero():
    matrix = torch.zeros(16, 16)
    weight = Fp8Operand.of(PlainWeight(matrix), matrix)
    assert not torch.cat(output_and_gradients(lambda inputs: fp8_matmul(inputs, weight), [torch.zeros(3, 16)])).any()


@pytest.mark.parametrize("keys", [{}, {"load_in_4bit": True, "offload_mlp_to_cpu": True}], ids=str)
def test_a_model_stays_within_fp8s_rounding(keys, llama, adapter):
    plain, fp8 = (WholeModel(llama, init_adapter=adapter, fp8_matmul=on, **keys) for on in (False, True))
    assert sum(isinstance(m, FrozenLinear) and isinstance(m.stored, Fp8Operand) for m in fp8.layers.modules()) == 28
    assert 0 < abs(fp8.losses(ROWS).mean() / plain.losses(ROWS).mean() - 1) < 0.01
    flat = [torch.cat([each.flatten() for each in whole.gradients(ROWS).values()]) for whole in (plain, fp8)]
    assert torch.cosine_similarity(*flat, dim=0) > 0.95
    assert model_fingerprint(plain.model) != model_fingerprint(fp8.model)


@pytest.mark.parametrize("keys", [{}, {"load_in_4bit": True, "offload_mlp_to_cpu": True}], ids=str)
def test_an_eval_measures_the_model_unrounded(keys, llama, adapter):
    plain, fp8 = (WholeModel(llama, init_adapter=adapter, fp8_matmul=on, **keys) for on in (False, True))
    fp8.layers.eval()
    torch.testing.assert_close(fp8.losses(ROWS), plain.losses(ROWS))


def test_a_reference_rounds_as_its_policy_does(llama):
    whole = WholeModel(llama, fp8_matmul=True, rl={"method": "dpo", "dpo_beta": 0.1})
    policy = whole.losses(ROWS)
    whole.layers.eval()
    assert torch.equal(whole.losses(ROWS), policy)


def test_a_kernel_that_fails_its_check_is_dropped_with_a_notice(llama, monkeypatch, caplog):
    scaled_mm = torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", lambda *args, **options: 2 * scaled_mm(*args, **options))
    assert torch.equal(WholeModel(llama, fp8_matmul=True).losses(ROWS), WholeModel(llama).losses(ROWS))
    assert "Not using fp8_matmul" in caplog.text


def test_a_gpu_without_fp8_is_refused(llama):
    with pytest.raises(UserError, match="fp8_matmul needs"):
        open_model(make_config(llama, fp8_matmul=True), torch.device("meta"), capabilities=Capabilities(is_gpu=True))
