"""Offloads change no gradient, and the fast path does no work that it need not."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from lorapipe.engine import layer_runner
from lorapipe.models.lora.linear import FrozenLinear
from lorapipe.models.ops import head
from lorapipe.models.quantization.offload import HostWeight
from tests.support.families import FAMILIES, save_family
from tests.support.in_process import DEVICES, WholeModel
from tests.support.oracle import assert_same, gradients_of, load_model, make_rows, save_adapter, token_losses

ROWS = make_rows((24, 9, 40))


def host_weights(whole):
    return [weight for layer in whole.layers[1:-1] if layer._prefetch for weight in layer._prefetch.args[0]]


def operations(whole, rows):
    with FlopCounterMode(display=False) as counter:
        whole.losses(rows).mean().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recompute", [False, "cpu"])
@pytest.mark.parametrize("quantization", [{}, {"bnb": {"bnb_4bit_use_double_quant": True}}, {"hqq": {}}], ids=str)
def test_offloading_the_mlp_changes_no_gradient(quantization, recompute, device, llama, adapter):
    keys = {"init_adapter": adapter, "quantization": quantization, "lora_dropout": 0.1}
    offloaded = WholeModel(llama, device, offload_mlp_to_cpu=True, activation_checkpointing=recompute, **keys)
    assert_same(offloaded.gradients(ROWS), WholeModel(llama, device, **keys).gradients(ROWS), tolerance=1e-6)

    assert len(host_weights(offloaded)) == 4 * 3
    assert not any("mlp" in name and "lora" not in name for name in offloaded.layers.state_dict())
    for weight in host_weights(offloaded):
        assert {(tensor.is_cpu, tensor.is_pinned()) for tensor in weight.tensors} == {(True, device != "cpu")}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("setting", [True, 1])
def test_offloading_experts_changes_no_gradient(setting, device, tmp_path):
    model = save_family(tmp_path / "model", "mixtral")
    keys = {"init_adapter": save_adapter(model, tmp_path / "adapter"), "load_in_4bit": True}
    offloaded = WholeModel(model, device, offload_mlp_to_cpu=setting, **keys)
    assert_same(offloaded.gradients(ROWS), WholeModel(model, device, **keys).gradients(ROWS), tolerance=1e-6)
    weights = sum(weight.shape.numel() for weight in host_weights(offloaded))
    assert weights == 4 * 3 * 64 * 64 * (4 if setting is True else setting)


def test_each_offloaded_weight_is_copied_once_each_way(llama, monkeypatch):
    whole = WholeModel(llama, offload_mlp_to_cpu=True, activation_checkpointing=True)
    prefetcher, copies = whole.model.loader.prefetcher, []
    start_copy = prefetcher._start_copy
    monkeypatch.setattr(prefetcher, "_start_copy", lambda tensor: copies.append(tensor) or start_copy(tensor))
    whole.gradients(ROWS)
    # The last layer's are still there when the backward pass begins.
    assert len(copies) == 3 * (4 + 3)
    assert all(isinstance(m.stored, HostWeight) for m in whole.layers.modules() if isinstance(m, FrozenLinear))


@pytest.mark.parametrize("device", DEVICES)
def test_recomputation_keeps_only_each_layers_input_and_keeps_it_on_the_host(device, llama, monkeypatch):
    kept, to_host = [], layer_runner._to_host
    monkeypatch.setattr(layer_runner, "_to_host", lambda *arguments: kept.append(to_host(*arguments)) or kept[-1])
    WholeModel(llama, device, activation_checkpointing="unsloth", share_prefixes=False).losses(ROWS)
    assert [(tensor.shape, tensor.is_cpu) for tensor, _ in kept if tensor.numel()] == [((1, 73, 64), True)] * 4


@pytest.mark.parametrize("device", DEVICES)
def test_a_frozen_embedding_is_out_of_deepspeeds_reach(device, llama):
    frozen = WholeModel(llama, device).layers[0]
    assert not frozen.state_dict()
    assert frozen.parts.by_name("default")["model.embed_tokens"].table.is_cpu
    assert WholeModel(llama, device, modules_to_save=["embed_tokens"]).layers[0].state_dict()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_stage_runs_on_the_meta_device(family, tmp_path):
    """There, a stray CPU tensor or a read from the device is an error."""
    keys = {"model_weight_dtype": "bfloat16", "lora_dropout": 0.1, "activation_checkpointing": "cpu"}
    whole = WholeModel(save_family(tmp_path, family), "meta", **keys)
    gradients = whole.gradients(ROWS[:1] * 2, wants_statistics=True)
    assert {name: (g.shape, g.dtype) for name, g in gradients.items()} == {
        name: (parameter.shape, torch.float32) for name, parameter in whole.parameters.items()
    }


@pytest.mark.parametrize(
    "keys",
    [
        {"load_in_4bit": True, "offload_mlp_to_cpu": True, "use_dora": True},
        {"quantization": {"hqq": {}}, "sample_packing": False},
        {"full_fine_tune": True, "rope_scaling": {"type": "dynamic-yarn", "original_max_position_embeddings": 16}},
        {"modules_to_save": ["lm_head", "norm"], "model_weight_dtype": "bfloat16"},
    ],
    ids=str,
)
def test_the_options_run_on_the_meta_device(keys, llama):
    gradients = WholeModel(llama, "meta", **keys).gradients(ROWS)
    assert gradients
    assert all(gradient.is_meta for gradient in gradients.values())


def test_no_backward_pass_below_the_first_trainable_layer(llama):
    whole = WholeModel(llama, layers_to_transform="3:3")
    needs_gradient = []
    for layer in whole.layers[:-1]:
        layer.register_forward_hook(lambda _, __, outputs: needs_gradient.append(outputs[0].requires_grad))
    whole.losses(ROWS)
    assert needs_gradient == [False] * 4 + [True]


def test_recomputation_skips_each_layers_last_matmul(llama):
    rows, keys = (
        [{"input_ids": [7] * 40, "labels": [7] * 40}],
        {"target_modules": ["q_proj", "down_proj"], "lora_rank": 1},
    )
    plain, recomputed = (operations(WholeModel(llama, activation_checkpointing=r, **keys), rows) for r in (False, True))
    attention_and_two_mlp_matrices = 64 * (64 + 32 + 32 + 64) + 2 * 64 * 128
    per_token_and_layer = (recomputed - plain) / (2 * 40 * 4)
    assert 0 < per_token_and_layer - attention_and_two_mlp_matrices < 64 * 128 / 2  # Scores and adapters are the rest.


def test_a_shared_prefix_is_computed_once(llama):
    rows = make_rows((24,) * 6)
    shared, separate = (operations(WholeModel(llama, share_prefixes=share), rows) for share in (True, False))
    assert shared < 0.45 * separate


@pytest.mark.parametrize("trained", [{}, {"modules_to_save": ["lm_head"]}, {"target_modules": ["lm_head"]}], ids=str)
def test_the_head_runs_in_chunks_on_trained_tokens_only(trained, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(head, "LOGITS_PER_CHUNK", 0)
    monkeypatch.setattr(head, "MIN_CHUNK_TOKENS", 20)
    adapter = save_adapter(llama, tmp_path, **trained)
    whole, chunks = WholeModel(llama, init_adapter=adapter), []
    lm_head = whole.layers[-1].parts.by_name("default")["lm_head"]
    lm_head.register_forward_hook(lambda _, __, logits: chunks.append(len(logits)))
    whole.losses(ROWS)
    assert chunks == [20, 20, 9]
    reference = load_model(llama, adapter)
    assert_same(whole.gradients(ROWS), gradients_of(reference, token_losses(reference, ROWS).mean()))
