"""Every family, on three stages with packing and recomputation, against stock Transformers and PEFT."""

import shutil

import pytest
import torch

from lorapipe.models.architectures import ARCHITECTURES
from tests.support.every_type import save_tiny
from tests.support.exactness import assert_exact, two_steps
from tests.support.families import FAMILIES, save_family
from tests.support.oracle import (
    load_model,
    make_rows,
    one_step,
    token_losses,
)
from tests.support.runs import train, write_rows

ROWS = make_rows()


def test_the_table_covers_every_known_type():
    built_in = [name for name, pipe in ARCHITECTURES.items() if pipe.__module__.startswith("lorapipe.")]
    assert set(built_in) <= {*FAMILIES, "llama4_text"}


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_and_export_match_the_reference(family, tmp_path):
    model = save_family(tmp_path / "model", family)
    run = two_steps(tmp_path, model)
    assert_exact(run, model, tolerance=1e-5)
    assert not any("vision" in name or "visual" in name for name in run.tensors())


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "gemma3", "qwen3_5"])
def test_a_full_export_has_the_names_on_disk_and_the_trained_loss(family, tmp_path):
    model = save_family(tmp_path / "model", family)
    held_out = [{"dataset_path": write_rows(tmp_path / "eval.jsonl", ROWS), "name": "same"}]
    run = one_step(tmp_path, model, ROWS, pipeline_stages=2, full_fine_tune=True, eval_datasets=held_out)

    with torch.no_grad():
        loss = token_losses(load_model(run.folder / "final"), ROWS).mean().item()
    assert run.series("eval/same/loss") == [pytest.approx(loss, rel=1e-5)]
    assert loss < run.series("train/loss")[0]
    shutil.copytree(model, run.folder / "original")
    assert run.tensors("final").keys() == run.tensors("original").keys()


def test_a_model_that_cannot_be_trained_exactly_is_refused_with_the_reason(tmp_path):
    datasets = [{"dataset_path": write_rows(tmp_path / "rows.jsonl", ROWS)}]
    run = train(tmp_path, {"model": save_tiny(tmp_path / "model", "zamba2"), "datasets": datasets}, check=False)
    assert run.statuses == [2]
    assert "of the type 'zamba2', cannot be trained exactly: its layers share weights" in run.output
