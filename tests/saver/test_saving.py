import json
import os
import re
import resource
import shutil
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from lorapipe.errors import LorapipeError, UserError
from lorapipe.saver import saver as saver_module
from lorapipe.saver.run_folder import create_run_folder
from tests.saver.fakes import NAMES, assert_same, resume, run, snapshot

NO_EPOCH_SAVES = {"save_every_n_epochs": 0, "save_checkpoint_on_epoch_end": False}


@pytest.mark.parametrize(
    ("keys", "entries"),
    [
        ({}, "epoch1 epoch2 global_step4 global_step8"),
        ({"save_every_n_epochs": 2, "save_checkpoint_on_epoch_end": False}, "epoch2"),
        ({"keep_states": -1}, "epoch1 epoch2 global_step4 global_step8"),
        ({"max_steps": 5}, "epoch1 global_step4 global_step5"),
        (NO_EPOCH_SAVES, ""),
        (NO_EPOCH_SAVES | {"save_steps": 3}, "step3 step6"),
        (NO_EPOCH_SAVES | {"save_steps": 3, "checkpoint_on_save": True}, "step3 step6 global_step3 global_step6"),
        (NO_EPOCH_SAVES | {"checkpoint_steps": 5}, "global_step5"),
        (NO_EPOCH_SAVES | {"checkpoint_every_n_minutes": 0, "max_steps": 2}, "global_step1 global_step2"),
    ],
)
def test_what_is_saved_when(tmp_path, keys, entries):
    assert run(tmp_path, **keys).entries == sorted([*entries.split(), "final"])


@pytest.fixture
def steps_last(monkeypatch):
    """`before_save=steps_last(minutes)` makes the saver's clock show that much for each step."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now, sleep=time.sleep)
    monkeypatch.setattr(saver_module, "time", clock)
    return lambda minutes: lambda saver, model, step: setattr(clock, "now", 60 * minutes * step)


def test_the_minutes_count_from_the_last_checkpoint(tmp_path, steps_last):
    outcome = run(tmp_path, checkpoint_every_n_minutes=2.5, save_every_n_epochs=0, before_save=steps_last(1))
    assert outcome.entries == ["final", "global_step3", "global_step4", "global_step7", "global_step8"]


def test_without_an_interval_an_hourly_checkpoint_lasts_until_a_step_after_the_next(tmp_path, steps_last):
    keys = {"save_every_n_epochs": 0, "before_save": steps_last(61)}
    assert run(tmp_path, killed_after=3, **keys).entries == ["global_step2", "global_step3"]
    assert resume(tmp_path, killed_after=7, **keys).entries == ["global_step4", "global_step6", "global_step7"]
    assert resume(tmp_path, **keys).entries == ["final", "global_step4", "global_step8"]


@pytest.mark.parametrize("keys", [{"checkpoint_steps": 5}, {"save_checkpoint_on_epoch_end": False}], ids=str)
def test_a_config_that_says_when_to_save_gets_no_hourly_checkpoint(tmp_path, steps_last, keys):
    assert run(tmp_path, killed_after=3, before_save=steps_last(61), **keys).entries == []


def test_keep_states_prunes_checkpoints_across_starts_and_exports_within_one(tmp_path):
    keys = {"save_steps": 1, "checkpoint_steps": 1, "keep_states": 2, "evals": {1: 1.0}}
    run(tmp_path, killed_after=3, **keys)
    assert resume(tmp_path, **keys).entries == [
        *["best_loss", "epoch1", "epoch2", "final"],
        *["global_step7", "global_step8", "step1", "step2", "step3", "step7", "step8"],
    ]


def test_pruning_spares_what_the_user_put_there(tmp_path):
    def add_files(saver, model, step):
        if step == 2:
            (saver.folder / "global_step0").mkdir()
            for folder in ("global_step0", "global_step1", "step1/evals", "best_loss"):
                (saver.folder / folder).mkdir(exist_ok=True)
                (saver.folder / folder / "mine.txt").write_text("mine")

    keys = {"save_steps": 1, "checkpoint_steps": 1, "keep_states": 1, "evals": {1: 2.0, 3: 1.0}}
    folder = run(tmp_path, before_save=add_files, **keys).folder
    for kept in ("global_step0", "global_step1.kept", "step1.kept/evals", "best_loss.kept"):
        assert [path.name for path in (folder / kept).iterdir()] == ["mine.txt"]


@pytest.mark.parametrize(
    ("evals", "best_step"),
    [
        ({2: 3.0, 4: 1.0, 6: 2.0}, 4),
        ({2: 1.0, 4: 1.0}, 2),
        ({2: float("nan"), 4: 2.0, 6: float("nan")}, 4),
        ({0: 1.0, 4: 2.0}, None),
    ],
)
def test_best_loss_holds_the_weights_of_the_best_eval(tmp_path, evals, best_step):
    outcome = run(tmp_path, evals=evals, save_steps=2)
    if best_step is None:
        assert "best_loss" not in outcome.entries
    else:
        assert_same(outcome.weights("best_loss"), outcome.weights(f"step{best_step}"))


def test_the_best_is_the_mean_over_the_sets(tmp_path):
    def evaluate(saver, model, step):
        saver.note_eval(step, {1: {"a": 1.0, "b": 9.0}, 2: {"a": 4.0, "b": 4.0}}.get(step, {"a": 9.0, "b": 1.0}))

    assert run(tmp_path, before_save=evaluate).step_of("best_loss") == 2


def test_the_bar_of_step_0_outlives_a_resume(tmp_path):
    run(tmp_path, evals={0: 1.0}, killed_after=4)
    assert "best_loss" not in resume(tmp_path, evals={6: 2.0}).entries


def test_steps_done_again_do_not_replace_a_better_export(tmp_path):
    evals = {4: 3.0, 5: 2.0, 7: 1.0}
    run(tmp_path, evals=evals, killed_after=7)
    assert resume(tmp_path, evals=evals, killed_after=6).step_of("best_loss") == 7


def test_another_eval_set_starts_the_best_loss_afresh(tmp_path):
    run(tmp_path, evals={2: 1.0}, killed_after=4)
    outcome = resume(tmp_path, evals={6: 5.0}, eval_max_rows=3)
    assert (outcome.step_of("best_loss"), outcome.step_of("best_loss.superseded")) == (6, 2)


def create(name, at):
    return lambda saver, model, step: step == at and (saver.folder / name).touch()


def test_the_save_file_saves_once_and_training_goes_on(tmp_path):
    outcome = run(tmp_path, before_save=create("save", 3), **NO_EPOCH_SAVES)
    assert outcome.entries == ["final", "global_step3", "step3"]


def test_the_save_quit_file_saves_and_stops(tmp_path):
    outcome = run(tmp_path, before_save=create("save_quit", 3))
    assert outcome.entries == ["global_step3", "step3"]
    assert not (outcome.folder / "save_quit").exists()


def test_a_request_left_from_an_earlier_start_does_not_stop_this_one(tmp_path):
    (run(tmp_path, killed_after=4).folder / "save_quit").touch()
    assert resume(tmp_path).steps == [5, 6, 7, 8]


def test_a_signal_writes_a_checkpoint_and_stops(tmp_path):
    assert run(tmp_path, signal_at=3).entries == ["global_step3"]


def test_a_signal_in_the_last_step_lets_the_run_finish(tmp_path):
    assert run(tmp_path, signal_at=8, **NO_EPOCH_SAVES).entries == ["final", "global_step8"]


def test_runs_begun_in_one_second_get_folders_of_their_own(tmp_path):
    names = [create_run_folder(tmp_path).name for _ in range(3)]
    assert names == sorted(set(names))
    assert all(re.fullmatch(r"\d{8}_\d\d-\d\d-\d\d", name) for name in names)


def test_two_runs_cannot_write_to_one_folder(tmp_path):
    def intrude(saver, model, step):
        with pytest.raises(UserError, match="Another run is writing"):
            resume(tmp_path)

    assert run(tmp_path, before_save=intrude).steps == list(range(1, 9))


def test_an_output_dir_that_is_a_file_is_a_mistake(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="output_dir"):
        run(tmp_path / "file")


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize(("where", "keys"), [("weight", {"save_steps": 5}), ("moment", {"checkpoint_steps": 5})])
def test_a_non_finite_tensor_is_never_written(tmp_path, where, keys, value):
    def spoil(saver, model, step):
        if step == 5:
            state = model.states[NAMES[1]]
            (state.weight if where == "weight" else state.optimizer[where])[3, 7] = value

    with pytest.raises(LorapipeError, match=f"{NAMES[1]}.* holds NaN or infinity"):
        run(tmp_path, before_save=spoil, keep_states=1, **keys)
    assert resume(tmp_path, killed_after=5).entries == ["epoch1", "global_step4"]


def test_a_save_dtype_that_overflows_is_named(tmp_path):
    with pytest.raises(LorapipeError, match=r"overflows torch\.float16"):
        run(
            tmp_path, save_dtype="float16", before_save=lambda saver, model, step: model.states[NAMES[0]].weight.mul_(9)
        )


@contextmanager
def full_disk(how, monkeypatch):
    """Yields a switch. Unforeseen, the system itself cuts off every large file in mid-write."""
    usage, limits = shutil.disk_usage, resource.getrlimit(resource.RLIMIT_FSIZE)

    def switch(is_full):
        if how == "foreseen":
            monkeypatch.setattr(
                shutil, "disk_usage", (lambda path: usage(path)._replace(free=99)) if is_full else usage
            )
        else:
            resource.setrlimit(resource.RLIMIT_FSIZE, (6000, limits[1]) if is_full else limits)

    try:
        yield switch
    finally:
        switch(False)


@pytest.mark.parametrize("how", ["foreseen", "unforeseen"])
class TestFullDisk:
    def test_it_never_costs_the_earlier_checkpoint(self, tmp_path, monkeypatch, how):
        keys = {"checkpoint_steps": 1, "keep_states": 1, "save_every_n_epochs": 0}
        with (
            full_disk(how, monkeypatch) as switch,
            pytest.raises(LorapipeError, match=r"Cannot write .*final") as error,
        ):
            run(tmp_path / "runs", before_save=lambda saver, model, step: switch(step > 2), **keys)
        assert error.value.exit_status == 1
        (folder,) = (tmp_path / "runs").iterdir()
        assert [path.name for path in folder.iterdir() if path.is_dir()] == ["global_step2"]
        assert_same(resume(tmp_path / "runs", **keys).weights(), run(tmp_path / "whole").weights())

    def test_training_goes_on_and_the_checkpoint_is_tried_again(self, tmp_path, monkeypatch, caplog, how):
        monkeypatch.setattr(saver_module, "RETRY_SECONDS", 0)
        with full_disk(how, monkeypatch) as switch:
            outcome = run(tmp_path, save_every_n_epochs=0, before_save=lambda saver, model, step: switch(4 <= step < 6))
        assert outcome.entries == ["final", "global_step6", "global_step8"]
        assert "Cannot write" in caplog.text

    def test_a_missed_export_fails_the_run_once_final_is_whole(self, tmp_path, monkeypatch, how):
        with full_disk(how, monkeypatch) as switch, pytest.raises(LorapipeError, match=r"final is whole.*step3"):
            run(tmp_path, save_steps=3, before_save=lambda saver, model, step: switch(step == 3))

    def test_save_quit_waits_for_a_checkpoint_that_succeeds(self, tmp_path, monkeypatch, how):
        def meddle(saver, model, step):
            switch(step == 3)
            create("save_quit", 3)(saver, model, step)

        with full_disk(how, monkeypatch) as switch:
            outcome = run(tmp_path, before_save=meddle)
        assert (outcome.steps[-1], outcome.entries) == (4, ["epoch1", "global_step4"])

    def test_a_signal_that_cannot_be_answered_with_a_checkpoint_is_a_failure(self, tmp_path, monkeypatch, how):
        with full_disk(how, monkeypatch) as switch, pytest.raises(LorapipeError, match="stops unsaved"):
            run(tmp_path, signal_at=3, before_save=lambda saver, model, step: switch(step == 3))


def test_too_little_room_is_told_before_the_first_step(tmp_path, monkeypatch, caplog):
    export_bytes = len(NAMES) * 600 * 4
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=export_bytes - 1))
    with pytest.raises(LorapipeError, match=r"final: it needs 7\.2 kB"):
        run(tmp_path, before_save=lambda *_: pytest.fail("a step was taken"))

    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=export_bytes))
    run(tmp_path, killed_after=1, keep_states=2)
    assert "3 checkpoints and an export take about 72.0 kB" in caplog.text


def test_no_other_export_takes_the_room_of_the_final_one(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=len(NAMES) * 600 * 4 * 1.5))
    with pytest.raises(LorapipeError, match=r"final is whole.*epoch1, epoch2"):
        run(tmp_path, save_checkpoint_on_epoch_end=False)
    assert [path.name for path in tmp_path.glob("*/*") if path.is_dir()] == ["final"]


def test_an_export_carries_its_dtype_stop_tokens_and_card(tmp_path):
    secret_command = ["true", "--token=secret"]
    outcome = run(tmp_path, save_dtype="bfloat16", lora_rank=4, evals={8: 0.25}, after_export=secret_command)
    assert_same(outcome.weights(), {name: state.weight.bfloat16() for name, state in outcome.model.states.items()})
    final = outcome.folder / "final"
    assert json.loads((final / "generation_config.json").read_text()) == {"bos_token_id": 1, "eos_token_id": [2, 7]}
    card = (final / "README.md").read_text()
    for part in ("base_model: some/model", '"lora_rank": 4', "`train/loss` | 0.125", "`eval/held_out/loss` | 0.25"):
        assert part in card
    assert not any(b"secret" in content for content in snapshot(final).values())
    assert len({path.stat().st_mode for path in final.iterdir()}) == 1


def test_save_dtype_leaves_checkpoints_exact(tmp_path):
    first = run(tmp_path, save_dtype="bfloat16", epochs=1)
    weight = resume(tmp_path, save_dtype="bfloat16", epochs=1).model.states[NAMES[0]].weight
    assert weight.dtype == torch.float32
    assert_same(weight, first.model.states[NAMES[0]].weight)


def test_a_log_that_is_a_pipe_with_no_reader_does_not_hold_up_a_checkpoint(tmp_path):
    def make_pipe(saver, model, step):
        os.mkfifo(saver.folder / "metrics.jsonl")

    assert run(tmp_path, signal_at=1, before_save=make_pipe).entries == ["global_step1"]
