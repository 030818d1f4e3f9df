"""Many experts run as a few batched matmuls, with the gradients of stock Transformers and PEFT."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from lorapipe.core.capabilities import GEFORCE, H100
from lorapipe.models.ops.expert_groups import FREE_PADDING, PADDING_SHARE, Dispatch, form_groups
from lorapipe.models.ops.expert_kernels import ExpertKernels
from lorapipe.models.ops.experts import Experts
from lorapipe.models.quantization.frozen import PlainWeight
from lorapipe.models.quantization.quantizer import Quantizer
from lorapipe.models.quantization.stack import stack_weights
from tests.models.test_quantization import QUANTIZERS, ROWS, expected_gradients
from tests.support.families import TEXT_MODELS
from tests.support.in_process import DEVICES, WholeModel, make_config
from tests.support.oracle import assert_same, assert_step_matches, load_model, one_step, save_adapter
from tests.support.tiny import save_tiny_model

CPU = torch.device("cpu")
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
STORAGE = {"plain": ({}, lambda name, matrix, device: matrix), **QUANTIZERS}


def save_mixture(folder, family="qwen3_moe", count=24):
    key = "num_experts" if family == "qwen3_moe" else "num_local_experts"
    model = save_tiny_model(folder / "model", family, **TEXT_MODELS[family] | {key: count, "num_experts_per_tok": 3})
    return model, save_adapter(model, folder / "adapter", **EXPERTS)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return save_mixture(tmp_path_factory.mktemp("mixture"))


@pytest.fixture(params=["grouped_mm", "padded groups"])
def largest_groups(request, monkeypatch):
    """Makes the experts take that path, and gives what their `largest_group` may then be."""
    kernels = ExpertKernels(grouped_mm_bytes=2**30 * (request.param == "grouped_mm"))
    monkeypatch.setattr(ExpertKernels, "of", lambda *_: kernels)
    return {None} if kernels.grouped_mm_bytes else {*range(2, 2**12)}


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 3000), max_size=200), st.integers(1, 64))
def test_every_chosen_expert_is_in_one_group_with_little_padding(loads, largest):
    groups = form_groups(loads, largest)
    assert sorted(expert for group in groups for expert in group.experts) == [n for n, load in enumerate(loads) if load]
    for group in groups:
        own = [loads[expert] for expert in group.experts]
        assert (group.length, len(own) <= largest) == (max(own), True)
        assert group.rows <= (1 + PADDING_SHARE) * sum(own) + FREE_PADDING * len(own)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("offload", [False, True, 5])
@pytest.mark.parametrize("name", ["plain", "nf4", "fp4, doubly", "hqq"])
def test_gradients_match_the_reference(name, offload, device, mixture, largest_groups):
    (model, adapter), (table, round_trip) = mixture, STORAGE[name]
    keys = {"quantization": table, "offload_mlp_to_cpu": offload, "activation_checkpointing": bool(offload)}
    whole = WholeModel(model, device, init_adapter=adapter, **keys)
    assert_same(whole.gradients(ROWS), expected_gradients(model, adapter, round_trip, device))
    assert {module.largest_group for module in whole.layers.modules() if isinstance(module, Experts)} <= largest_groups


@pytest.mark.parametrize(
    "settings", [{"nbits": 3}, {"nbits": 2, "axis": 1}, {"nbits": 8, "view_as_float": True}], ids=str
)
def test_an_hqq_stack_expands_to_the_same_bits_as_its_matrices(settings):
    quantizer = Quantizer(make_config(quantization={"hqq": settings}).quantization, CPU, torch.float32)
    weights = [quantizer.quantize("up_proj", matrix) for matrix in torch.randn(3, 64, 96)]
    assert torch.equal(stack_weights(iter(weights), 3).dequantize(), torch.stack([w.dequantize() for w in weights]))


def test_a_wrong_grouped_mm_is_dropped_with_a_notice(monkeypatch, caplog):
    kernels, grouped_mm = ExpertKernels(grouped_mm_bytes=2**20), F.grouped_mm
    assert kernels.checked(CPU, torch.float32) == kernels
    monkeypatch.setattr(F, "grouped_mm", lambda left, right, offs: 1.01 * grouped_mm(left, right, offs=offs))
    assert kernels.checked(CPU, torch.float32).grouped_mm_bytes == 0
    assert "Not using grouped_mm" in caplog.text


@pytest.mark.parametrize(("gpu", "count", "expected"), [(H100, 128, None), (GEFORCE, 128, 85), (H100, 512, 85)])
def test_a_gpu_takes_grouped_mm_only_where_it_is_one_kernel_and_the_stack_is_small(gpu, count, expected):
    stack = stack_weights(iter([PlainWeight(torch.empty(1536, 2048, device="meta"))]), count)
    assert ExpertKernels.of(gpu, torch.bfloat16).largest_group((stack,), torch.bfloat16) == expected


def test_a_dry_run_gives_the_busiest_expert_four_times_the_mean_load():
    groups = Dispatch.of(torch.empty(4096, 8, dtype=torch.int64, device="meta"), 128, 85).groups
    assert groups[:, 2].max() == 4 * 4096 * 8 // 128


def test_transposed_experts_with_biases(tmp_path, largest_groups):
    model, adapter = save_mixture(tmp_path, "gpt_oss")
    whole = WholeModel(model, init_adapter=adapter, load_in_4bit=True)
    assert_same(whole.gradients(ROWS), expected_gradients(model, adapter, STORAGE["nf4"][1]))


@pytest.mark.parametrize("keys", [{"pipeline_stages": 3}, {"ranks": 2, "zero_stage": 3}], ids=str)
def test_on_several_ranks(keys, mixture, tmp_path):
    model, adapter = mixture
    assert_step_matches(one_step(tmp_path, model, ROWS, init_adapter=adapter, **keys), load_model(model, adapter), ROWS)


def test_recomputation_draws_the_same_dropout(mixture, largest_groups):
    keys = {"init_adapter": mixture[1], "lora_dropout": 0.3}
    kept, recomputed = (WholeModel(mixture[0], activation_checkpointing=r, **keys) for r in (False, True))
    assert_same(recomputed.gradients(ROWS), kept.gradients(ROWS), tolerance=0)


def test_the_number_of_kernels_does_not_grow_with_the_experts(tmp_path, largest_groups):
    class Counter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += 1
            return func(*args, **(kwargs or {}))

    counts = []
    for count in (8, 96):
        model, adapter = save_mixture(tmp_path / str(count), count=count)
        whole = WholeModel(model, init_adapter=adapter, load_in_4bit=True)
        with Counter() as counter:
            whole.gradients(ROWS)
        counts.append(counter.count)
    assert counts[1] <= counts[0]


def test_experts_that_are_not_all_stored_alike_stay_apart():
    matrices = [torch.randn(4, 8), torch.randn(4, 8), torch.randn(4, 8).bfloat16(), torch.randn(4, 8)]
    found = [weight.dequantize() for weight in stack_weights(map(PlainWeight, matrices), 4)]
    torch.testing.assert_close(found, matrices, rtol=0, atol=0)
