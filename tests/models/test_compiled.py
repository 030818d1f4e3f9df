"""Compiled layers in one process. Most of these stop short of generating code, which `tests/trainer` covers."""

import random
from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from lorapipe.core import capabilities
from lorapipe.engine import layer_runner
from lorapipe.models import fast_paths, layers, open_model
from lorapipe.models.compiled.head import CompiledScorer
from lorapipe.models.lora.active import with_dropout_seeds
from lorapipe.models.ops.expert_kernels import ExpertKernels
from lorapipe.models.ops.head import score, score_in_one_pass
from tests.support.families import save_family
from tests.support.in_process import WholeModel, make_config
from tests.support.oracle import assert_same, gradients_of, load_model, make_rows, token_losses

ROWS = make_rows()


@pytest.fixture
def compiled(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(fast_paths, "compiler_works", lambda device: True)

    def build(model, backend="aot_eager_decomp_partition", **keys):
        whole = WholeModel(model, compile=True, **keys)
        whole.model.compiler.backend = backend
        whole.model.compiler.__post_init__()
        whole.model.scorer.__init__("eager")
        return whole

    return build


def test_fifty_sizes_compile_a_kind_of_layer_once_and_the_last_layer_once(compiled, llama):
    counter, draw = CompileCounterWithBackend("eager"), random.Random(0)
    whole = compiled(llama, counter)
    for lengths in [(64,), (16,), (1,), (2, 3), *(draw.sample(range(2, 120), draw.randint(1, 6)) for _ in range(46))]:
        whole.gradients(make_rows(lengths))
    assert (counter.frame_count, whole.model.compiler.dropped) == (2, set())


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("gemma2", {"load_in_4bit": True, "offload_mlp_to_cpu": True, "activation_checkpointing": True}),
        pytest.param(
            "qwen3_moe",
            {"load_in_4bit": True, "lora_dropout": 0.2, "activation_checkpointing": True},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "gpt_oss", {"full_fine_tune": True, "target_modules": ["sinks", "q_proj"]}, marks=pytest.mark.slow
        ),
        pytest.param("llama", {"use_dora": True, "lora_dropout": 0.2, "sample_packing": False}, marks=pytest.mark.slow),
        ("llama", {"fp8_matmul": True}),
    ],
    ids=str,
)
def test_one_graph_gives_the_uncompiled_gradients(family, keys, compiled, tmp_path, monkeypatch):
    monkeypatch.setattr(ExpertKernels, "of", lambda *_: ExpertKernels())
    model, counter = save_family(tmp_path, family), CompileCounterWithBackend("aot_eager")
    results = []
    for whole in (compiled(model, counter, **keys), WholeModel(model, **keys)):
        torch.manual_seed(0)
        for parameter in whole.parameters.values():
            parameter.data += 0.02 * torch.randn_like(parameter)
        if not whole.model.compiler:  # The same masks, uncompiled.
            monkeypatch.setattr(
                layers, "with_adapter", lambda module, _: with_dropout_seeds(module, torch.initial_seed())
            )
        results.append(whole.gradients(ROWS))
        assert not (whole.model.compiler and whole.model.compiler.dropped)
    assert_same(*results)
    assert counter.frame_count >= 2


@pytest.mark.parametrize("load_in_4bit", [False, True])
def test_a_compiled_eval_is_not_in_fp8(load_in_4bit, compiled, llama):
    whole = compiled(llama, "eager", fp8_matmul=True, load_in_4bit=load_in_4bit)
    whole.losses(ROWS)
    whole.layers.eval()
    with torch.no_grad():
        torch.testing.assert_close(whole.losses(ROWS), WholeModel(llama, load_in_4bit=load_in_4bit).losses(ROWS))
    assert not whole.model.compiler.dropped


def test_each_adapter_and_each_micro_batch_has_a_mask_of_its_own(compiled, llama, monkeypatch):
    whole, masks = compiled(llama, "eager", lora_dropout=0.5), []
    whole.losses(ROWS)
    bernoulli = torch.Tensor.bernoulli_
    monkeypatch.setattr(
        torch.Tensor, "bernoulli_", lambda *args, **options: masks.append(bernoulli(*args, **options)) or masks[-1]
    )
    for place in ((1, 0), (1, 1)):
        whole.losses(ROWS, place=place)
    assert len(masks) == len({mask.numpy().tobytes() for mask in masks}) == 2 * 4 * 7
    assert torch.cat([mask.flatten() for mask in masks]).float().mean() == pytest.approx(0.5, abs=0.01)


def test_only_a_layers_input_waits_on_the_host(compiled, llama, adapter, monkeypatch):
    whole, moved, to_host = (
        compiled(llama, init_adapter=adapter, activation_checkpointing="cpu"),
        [],
        layer_runner._to_host,
    )

    def noted(storages, tensor):
        saved = to_host(storages, tensor)
        if saved[0].data_ptr() != tensor.data_ptr():
            moved.append(tuple(tensor.shape))
        return saved

    whole.gradients(ROWS)
    monkeypatch.setattr(layer_runner, "_to_host", noted)
    reference = load_model(llama, adapter)
    assert_same(whole.gradients(ROWS), gradients_of(reference, token_losses(reference, ROWS).mean()))
    assert len(moved) == 4 and {(shape[0], shape[2]) for shape in moved} == {(1, 64)}


def failing(graph, inputs):
    raise RuntimeError("no such instruction")


def wrong(graph, inputs):
    return lambda *args: [1.01 * output for output in graph(*args)]


def wrong_on_the_way_back(graph, inputs):
    return lambda *args: [1.01 * output - 0.01 * output.detach() for output in graph(*args)]


@pytest.mark.parametrize("backend", [failing, wrong, wrong_on_the_way_back])
def test_a_compiler_that_fails_or_errs_gives_one_notice_and_the_plain_path(backend, compiled, llama, adapter, caplog):
    whole = compiled(llama, backend, init_adapter=adapter, activation_checkpointing=True)
    assert_same(whole.gradients(ROWS), WholeModel(llama, init_adapter=adapter).gradients(ROWS))
    assert caplog.text.count("Not using compiled code") == 1
    assert ("no such instruction" if backend is failing else "differs from the plain path") in caplog.text


def test_a_failure_after_the_check_does_not_end_the_run(compiled, llama, adapter, caplog):
    whole = compiled(llama, "eager", init_adapter=adapter)
    expected = whole.gradients(ROWS)
    torch.compiler.reset()
    whole.model.compiler.backend = failing
    whole.model.compiler.__post_init__()
    assert_same(whole.gradients(ROWS), expected)
    assert "no such instruction" in caplog.text


@pytest.mark.parametrize("scale", [1.0, 2.5])
def test_the_heads_single_pass_gives_the_plain_scores(scale):
    logits, targets = 5 * torch.randn(9, 300), torch.arange(9)
    torch.testing.assert_close(*(run(logits, targets, scale, True, True) for run in (score_in_one_pass, score)))


def test_a_wrong_compiled_head_is_dropped(caplog):
    torch.compiler.reset()
    arguments = torch.randn(9, 300), torch.arange(9), 1.0, True, True
    torch.testing.assert_close(CompiledScorer(wrong)(*arguments), score(*arguments), rtol=0, atol=0)
    assert "Not using the compiled head" in caplog.text


@pytest.mark.parametrize(
    ("device", "keys", "expected"),
    [
        (capabilities.GEFORCE, {}, True),
        (capabilities.GEFORCE, {"max_steps": 5}, False),
        (capabilities.GEFORCE, {"zero_stage": 3}, False),
        (capabilities.GEFORCE, {"compile": False}, False),
        (replace(capabilities.GEFORCE, has_triton=False), {}, False),
        (capabilities.CPU, {}, False),
        (capabilities.CPU, {"compile": True}, True),
    ],
)
def test_where_a_run_compiles(device, keys, expected, llama):
    assert (
        open_model(make_config(llama, **keys), torch.device("meta"), capabilities=device).fast_paths.compiles
        == expected
    )


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "qwen3_moe"])
def test_on_a_gpu_every_kind_passes_its_check(family, tmp_path, caplog):
    model = save_family(tmp_path / "model", family)
    keys = {
        "model_weight_dtype": "bfloat16",
        "load_in_4bit": True,
        "lora_dropout": 0.1,
        "activation_checkpointing": "cpu",
    }
    whole = WholeModel(model, "cuda:0", compile=True, **keys)
    assert whole.losses(ROWS).mean().item() == pytest.approx(
        WholeModel(model, "cuda:0", **keys).losses(ROWS).mean().item(), rel=0.01
    )
    assert all(gradient.isfinite().all() for gradient in whole.gradients(ROWS).values())
    assert "Not using" not in caplog.text
