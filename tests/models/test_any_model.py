"""One type for each mechanism, on the general path. `benchmarks.every_model` tries all types."""

import shutil
import tomllib
from functools import cache

import pytest
import torch

from lorapipe.errors import UserError
from lorapipe.models import open_model
from lorapipe.models.ops.tables import HostTable
from tests.support.every_type import save_tiny
from tests.support.exactness import (
    ROWS,
    TOLERANCE,
    assert_exact,
    assert_merge_has_the_trained_loss,
    assert_trains_as_nf4,
    two_steps,
)
from tests.support.in_process import WholeModel, make_config
from tests.support.oracle import assert_same, assert_step_matches, load_model, one_step, token_losses
from tests.support.runs import train

MECHANISMS = {
    "gpt2": "learned positions, Conv1D",
    "bloom": "ALiBi, attention of its own",
    "diffllama": "two calls of attention, parameters that are made on the CPU",
    "granite": "multipliers in the model's forward",
    "deepseek_v3": "latent attention, shared experts",
    "deepseek_v4": "several hidden streams, routing by token id",
    "glm_moe_dsa": "indices that pass between layers",
    "gemma4": "shared keys and values, per-layer inputs, a vision tower",
    "llama4_text": "chunked attention, experts that scale their inputs",
    "lfm2": "convolutions",
    "nemotron_h": "Mamba, experts without a gate",
    "qwen4_moe_text": "linear and sparse attention, n-gram tables",
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return cache(lambda model_type: save_tiny(tmp_path_factory.mktemp(model_type), model_type))


@pytest.mark.parametrize("model_type", MECHANISMS)
def test_gradients_export_and_merge_match_the_reference(model_type, tiny, tmp_path):
    run = two_steps(tmp_path, tiny(model_type))
    assert_exact(run, tiny(model_type))
    assert_merge_has_the_trained_loss(run)
    assert run.output.count("Checked against the stock model") == 1
    if model_type in ("gpt2", "llama4_text", "nemotron_h"):
        assert_trains_as_nf4(tmp_path / "nf4", tiny(model_type), run)


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("gemma4_text", {"pipeline_schedule": "dualpipev", "pipeline_stages": 2}),
        ("glm_moe_dsa", {"pipeline_schedule": "dualpipev", "pipeline_stages": 2, "layers_to_transform": "1:3"}),
        ("gemma4_text", {"stage_layers": [3, 2, 1], "layers_to_transform": "3:5", "activation_checkpointing": "cpu"}),
        ("deepseek_v4", {"pipeline_stages": 2, "ranks": 4, "offload_mlp_to_cpu": True}),
        ("qwen3_next", {"pipeline_stages": 1, "ranks": 2, "zero_stage": 3, "expert_lora_rank": 0}),
        ("gpt2", {"pipeline_stages": 2, "use_dora": True, "modules_to_save": ["wpe", "ln_f"]}),
    ],
    ids=lambda value: value if isinstance(value, str) else ",".join(value),
)
def test_the_options_compose(model_type, keys, tiny, tmp_path):
    assert_exact(two_steps(tmp_path, tiny(model_type), **keys), tiny(model_type))


@pytest.mark.parametrize("model_type", ["gpt2", "gemma4_text"])
def test_a_full_fine_tune(model_type, tiny, tmp_path):
    keys = {"full_fine_tune": True, "pipeline_stages": 3, "target_modules": ["weight"]}
    run = one_step(tmp_path, tiny(model_type), ROWS, **keys)
    reference = load_model(tiny(model_type))
    for name, parameter in reference.named_parameters():
        parameter.requires_grad_("weight" in name)
    assert_step_matches(run, reference, ROWS, TOLERANCE)


def test_a_run_resumes_on_other_stages(tiny, tmp_path):
    whole = two_steps(tmp_path / "whole", tiny("gemma4_text"))
    shutil.copytree(
        whole.output_dir, tmp_path / "runs", ignore=shutil.ignore_patterns("global_step2", "epoch2", "final")
    )
    config = tomllib.loads((tmp_path / "whole" / "config.toml").read_text())
    config |= {"output_dir": tmp_path / "runs", "pipeline_stages": 2}
    resumed = train(tmp_path, config, "--resume_from_checkpoint")
    assert f"Resuming from {resumed.folder / 'global_step1'}" in resumed.output
    assert_same(resumed.tensors(), whole.tensors(), TOLERANCE)


@pytest.mark.parametrize("use_rslora", [False, True])
def test_the_experts_adapters_have_their_own_rank_at_the_same_scale(use_rslora, tiny, tmp_path):
    model = tiny("qwen2_moe")
    run = two_steps(tmp_path, model, pipeline_stages=1, expert_lora_rank=1, use_rslora=use_rslora)
    assert_exact(run, model)
    adapted = [module for module in load_model(model, run.folder / "final").modules() if hasattr(module, "r")]
    ranks = {getattr(module, "parameter_name", None): module.r["default"] for module in adapted}
    assert ranks == {None: 4, "down_proj": 1, "gate_up_proj": 2}
    config = make_config(model, lora_rank=4, lora_alpha=6, use_rslora=use_rslora)
    at_one_rank = open_model(config, torch.device("meta")).skeleton.model
    scales = [module.scaling["default"] for module in at_one_rank.modules() if hasattr(module, "r")]
    assert [module.scaling["default"] for module in adapted] == pytest.approx(scales)


def test_an_expert_rank_of_zero_leaves_the_routed_experts_without_adapters(tiny):
    names = WholeModel(tiny("qwen2_moe"), expert_lora_rank=0).parameters
    assert any("shared_expert" in name for name in names)
    assert not any(".experts." in name for name in names)


@pytest.mark.parametrize("model_type", ["gemma4_text", "qwen4_moe_text"])
def test_large_frozen_tables_stay_on_the_host(model_type, tiny):
    whole = WholeModel(tiny(model_type))
    assert sum(isinstance(module, HostTable) for module in whole.layers.modules()) == 2
    assert not any(isinstance(module, torch.nn.Embedding) for module in whole.layers.modules())
    assert len(open_model(whole.model.config, torch.device("meta")).host_tables) == 2


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("gpt2", {"target_modules": ["c_attn", "lm_head"], "use_dora": True}),
        ("deepseek_v4", {"modules_to_save": ["gate"], "target_modules": ["q_a_proj"]}),
    ],
    ids=["Conv1D beside a linear layer", "whole modules with buffers"],
)
def test_unusual_adapters_load_in_peft_merge_and_train_on(model_type, keys, tiny, tmp_path):
    run = two_steps(tmp_path, tiny(model_type), pipeline_stages=2, **keys)
    assert_merge_has_the_trained_loss(run)
    in_peft = token_losses(load_model(tiny(model_type), run.folder / "epoch1"), ROWS).mean().item()
    again = WholeModel(tiny(model_type), init_adapter=run.folder / "epoch1").losses(ROWS).mean().item()
    assert [in_peft, again] == pytest.approx([run.series("train/loss")[1]] * 2, rel=1e-5)


@pytest.mark.parametrize(
    ("model_type", "keys", "message"),
    [
        ("gemma4_text", {"add_tokens": ["<new>"]}, "grow its table model.embed_tokens_per_layer"),
        ("deepseek_v4", {"add_tokens": ["<new>"]}, "grow its table .*tid2eid"),
        ("gemma4_text", {"rope_scaling": {"type": "yarn", "factor": 2}}, "rope_scaling. cannot be applied"),
        ("sarvam_moe", {"full_fine_tune": True}, "could not export this model"),
        ("llama4_text", {"target_modules": ["router"]}, "the model has no 'router'"),
    ],
)
def test_what_a_model_cannot_do_is_refused_before_it_loads(model_type, keys, message, tiny):
    with pytest.raises(UserError, match=message):
        WholeModel(tiny(model_type), "meta", tokenizer_size=400, **keys)
