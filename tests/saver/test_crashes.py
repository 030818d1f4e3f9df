"""Resuming from the disk as it is before each and every change that a run makes to it."""

import multiprocessing
import os
import shutil
import sys

from tests.saver.fakes import assert_same, resume, run

KEYS = {"max_steps": 2, "checkpoint_steps": 1, "save_steps": 1, "keep_states": 1, "evals": {1: 2.0, 2: 1.0}}
CHANGES = ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod")


def copy_before_each_change(output_dir, copies):
    """Each copy is what a kill at that moment would leave."""
    is_copying = False

    def copy(event, arguments):
        nonlocal is_copying
        if not is_copying and (event in CHANGES or (event == "open" and arguments[2] & os.O_CREAT)):
            is_copying = True
            shutil.copytree(output_dir, copies / f"{len(list(copies.glob('*'))):04d}")
            is_copying = False

    output_dir.mkdir()
    sys.addaudithook(copy)
    run(output_dir, **KEYS)


def test_no_moment_is_a_bad_one_to_be_killed_at(tmp_path, monkeypatch):
    # What a killed process has written is there with or without a sync, and thousands of them take long.
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    expected = run(tmp_path / "uninterrupted", **KEYS)
    # An audit hook cannot be removed, so it gets a process of its own.
    arguments = (tmp_path / "watched", tmp_path / "copies")
    process = multiprocessing.get_context("fork").Process(target=copy_before_each_change, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == 0

    first_steps = []
    for left in sorted(tmp_path.glob("copies/*")):
        outcome = resume(left, **KEYS)
        first_steps.append(min(outcome.steps, default=3))
        # An earlier start's exports are not pruned.
        assert set(outcome.entries) - {"step1"} == set(expected.entries), left
        for export in ("final", "best_loss", "step2"):
            assert_same(outcome.weights(export), expected.weights(export))
    assert first_steps == sorted(first_steps), "a checkpoint was lost"
    assert set(first_steps) == {1, 2, 3}
