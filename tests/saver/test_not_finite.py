"""Runs whose loss stops being finite."""

import math

import pytest

from lorapipe.errors import LorapipeError
from tests.saver.fakes import NAMES, assert_same, resume, run

EVERY_STEP = {"checkpoint_steps": 1, "save_steps": 1, "keep_states": 1, "save_every_n_epochs": 0}


def failure(output_dir, start=run, **keys):
    """The message, the run's folder, and the checkpoints and exports in it."""
    with pytest.raises(LorapipeError) as error:
        start(output_dir, **keys)
    assert error.value.exit_status == 1
    (folder,) = output_dir.iterdir()
    return str(error.value), folder, {path.parent.name for path in folder.glob("*/lorapipe.json")}


def test_a_streak_of_bad_steps_prunes_nothing(tmp_path):
    message, folder, entries = failure(tmp_path, bad_steps=range(4, 9), **EVERY_STEP)
    # Step 3 was finite, and so the weights of step 2 are the last that are known to give a finite loss.
    assert entries == {f"{kind}{step}" for kind in ("global_step", "step") for step in (2, 3, 4, 5)}
    assert message.splitlines()[1:] == [
        f"The last good export is {folder}/step3",
        f"To go on from the last good checkpoint, add --resume_from_checkpoint {folder}/global_step3",
        f"If the update of step 3 did the harm, go back to {folder}/global_step2 or {folder}/step2",
    ]


def test_neither_does_a_stop_or_a_resume_within_the_streak(tmp_path):
    keys = EVERY_STEP | {"bad_steps": range(4, 9), "save_steps": None}
    assert run(tmp_path, signal_at=4, **keys).entries == ["global_step2", "global_step3", "global_step4"]
    message, folder, entries = failure(tmp_path, resume, **keys)
    assert entries >= {"global_step2", "global_step3"}
    assert f"--resume_from_checkpoint {folder}/global_step3" in message


def test_pruning_goes_on_once_a_step_is_finite_again(tmp_path):
    assert run(tmp_path, bad_steps=(3, 4), **EVERY_STEP).entries == ["final", "global_step8", "step8"]


@pytest.mark.parametrize(
    ("keys", "steps"),
    [({"bad_steps": (8,)}, "step 8"), ({"bad_steps": (7, 8)}, "steps 7 to 8"), ({"evals": {8: math.nan}}, "step 8")],
    ids=["last step", "last two", "last eval"],
)
def test_a_run_that_ends_not_finite_fails_and_names_what_was_good(tmp_path, keys, steps):
    for start in (run, resume):
        message, folder, entries = failure(tmp_path, start, keep_states=1, **keys)
        assert entries == {"epoch1", "epoch2", "global_step4", "global_step8", "step8"}
        assert f"in {steps}, so it wrote no final/" in message
        assert f"The last good export is {folder}/epoch1" in message
        assert f"--resume_from_checkpoint {folder}/global_step4" in message


def test_the_checkpoint_that_is_named_leads_to_the_uninterrupted_result(tmp_path):
    message, _, _ = failure(tmp_path / "runs", bad_steps=(7, 8), keep_states=1)
    named = message.partition("--resume_from_checkpoint ")[2]
    assert_same(resume(tmp_path / "runs", named).weights(), run(tmp_path / "whole").weights())


def test_weights_that_the_last_update_spoiled_fail_the_run(tmp_path):
    def spoil(saver, model, step):
        model.states[NAMES[0]].weight[0, 0] *= math.nan if step == 8 else 1

    keys = EVERY_STEP | {"checkpoint_steps": 3, "save_steps": None, "save_checkpoint_on_epoch_end": False}
    message, folder, entries = failure(tmp_path, before_save=spoil, **keys)
    assert entries == {"global_step6"}
    assert f"{NAMES[0]} holds NaN" in message
    assert f"--resume_from_checkpoint {folder}/global_step6" in message
