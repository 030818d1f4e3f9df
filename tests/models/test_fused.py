import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lorapipe.models.ops import fused
from tests.support.families import save_family
from tests.support.in_process import WholeModel
from tests.support.oracle import assert_same, gradients_of, load_model, make_rows, token_losses

ROWS = make_rows((24, 9, 40))
CPU = torch.device("cpu")


def test_the_last_mlp_sees_only_the_tokens_that_predict_a_trained_one(llama):
    whole, seen = WholeModel(llama, share_prefixes=False), []
    for layer in whole.layers[1:-1]:
        layer.layer.mlp.up_proj.register_forward_hook(lambda _, __, output: seen.append(output.shape[-2]))
    whole.losses(ROWS)
    assert seen == [73, 73, 73, 16 + 6 + 27]


def test_an_mlp_keeps_two_wide_tensors_and_projections_share_their_input(llama):
    layer, kept = WholeModel(llama).layers[1].layer, {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.shape
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = layer.mlp(torch.randn(10, 64, requires_grad=True))
    assert output.requires_grad
    assert sorted(shape[1] for shape in kept.values() if shape[0] == 10 and shape[1] >= 64) == [64, 128, 128]


@pytest.mark.parametrize("recompute", [False, True])
def test_a_recomputed_gate_draws_the_same_dropout_mask(recompute, llama, adapter, monkeypatch):
    keys = {"init_adapter": adapter, "lora_dropout": 0.3}
    recomputed = WholeModel(llama, activation_checkpointing=recompute, **keys).gradients(ROWS)
    monkeypatch.setattr(fused, "is_gated_mlp", lambda _: False)
    assert_same(recomputed, WholeModel(llama, **keys).gradients(ROWS))


@pytest.mark.parametrize(("family", "fused_norms"), [("llama", 2), ("qwen3", 4), ("gemma2", 0), ("cohere", 0)])
def test_only_plain_rms_norms_are_replaced(family, fused_norms, tmp_path):
    layer = WholeModel(save_family(tmp_path, family), "meta").layers[1]
    assert sum(isinstance(module, nn.RMSNorm) for module in layer.modules()) == fused_norms


def test_a_fused_swiglu_is_checked_and_then_used(llama, adapter, monkeypatch, caplog):
    calls = []

    def swiglu(gate, up):
        calls.append(gate.shape)
        return F.silu(gate) * up

    assert fused.checked_swiglu(lambda gate, up: F.silu(gate.detach()) * up + 0 * gate, CPU, torch.float32) is None
    assert "failed its check" in caplog.text
    monkeypatch.setattr(fused, "choose_swiglu", lambda *where: fused.checked_swiglu(swiglu, *where))
    reference = load_model(llama, adapter)
    expected = gradients_of(reference, token_losses(reference, ROWS).mean())
    assert_same(WholeModel(llama, init_adapter=adapter).gradients(ROWS), expected)
    assert len(calls) == 1 + 2 * 4


@pytest.mark.gpu
def test_ligers_swiglu_on_a_gpu(llama, adapter):
    pytest.importorskip("liger_kernel")
    whole, reference = WholeModel(llama, "cuda:0", init_adapter=adapter), load_model(llama, adapter)
    assert whole.model.fast_paths.swiglu
    assert_same(whole.gradients(ROWS), gradients_of(reference, token_losses(reference, ROWS).mean()), tolerance=1e-4)
