"""Whole runs with `compile = true`, on generated code."""

import os

import pytest
import torch

from tests.support.families import save_family
from tests.support.oracle import assert_step_matches, load_model, make_rows, one_step, save_adapter

ROWS = make_rows()


def assert_compiled(run):
    assert "compiled layers" in run.output and "Not using" not in run.output


@pytest.mark.parametrize(
    "family", ["mistral", *(pytest.param(family, marks=pytest.mark.slow) for family in ("llama", "qwen3_moe"))]
)
def test_two_stages_have_the_references_gradients(family, tmp_path):
    model = save_family(tmp_path / "model", family)
    adapter = save_adapter(model, tmp_path / "adapter")
    run = one_step(tmp_path, model, ROWS, init_adapter=adapter, pipeline_stages=2, compile=True)
    assert_step_matches(run, load_model(model, adapter), ROWS)
    assert_compiled(run)


@pytest.mark.slow
def test_a_resume_is_bit_identical(llama, tmp_path):
    keys = {"compile": True, "pipeline_stages": 2, "gradient_accumulation_steps": 1, "micro_batch_size_per_gpu": 2}
    keys |= {"lora_dropout": 0.1, "load_in_4bit": True, "activation_checkpointing": True}
    whole = one_step(tmp_path / "whole", llama, ROWS, max_steps=4, **keys)
    one_step(tmp_path / "cut", llama, ROWS, max_steps=2, **keys)
    resumed = one_step(tmp_path / "cut", llama, ROWS, max_steps=4, resume_from_checkpoint=True, **keys)
    torch.testing.assert_close(resumed.tensors(), whole.tensors(), rtol=0, atol=0)
    assert "step 1/" not in resumed.output
    assert_compiled(resumed)


def hide_the_compiler():
    from torch._inductor import config

    config.cpp.cxx = (os.devnull + "/g++",)
    config.force_disable_caches = True


def test_without_a_compiler_the_run_says_so_and_trains(llama, adapter, tmp_path):
    run = one_step(tmp_path, llama, ROWS, init_adapter=adapter, compile=True, prepare=hide_the_compiler)
    assert_step_matches(run, load_model(llama, adapter), ROWS)
    assert "Not using torch.compile" in run.output and "compiled layers" not in run.output
