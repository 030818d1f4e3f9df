"""A kill before each and every change that a run makes to its folder."""

import itertools
import os
import sys

from tests.saving.fakes import assert_same, resume, run

KEYS = {"max_steps": 2, "checkpoint_steps": 1, "save_steps": 1, "keep_states": 1, "evals": {1: 2.0, 2: 1.0}}
CHANGES = ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod")


def run_and_die_at(change_number, output_dir):
    """Whether the run got as far as that change."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, 9)
        return status == 9
    changes = itertools.count()

    def die_on_cue(event, arguments):
        is_change = event in CHANGES or (event == "open" and arguments[2] & os.O_CREAT)
        if is_change and next(changes) == change_number:
            os._exit(9)

    try:
        sys.addaudithook(die_on_cue)
        resume(output_dir, **KEYS)
        os._exit(0)
    finally:
        os._exit(1)


def test_no_moment_is_a_bad_one_to_be_killed_at(tmp_path, monkeypatch):
    # What a killed process has written is there with or without a sync, and thousands of them take long.
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    expected = run(tmp_path / "uninterrupted", **KEYS)
    first_steps = []
    for number in itertools.count():
        if not run_and_die_at(number, tmp_path / str(number)):
            break
        outcome = resume(tmp_path / str(number), **KEYS)
        first_steps.append(min(outcome.steps, default=3))
        # An earlier start's exports are not pruned.
        assert set(outcome.entries) - {"step1"} == set(expected.entries), number
        for export in ("final", "best_loss", "step2"):
            assert_same(outcome.weights(export), expected.weights(export))
    assert first_steps == sorted(first_steps), "a checkpoint was lost"
    assert set(first_steps) == {1, 2, 3}
