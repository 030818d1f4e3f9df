"""Whole runs with the options that change what an update is."""

import json
from functools import partial

import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict
from transformers import AutoTokenizer

from tests.support.families import save_family
from tests.support.oracle import (
    assert_same,
    assert_step_matches,
    gradients_in,
    gradients_of,
    load_model,
    make_rows,
    one_step,
    token_losses,
)
from tests.support.runs import train, write_rows

ROWS = make_rows()


@pytest.mark.parametrize(
    ("given", "betas"), [({"beta1": 0.9}, (0.9, 0.99)), ({"beta1": 0.7, "beta2": 0.8}, (0.7, 0.8))], ids=str
)
def test_four_updates_are_those_of_torchs_adamw_with_loraplus(given, betas, llama, adapter, tmp_path):
    optimizer = {**given, "lr": 1e-3, "weight_decay": 0.1, "use_loraplus": True, "loraplus_lr_ratio": 4}
    keys = {"epochs": 4, "warmup_steps": 2, "gradient_clipping": 0.3, "pipeline_stages": 3, "optimizer": optimizer}
    run = one_step(tmp_path, llama, ROWS, init_adapter=adapter, **keys)

    model = load_model(llama, adapter)
    groups = [{"params": [p for name, p in model.named_parameters() if kind in name]} for kind in ("lora_A", "lora_B")]
    adam = torch.optim.AdamW(groups, betas=betas, eps=1e-6, weight_decay=0.1)
    for rate in (5e-4, 1e-3, 1e-3, 1e-3):
        gradients_of(model, token_losses(model, ROWS).mean())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        adam.param_groups[0]["lr"], adam.param_groups[1]["lr"] = rate, 4 * rate
        adam.step()
    assert_same(run.tensors(), get_peft_model_state_dict(model))


def test_max_norm_regularization_covers_all_stages(llama, adapter, tmp_path):
    run = one_step(tmp_path, llama, ROWS, init_adapter=adapter, scale_weight_norms=0.01, pipeline_stages=3)
    layers = [module for module in load_model(llama, run.folder / "final").modules() if hasattr(module, "lora_A")]
    assert [layer.get_delta_weight("default").norm().item() for layer in layers] == pytest.approx([0.01] * 28, rel=1e-5)
    assert run.series("train/weights_scaled") == [28]
    assert run.series("train/weight_norm_max") == [pytest.approx(0.01)]


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.1), ("float16", 0.02)])
@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_half_precision_base_under_float32_adapters(dtype, tolerance, gpu, llama, adapter, tmp_path):
    keys = {"model_weight_dtype": dtype, "pipeline_stages": 2, "activation_checkpointing": True}
    run = one_step(tmp_path, llama, ROWS, init_adapter=adapter, gpu=gpu, **keys)
    assert_step_matches(run, load_model(llama, adapter), ROWS, tolerance)
    assert {gradient.dtype for gradient in gradients_in(run).values()} == {torch.float32}
    assert run.series("train/loss_scale") == [2**16] * (dtype == "float16")


def test_float16_finds_its_loss_scale_without_being_stopped(llama, adapter, tmp_path):
    """A summed loss has gradients that overflow at the first scales."""
    keys = {"model_weight_dtype": "float16", "loss_reduction": "sum", "epochs": 10, "pipeline_stages": 2}
    run = one_step(tmp_path, llama, ROWS, init_adapter=adapter, save_checkpoint_on_epoch_end=False, **keys)
    skipped = 10 - len(run.series("train/loss"))
    assert 3 <= skipped < 10
    assert run.series("train/loss_scale")[-1] == 2 ** (16 - skipped)
    assert run.series("train/loss")[0] == pytest.approx(
        token_losses(load_model(llama, adapter), ROWS).sum().item(), 1e-3
    )


def poison(epochs):
    """The last stage's loss is NaN in these epochs."""
    from lorapipe.trainer.loss import StepLoss

    loss = StepLoss.__call__
    StepLoss.__call__ = lambda self, out, batch: loss(self, out, batch) * (torch.nan if batch.place[0] in epochs else 1)


def test_a_step_that_is_not_finite_is_skipped_and_its_rows_are_named(llama, adapter, tmp_path):
    run = one_step(
        tmp_path, llama, ROWS, init_adapter=adapter, epochs=2, pipeline_stages=2, prepare=partial(poison, [0])
    )
    assert "Skipped step 1" in run.output
    assert f"dataset0 row {len(ROWS)}" in run.output
    assert "dataset0 row 0" not in run.output
    reference = load_model(llama, adapter)
    assert_same(gradients_in(run, step=2), gradients_of(reference, token_losses(reference, ROWS).mean()))


def test_several_such_steps_in_a_row_stop_the_run(llama, tmp_path):
    config = {"model": llama, "datasets": [{"dataset_path": write_rows(tmp_path / "rows.jsonl", ROWS)}]}
    run = train(tmp_path, config | {"pipeline_stages": 2}, prepare=partial(poison, [0]), check=False)
    assert run.statuses == [1, 1]
    assert run.output.count("Stopped at step 3") == 1
    assert "Traceback" not in run.output


def test_added_tokens_train_and_export(tied_llama, tmp_path):
    tokens = [f"<new{index}>" for index in range(8)]
    rows = [{"input_ids": [5, 266, 7, 264, 266], "labels": [-100, 266, 7, 264, 266]}, *ROWS[:2]]
    evals = [{"name": "same", "dataset_path": tmp_path / "rows.jsonl"}]
    run = one_step(tmp_path, tied_llama, rows, add_tokens=tokens, pipeline_stages=2, eval_datasets=evals, epochs=3)

    tokenizer, base = AutoTokenizer.from_pretrained(run.folder / "final"), load_model(tied_llama)
    assert tokenizer.encode("<new7>") == [266]
    base.resize_token_embeddings(len(tokenizer))
    loss = token_losses(PeftModel.from_pretrained(base, run.folder / "final"), rows).mean().item()
    assert run.series("eval/same/loss") == [pytest.approx(loss, rel=1e-5)]
    assert loss < run.series("train/loss")[0]


def test_training_from_scratch_does_not_depend_on_the_layout(tied_llama, tmp_path):
    keys = {"from_scratch": True, "full_fine_tune": True}
    one, three = (one_step(tmp_path / str(n), tied_llama, ROWS, pipeline_stages=n, **keys) for n in (1, 3))
    assert_same(gradients_in(three), gradients_in(one))
    assert load_model(three.folder / "final").model.norm.weight.sub(1).abs().max() < 2e-3


def test_a_list_of_windows_is_cycled_by_step_and_the_export_has_the_widest(tmp_path):
    model = save_family(tmp_path / "model", "mistral")
    run = one_step(tmp_path, model, ROWS, sliding_window=[4, 30], epochs=3, force_constant_lr=0, pipeline_stages=2)
    losses = [token_losses(load_model(model, sliding_window=window), ROWS).mean().item() for window in (4, 30, 4)]
    assert run.series("train/loss") == pytest.approx(losses, rel=1e-5)
    assert json.loads((run.folder / "final" / "config.json").read_text())["sliding_window"] == 30


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", ["1f1b", "dualpipev"])
def test_the_pipeline_over_nccl(schedule, llama, adapter, tmp_path):
    keys = {"model_weight_dtype": "float32", "pipeline_stages": 2, "pipeline_schedule": schedule}
    run = one_step(tmp_path, llama, ROWS, init_adapter=adapter, gpu=True, **keys)
    assert_step_matches(run, load_model(llama, adapter), ROWS, tolerance=1e-4)
    assert 0 < run.series("train/stage1/peak_memory_gib")[0] < 1
