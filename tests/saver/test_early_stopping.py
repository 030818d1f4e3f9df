"""`early_stopping_patience`, in the real loop over a fake model."""

import json

import pytest

from tests.saver.fakes import assert_same, resume, run

LOSSES = dict(enumerate([3.0, 2.0, 2.5, 1.95, 1.91, 1.89, 2.2, 2.3, 2.4, 2.5, 2.6, 2.7], start=1))
KEYS = {"epochs": 3, "evals": LOSSES, "early_stopping_patience": 2}


def ending_of(outcome):
    return json.loads((outcome.folder / "resolved_config.json").read_text())["ending"]


@pytest.mark.parametrize(
    ("keys", "last"),
    [
        ({}, 8),
        ({"early_stopping_patience": 1}, 3),
        ({"early_stopping_min_delta": 0.1}, 4),
        ({"early_stopping_min_delta": 0.1, "early_stopping_patience": 4}, 10),  # Small gains add up to one at step 6.
        ({"evals": {0: 1.0} | LOSSES}, 2),
        ({"early_stopping_patience": 6}, 12),
        ({"early_stopping_patience": None}, 12),
    ],
)
def test_the_run_ends_after_so_many_evals_without_a_new_best(keys, last, tmp_path):
    outcome = run(tmp_path, **KEYS | keys)
    assert outcome.steps[-1] == outcome.step_of("final") == last
    assert f"global_step{last}" in outcome.entries
    assert ending_of(outcome) == ("stopped early" if last < 12 else None)


@pytest.mark.parametrize("killed_after", [6, 7])
def test_the_count_is_kept_across_a_resume(killed_after, tmp_path):
    expected = run(tmp_path / "whole", **KEYS)
    run(tmp_path / "killed", killed_after=killed_after, checkpoint_steps=1, **KEYS)
    resumed = resume(tmp_path / "killed", **KEYS)
    assert resumed.steps == list(range(killed_after + 1, 9))
    assert resumed.step_of("best_loss") == 6
    assert_same(resumed.weights(), expected.weights())


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_a_run_that_stopped_early_stays_stopped(has_checkpoint, tmp_path):
    keys = KEYS | {"save_checkpoint_on_epoch_end": has_checkpoint}
    weights = run(tmp_path, **keys).weights()
    again = resume(tmp_path, **keys)
    assert again.steps == []
    assert ending_of(again) == "stopped early"
    assert_same(again.weights(), weights)


def test_more_patience_lets_it_go_on(tmp_path):
    run(tmp_path, **KEYS)
    resumed = resume(tmp_path, **KEYS | {"early_stopping_patience": 9})
    assert resumed.steps == [9, 10, 11, 12]
    assert ending_of(resumed) is None
