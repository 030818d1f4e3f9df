"""What a model must pass to be called exact. The tests and `benchmarks.every_model` both check by these."""

import random
import warnings

import pytest
import torch

from lorapipe.merge import merge_adapter
from tests.support.oracle import (
    PREFIX,
    assert_same,
    gradients_in,
    gradients_of,
    load_model,
    one_step,
    relative_errors,
    token_losses,
)

TOLERANCE = 1e-4


def _rows_of_distinct_tokens(lengths=(3, 61, 24, 9, 40, 33, 5, 47)):
    """As `make_rows`. A repeated token would give a tie, with no right answer, to attention that picks its top keys."""
    generator = random.Random(0)
    tokens = generator.sample(range(3, 256), 253)
    rows = []
    for length in lengths:
        common = tokens[:20] if length >= 24 else []
        ids = common + generator.sample(tokens[20:], length - len(common))
        rows.append({"input_ids": ids, "labels": [-100] * (length // 3) + ids[length // 3 :]})
    return rows


ROWS = _rows_of_distinct_tokens()


def two_steps(folder, model, **keys):
    """Step 1 moves B off zero. Its export is the reference's adapter for step 2, so both are checked at once."""
    settings = {"pipeline_stages": 3, "activation_checkpointing": True, "epochs": 2, "save_every_n_epochs": 1}
    adapter = {} if keys.get("full_fine_tune") else {"lora_rank": 4, "lora_alpha": 6, "optimizer": {"lr": 0.01}}
    return one_step(folder, model, ROWS, **settings | adapter | keys)


def load_export(model, run):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*(missing adapter keys|did not match|no module was matched).*")
        return load_model(model, run.folder / "epoch1")


def assert_exact(run, model, tolerance=TOLERANCE):
    """Returns the largest relative error of a tensor's gradient."""
    reference = load_export(model, run)
    loss = token_losses(reference, ROWS).mean()
    expected, found = gradients_of(reference, loss), gradients_in(run, step=2)
    assert {PREFIX + name for name in expected} == run.tensors("epoch1").keys()
    assert_same(found, expected, tolerance)
    assert run.series("train/loss")[1] == pytest.approx(loss.item(), rel=1e-5)
    return max(relative_errors(found, expected).values())


@torch.no_grad()
def assert_merge_has_the_trained_loss(run, **options):
    merge_adapter(run.folder / "epoch1", run.folder / "merged", **options)
    loss = token_losses(load_model(run.folder / "merged"), ROWS).mean().item()
    assert run.series("train/loss")[1] == pytest.approx(loss, rel=1e-5)


def assert_trains_as_nf4(folder, model, plain_run):
    run = two_steps(folder, model, load_in_4bit=True)
    first, second = run.series("train/loss")
    assert second < first != pytest.approx(plain_run.series("train/loss")[0], rel=1e-5)
    assert run.tensors("epoch1").keys() == plain_run.tensors("epoch1").keys()
    assert_merge_has_the_trained_loss(run, dequantized=True)
