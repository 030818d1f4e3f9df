"""Every family, on three stages with packing and recomputation, against stock Transformers and PEFT."""

import json
import shutil
import warnings

import pytest
import torch

from lorapipe.models.architectures import ARCHITECTURES
from tests.support.families import FAMILIES, save_family
from tests.support.oracle import (
    PREFIX,
    assert_same,
    gradients_in,
    gradients_of,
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
    """Step 1 moves B off zero. Its export is the reference's adapter for step 2, so both are checked at once."""
    model = save_family(tmp_path / "model", family)
    run = one_step(
        tmp_path,
        model,
        ROWS,
        pipeline_stages=3,
        activation_checkpointing=True,
        lora_rank=4,
        lora_alpha=6,
        epochs=2,
        save_every_n_epochs=1,
        optimizer={"lr": 0.01},
    )

    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*(missing adapter keys|did not match|no module was matched).*")
        reference = load_model(model, run.folder / "epoch1")
    loss = token_losses(reference, ROWS).mean()
    expected = gradients_of(reference, loss)
    assert {PREFIX + name for name in expected} == run.tensors("epoch1").keys()
    assert_same(gradients_in(run, step=2), expected)
    assert run.series("train/loss")[1] == pytest.approx(loss.item(), rel=1e-5)
    assert not any("vision" in name or "visual" in name for name in expected)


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


def test_an_unknown_architecture_is_refused_with_the_known_ones(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    config = {"model": tmp_path / "model", "datasets": [{"dataset_path": write_rows(tmp_path / "rows.jsonl", ROWS)}]}
    run = train(tmp_path, config, check=False)
    assert run.statuses == [2]
    assert "'gpt2'" in run.output
    assert "gemma2, gemma3" in run.output
