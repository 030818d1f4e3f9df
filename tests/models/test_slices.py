"""Long micro-batches take their MLPs and norms in slices, with the same gradients and less memory."""

import pytest
import torch

from lorapipe.models.ops import slices
from lorapipe.planner import Device, Hardware
from lorapipe.planner.dry_model import DryModel
from lorapipe.planner.workload import BatchShape
from tests.planner.models import save_shape
from tests.support.families import save_family
from tests.support.in_process import DEVICES, WholeModel, make_config
from tests.support.oracle import assert_same, gradients_of, load_model, make_rows, save_adapter, token_losses

ROWS = make_rows()


@pytest.fixture
def sliced(monkeypatch):
    """Gives the kinds of module that were run in slices."""
    monkeypatch.setattr(slices, "LONG_BATCH", 50)
    monkeypatch.setattr(slices, "SLICE_TOKENS", 40)
    kinds, forward = set(), slices.InSlices.forward

    def noted(self, *inputs, **named):
        kinds.add(type(self.module).__name__)
        return forward(self, *inputs, **named)

    monkeypatch.setattr(slices.InSlices, "forward", noted)
    return kinds


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        ("llama", {"GatedMlp", "RMSNorm", "LlamaRMSNorm"}),
        ("gemma2", {"GatedMlp", "Gemma2RMSNorm"}),
        ("phi3", {"Phi3MLP", "RMSNorm", "Phi3RMSNorm"}),
        ("qwen3_moe", {"Experts", "GatedMlp", "RMSNorm", "Qwen3MoeRMSNorm"}),
        ("gpt_oss", {"Experts", "RMSNorm", "GptOssRMSNorm"}),
    ],
)
def test_gradients_are_the_references(family, kinds, device, sliced, tmp_path):
    model = save_family(tmp_path / "model", family)
    adapter = save_adapter(model, tmp_path / "adapter")
    reference, whole = (
        load_model(model, adapter),
        WholeModel(model, device, init_adapter=adapter, activation_checkpointing="cpu"),
    )
    assert_same(whole.gradients(ROWS), gradients_of(reference, token_losses(reference, ROWS).mean()))
    assert sliced == kinds


def test_a_full_fine_tune(llama, sliced):
    reference, whole = load_model(llama), WholeModel(llama, full_fine_tune=True, activation_checkpointing=True)
    assert_same(whole.gradients(ROWS), gradients_of(reference, token_losses(reference, ROWS).mean()))
    assert "GatedMlp" in sliced


def test_the_backward_pass_draws_the_forward_passs_dropout(sliced):
    inputs = torch.ones(100, 8, requires_grad=True)
    outputs = slices.InSlices(torch.nn.Dropout(0.5), 100)(inputs)
    torch.rand(9)
    outputs.sum().backward()
    assert torch.equal(inputs.grad, outputs) and not torch.equal(outputs[:30], outputs[34:64])


def test_a_layer_that_keeps_its_activations_is_not_sliced(llama, sliced):
    WholeModel(llama).gradients(ROWS)
    assert sliced == {"LlamaRMSNorm"}  # The head's.


def test_a_long_rows_wide_tensors_are_never_whole(tmp_path):
    shape = {"hidden_size": 256, "intermediate_size": 8192, "num_attention_heads": 4, "num_hidden_layers": 3}
    dry = DryModel(make_config(save_shape(tmp_path, **shape)), Hardware((Device(2**34),)))
    assert dry.passes(2, BatchShape.of_rows(1, 2**17), recomputed=True).backward_peak < 2**17 * 8192 * 2
