"""Delta-rule layers, packed and padded, plain and through a kernel, against stock Transformers and PEFT row by row."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from lorapipe.models.ops import fla
from lorapipe.models.skeleton import Skeleton
from lorapipe.planner.dry_model import DryModel
from lorapipe.planner.hardware import GIB, Device, Hardware
from lorapipe.planner.workload import BatchShape
from tests.support.every_type import save_tiny
from tests.support.exactness import ROWS, TOLERANCE
from tests.support.in_process import WholeModel, make_config
from tests.support.oracle import assert_same, gradients_of, load_model, make_rows, save_adapter, token_losses
from tests.support.plain_fla import delta_rule, write_package

PACKS = {
    "qwen3_5_text": True,
    "qwen3_5_moe_text": True,
    "qwen3_next": True,
    "olmo_hybrid": True,
    "lara_mini": True,
    "kimi_linear": True,
    "bailing_hybrid": True,
    "qwen4_text": False,
    "qwen4_moe_text": False,
    "qwen4_exp_text": False,
}
ONE_OF_EACH_RULE = ["qwen3_5_text", "kimi_linear"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return cache(lambda model_type: save_tiny(tmp_path_factory.mktemp(model_type), model_type))


@pytest.fixture
def install(monkeypatch):
    """Call it after the model's file is imported, or Transformers would keep the kernel for later tests."""

    def install(kernel):
        for name in ("fla", "fla.ops", "fla.ops.gated_delta_rule", "fla.ops.kda"):
            module = module_from_spec(ModuleSpec(name, None, is_package=True))
            module.chunk_gated_delta_rule = module.chunk_kda = kernel
            monkeypatch.setitem(sys.modules, name, module)

    return install


def choose(folder, dtype=torch.float32, *, has_triton=True, is_packed=True):
    skeleton = Skeleton(AutoConfig.from_pretrained(folder), dtype)
    return fla.choose_kernel(skeleton, torch.device("cpu"), has_triton=has_triton, is_packed=is_packed)


def use(whole, kernel):
    whole.model.fast_paths = replace(whole.model.fast_paths, delta_rule=kernel)


def adapted(folder, adapter_folder, device="cpu", **keys):
    """Our model and the reference, with a non-zero B in each linear layer of the recurrent modules."""
    modules = load_model(folder).named_modules()
    parents = [(name, module) for name, module in modules if hasattr(module, "conv1d") and "ple" not in name]
    linears = [f"{name}.{leaf}" for name, module in parents for leaf, _ in module.named_children() if "_proj" in leaf]
    adapter = save_adapter(folder, adapter_folder, target_modules=linears)
    return WholeModel(folder, device, init_adapter=adapter, **keys), load_model(folder, adapter)


def assert_matches(whole, reference, rows=ROWS, tolerance=TOLERANCE):
    losses = token_losses(reference, rows)
    torch.testing.assert_close(whole.losses(rows).cpu(), losses, rtol=tolerance, atol=0)
    assert_same(whole.gradients(rows), gradients_of(reference, losses.mean()), tolerance)


@pytest.mark.parametrize("model_type", PACKS)
def test_each_family_matches_the_reference_plain_and_through_the_kernel(model_type, tiny, install, tmp_path):
    whole, reference = adapted(tiny(model_type), tmp_path, activation_checkpointing=True)
    assert (whole.model.packs_rows, whole.model.shares_prefixes) == (PACKS[model_type], False)
    assert whole.model.fast_paths.delta_rule is None
    assert_matches(whole, reference)

    bounds = []
    install(lambda *args, **kwargs: bounds.append(kwargs.get("cu_seqlens")) or delta_rule(*args, **kwargs))
    use(whole, choose(tiny(model_type), is_packed=PACKS[model_type]))
    bounds.clear()
    assert_matches(whole, reference)
    assert {0 if each is None else len(each) - 1 for each in bounds} == {len(ROWS) * PACKS[model_type]}


@pytest.mark.parametrize("model_type", ONE_OF_EACH_RULE)
@pytest.mark.parametrize("lengths", [[150], [2, 3] * 30 + [70]], ids=["one row", "many rows in a chunk"])
def test_the_plain_path_keeps_rows_of_any_length_apart(model_type, lengths, tiny, tmp_path):
    assert_matches(*adapted(tiny(model_type), tmp_path), make_rows(lengths))


def leaking(*args, cu_seqlens=None, cu_seqlens_cpu=None, **kwargs):
    return delta_rule(*args, **kwargs)


def wrong(*args, beta, **kwargs):
    return delta_rule(*args, beta=0.9 * beta, **kwargs)


def wrong_backward(*args, g, **kwargs):
    return delta_rule(*args, g=2 * g - g.detach(), **kwargs)


def not_finite(*args, **kwargs):
    return delta_rule(*args, **kwargs)[0] * torch.nan, None


def failing(*args, **kwargs):
    raise RuntimeError("no C compiler")


@pytest.mark.parametrize("model_type", ONE_OF_EACH_RULE)
@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (leaking, "its output has"),
        (wrong, "its output has"),
        (wrong_backward, "its gradient of the decays has"),
        (not_finite, "error of nan"),
        (failing, "no C compiler"),
    ],
)
def test_a_faulty_kernel_is_dropped_with_a_notice(model_type, kernel, reason, tiny, install, caplog):
    folder = tiny(model_type)
    install(kernel)
    assert choose(folder, torch.bfloat16) is None
    assert "Not using flash-linear-attention" in caplog.text and reason in caplog.text


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_passes_the_check_which_draws_no_random_numbers_of_the_run(dtype, tiny, install):
    folder, state = tiny("qwen3_5_text"), torch.get_rng_state()
    install(delta_rule)
    assert choose(folder, dtype) is delta_rule
    assert torch.equal(torch.get_rng_state(), state)


def test_the_missing_package_is_named_only_where_it_would_be_used(tiny, llama, monkeypatch, caplog):
    folder = tiny("qwen3_5_text")
    monkeypatch.setitem(sys.modules, "fla", None)
    assert choose(llama) is choose(folder, has_triton=False) is None
    assert "flash-linear-attention" not in caplog.text
    assert choose(folder) is None
    assert "pip install flash-linear-attention" in caplog.text


def test_with_the_package_installed_the_cpu_still_proves_and_packs(tiny, tmp_path):
    script = (
        "import sys; from pathlib import Path; from tests.models.test_recurrent import adapted, assert_matches;"
        "whole, reference = adapted(sys.argv[1], Path(sys.argv[2]), cache_dir=sys.argv[2]);"
        "assert 'fla.ops.gated_delta_rule' in sys.modules and whole.model.packs_rows;"
        "assert whole.model.fast_paths.delta_rule is None; assert_matches(whole, reference)"
    )
    paths = os.pathsep.join(map(str, [write_package(tmp_path / "site"), Path(__file__).parents[2]]))
    command = [sys.executable, "-c", script, tiny("qwen3_5_text"), tmp_path]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.parametrize("model_type", ONE_OF_EACH_RULE)
def test_the_planner_costs_the_path_that_will_run(model_type, tiny):
    config, shape = make_config(tiny(model_type)), BatchShape.of_rows(2, 256)
    hardware = Hardware((Device(24 * GIB),))
    paths = DryModel(config, hardware).model.fast_paths
    models = [DryModel(config, hardware, fast_paths=paths.on_meta(has_fla=has_fla)) for has_fla in (False, True)]
    plain, fast = (model.passes(1, shape) for model in models)
    assert 0 < fast.kept < 0.7 * plain.kept
    assert fast.backward_peak < plain.backward_peak and fast.forward_seconds < plain.forward_seconds


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ONE_OF_EACH_RULE)
@pytest.mark.parametrize("sample_packing", [True, False])
def test_the_real_kernels_pass_their_check_and_match_the_reference(model_type, sample_packing, tiny, tmp_path):
    pytest.importorskip("fla")
    keys = {"model_weight_dtype": "bfloat16", "sample_packing": sample_packing}
    whole, reference = adapted(tiny(model_type), tmp_path, "cuda:0", **keys)
    assert whole.model.fast_paths.delta_rule is not None and whole.model.packs_rows == sample_packing
    expected = gradients_of(reference, token_losses(reference, ROWS).mean())

    def error():
        found = whole.gradients(ROWS)
        return torch.cat([(found[name].float() - expected[name]).flatten() for name in expected]).norm()

    with_kernel = error()
    use(whole, None)
    assert with_kernel < 2 * error()  # The plain path shows how much bfloat16 rounds.
