import hashlib
import json
import logging
import shutil
import tomllib

import pytest

from lorapipe.core.atomic import read_json
from lorapipe.distributed.ranks import Ranks
from lorapipe.errors import UserError
from lorapipe.saver import find_resume
from tests.saver.fakes import NAMES, assert_same, make_config, resume, run, snapshot


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return run(tmp_path_factory.mktemp("uninterrupted"))


@pytest.mark.parametrize("step", [1, 4, 7, 8])
def test_a_resumed_run_is_the_uninterrupted_one(tmp_path, uninterrupted, step):
    first = run(tmp_path, checkpoint_steps=1, killed_after=step)
    second = resume(tmp_path)
    assert second.folder == first.folder
    assert second.steps == list(range(step + 1, 9))
    assert_same(second.weights(), uninterrupted.weights())
    for name in NAMES:
        assert_same(second.model.states[name].optimizer, uninterrupted.model.states[name].optimizer)


def test_without_optimizer_states_only_the_weights_go_on(tmp_path, caplog):
    first = run(tmp_path, epochs=1)
    second = resume(tmp_path, epochs=1, load_optimizer_states=False)
    for name in NAMES:
        assert second.model.states[name].optimizer == {}
        assert_same(second.model.states[name].weight, first.model.states[name].weight)
    assert "afresh" in caplog.text


def test_with_nothing_to_resume_the_same_command_starts_the_run(tmp_path, caplog):
    assert resume(tmp_path / "new").steps == list(range(1, 9))
    assert "nothing to resume" in caplog.text


@pytest.mark.parametrize("names_folder", [False, True])
def test_a_run_killed_before_its_first_checkpoint_starts_over_in_its_folder(tmp_path, uninterrupted, names_folder):
    first = run(tmp_path, killed_after=2)
    second = resume(tmp_path, first.folder if names_folder else True)
    assert second.folder == first.folder
    assert_same(second.weights(), uninterrupted.weights())


def test_such_a_run_is_not_mistaken_for_an_earlier_experiment(tmp_path):
    earlier = run(tmp_path, optimizer={"lr": 0.5})
    before = snapshot(earlier.folder)
    killed = run(tmp_path, killed_after=2)
    assert resume(tmp_path).folder == killed.folder
    assert snapshot(earlier.folder) == before


def test_a_start_that_forgot_the_flag_does_not_hide_the_checkpoint(tmp_path):
    first = run(tmp_path, killed_after=5)
    run(tmp_path, killed_after=1)
    second = resume(tmp_path)
    assert (second.folder, second.steps) == (first.folder, [5, 6, 7, 8])


def test_strays_in_output_dir_are_passed_over(tmp_path):
    first = run(tmp_path, checkpoint_steps=1, epochs=3, killed_after=10)
    (tmp_path / "zzz.txt").write_text("notes")
    (tmp_path / "zzz").mkdir()
    (tmp_path / "29990101_00-00-00").mkdir()
    (first.folder / "global_step99").write_text("a file")
    (first.folder / "global_step_best").mkdir()
    second = resume(tmp_path, epochs=3)
    assert (second.folder, second.steps) == (first.folder, [11, 12])


def test_the_run_that_was_resumed_last_is_the_latest(tmp_path):
    older = run(tmp_path, killed_after=4)
    run(tmp_path, killed_after=4)
    resume(tmp_path, older.folder, killed_after=5)
    assert resume(tmp_path).folder == older.folder


@pytest.mark.parametrize("keys", [{}, {"save_checkpoint_on_epoch_end": False, "checkpoint_steps": 3}, None])
def test_a_finished_run_takes_no_more_steps(tmp_path, keys):
    keys = {"save_checkpoint_on_epoch_end": False} if keys is None else keys
    first = run(tmp_path, **keys)
    before = snapshot(first.folder / "final")
    second = resume(tmp_path, **keys)
    assert (second.folder, second.steps) == (first.folder, [])
    assert snapshot(first.folder / "final") == before


@pytest.mark.parametrize(("short", "step"), [({"epochs": 1}, 4), ({"max_steps": 3}, 3)])
def test_a_finished_run_is_extended_and_keeps_its_earlier_final(tmp_path, uninterrupted, short, step):
    earlier_final = snapshot(run(tmp_path, **short).folder / "final")
    second = resume(tmp_path)
    assert second.steps[0] == step + 1
    assert_same(second.weights(), uninterrupted.weights())
    assert snapshot(second.folder / f"final.step{step}") == earlier_final


def test_a_run_without_checkpoints_cannot_be_extended(tmp_path):
    run(tmp_path, epochs=1, save_checkpoint_on_epoch_end=False)
    with pytest.raises(UserError, match=r"no checkpoint.*init_adapter"):
        resume(tmp_path)


def test_an_older_checkpoint_branches_and_leaves_the_run_untouched(tmp_path, uninterrupted):
    first = run(tmp_path, checkpoint_steps=2, evals={1: 3.0})
    (first.folder / "metrics.jsonl").write_text('{"step": 1}\n')
    before = snapshot(first.folder)
    branch = resume(tmp_path, first.folder / "global_step2", keep_states=1, killed_after=3)
    assert branch.folder != first.folder
    assert (branch.folder / "metrics.jsonl").read_text() == '{"step": 1}\n'
    assert branch.step_of("best_loss") == 1

    again = resume(tmp_path, keep_states=1, evals={5: 1.0})
    assert (again.folder, again.steps[0]) == (branch.folder, 3)
    assert_same(again.weights(), uninterrupted.weights())
    assert snapshot(first.folder) == before


def test_the_newest_checkpoint_given_by_name_goes_on_in_place(tmp_path):
    first = run(tmp_path, killed_after=5)
    assert resume(tmp_path, first.folder / "global_step4").folder == first.folder


@pytest.mark.parametrize("what", ["run", "copied checkpoint"])
def test_a_run_from_elsewhere_goes_on_in_output_dir(tmp_path, uninterrupted, what):
    source = run(tmp_path / "old", killed_after=5).folder
    if what == "copied checkpoint":
        source = shutil.copytree(source / "global_step4", tmp_path / "from_bucket")
    before = snapshot(source)
    second = resume(tmp_path / "new", source)
    assert second.folder.parent == tmp_path / "new"
    assert_same(second.weights(), uninterrupted.weights())
    assert snapshot(source) == before


def test_exports_of_another_recipe_are_not_overwritten(tmp_path):
    first = run(tmp_path, save_steps=1, killed_after=6)
    step6 = snapshot(first.folder / "step6")
    second = resume(tmp_path, save_steps=1, optimizer={"lr": 0.2})
    assert snapshot(second.folder / "step6.superseded") == step6 != snapshot(second.folder / "step6")
    assert [name for name in second.entries if "superseded" in name] == ["step5.superseded", "step6.superseded"]


def cut_off(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("file", ["state-00001-of-00001.safetensors", "progress.json", "lorapipe.json"])
@pytest.mark.parametrize("damage", [cut_off, flip_a_bit, lambda path: path.unlink()])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(tmp_path, uninterrupted, caplog, file, damage):
    first = run(tmp_path, checkpoint_steps=3, killed_after=6)
    damage(first.folder / "global_step6" / file)
    second = resume(tmp_path, keep_states=1)
    assert "global_step6 is damaged" in caplog.text
    assert (second.folder, second.steps[0]) == (first.folder, 5)
    assert_same(second.weights(), uninterrupted.weights())
    assert [name for name in second.entries if "global" in name] == ["global_step6.damaged", "global_step8"]


def test_with_every_checkpoint_damaged_nothing_starts_over(tmp_path):
    folder = run(tmp_path, killed_after=5).folder
    cut_off(folder / "global_step4/progress.json")
    before = snapshot(folder)
    with pytest.raises(UserError, match=r"(?s)global_step4 is damaged: progress.json.*No whole checkpoint"):
        resume(tmp_path)
    assert snapshot(folder) == before


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    manifest = run(tmp_path).folder / "global_step8/lorapipe.json"
    manifest.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match=r"format 99.*Upgrade"):
        resume(tmp_path)


def test_a_qlora_pipe_checkpoint_is_refused_with_the_way_forward(tmp_path):
    checkpoint = tmp_path / "20240101_10-00-00/global_step50"
    checkpoint.mkdir(parents=True)
    (checkpoint / "mp_rank_00_model_states.pt").touch()
    with pytest.raises(UserError, match=r"qlora-pipe.*init_adapter"):
        resume(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [("global_step5", "global_step4, global_step8"), ("final", "init_adapter"), ("typo", "neither a run's folder")],
)
def test_a_wrong_folder_is_refused(tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        resume(tmp_path, run(tmp_path).folder / name)


@pytest.mark.parametrize(("names", "message"), [(NAMES[:2], "does not train"), ([*NAMES, "more"], "no state for more")])
def test_the_checkpoint_must_hold_exactly_the_parameters_that_train(tmp_path, names, message):
    run(tmp_path, killed_after=4)
    with pytest.raises(UserError, match=message):
        resume(tmp_path, names=names)


def test_each_start_keeps_its_config(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    run(tmp_path, epochs=1)
    folder = resume(tmp_path, epochs=2, overrides=("seed=42",)).folder
    assert "epochs: 1 -> 2" in caplog.text
    assert (folder / "config.toml").read_text().startswith("# epochs = 2\n")
    assert (folder / "earlier_starts/1/config.toml").read_text() == "# epochs = 1\n"
    record = json.loads((folder / "resolved_config.json").read_text())
    assert record["config"]["lora_rank"] == 16
    assert record["resolved"] == {"stages": 1}
    assert record["overrides"] == ["seed=42"]
    assert record["resumed_from"] == str(folder / "global_step4")
    assert {"lorapipe", "torch", "deepspeed", "transformers", "peft"} <= record["versions"].keys()


def test_the_saved_config_shows_what_the_command_line_changed(tmp_path):
    text = (run(tmp_path, overrides=("optimizer.lr=0.1", "run_name=a\nb")).folder / "config.toml").read_text()
    assert text.splitlines()[-2:] == ["#   --set optimizer.lr=0.1", r"#   --set run_name=a\nb"]
    assert tomllib.loads(text) == {}


@pytest.mark.parametrize("first_name", ["first", None])
def test_of_two_runs_the_one_with_this_name_is_resumed(tmp_path, first_name):
    first = run(tmp_path, run_name=first_name, killed_after=4)
    second = run(tmp_path, run_name="second", killed_after=4)
    assert resume(tmp_path, run_name=first_name).folder == first.folder
    assert resume(tmp_path, run_name="second").folder == second.folder


def test_a_named_run_without_a_checkpoint_does_not_take_another_ones(tmp_path):
    run(tmp_path, run_name="first", killed_after=4)
    second = run(tmp_path, run_name="second", killed_after=1)
    again = resume(tmp_path, run_name="second")
    assert (again.folder, again.steps[0]) == (second.folder, 1)


def test_where_no_run_has_the_name_the_newest_is_resumed_with_a_notice(tmp_path, caplog):
    run(tmp_path, run_name="first", killed_after=4)
    second = run(tmp_path, run_name="second", killed_after=4)
    assert resume(tmp_path, run_name="third").folder == second.folder
    assert f"is named 'third' (run_name), so the newest is taken: {second.folder.name}" in caplog.text


@pytest.mark.parametrize("keys", [{}, {"optimizer": {"lr": 0.5}}], ids=["same config", "another rate"])
def test_a_run_that_died_before_its_first_checkpoint_keeps_its_own_commit(tmp_path, keys):
    run(tmp_path, commit="old", killed_after=5)
    newer = run(tmp_path, commit="new", killed_after=1, **keys)
    found = find_resume(make_config(tmp_path, resume_from_checkpoint=True, **keys), Ranks())
    assert (found.run_folder, found.commit, found.position.step) == (newer.folder, "new", 0)


def test_changed_rows_are_refused_with_a_way_to_keep_weights_and_optimizer(tmp_path, uninterrupted, caplog):
    run(tmp_path, killed_after=4)
    with pytest.raises(UserError, match=r"(?s)training data differs.*--set allow_changed_data=true"):
        resume(tmp_path, data="other rows")
    resume(tmp_path, data="other rows", allow_changed_data=True, signal_at=5)
    assert "goes on with other training data" in caplog.text
    assert_same(resume(tmp_path, data="other rows").weights(), uninterrupted.weights())


def test_allowing_changed_rows_allows_nothing_else(tmp_path):
    run(tmp_path, killed_after=4)
    with pytest.raises(UserError, match="lora_rank: 16 -> 8"):
        resume(tmp_path, data="other rows", allow_changed_data=True, lora_rank=8)


def edit(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize(
    "values",
    [
        {"format_version": "1"},
        {"files": ["progress.json"]},
        {"files": {"progress.json": 5}},
        {"files": {"progress.json": {"bytes": [], "sha256": None}}},
        {"files": {"progress.json": {"bytes": 1, "sha256": ""}, "../\0": {"bytes": 1, "sha256": ""}}},
    ],
    ids=str,
)
def test_a_manifest_of_the_wrong_types_is_damage(tmp_path, caplog, values):
    edit(run(tmp_path, checkpoint_steps=3, killed_after=6).folder / "global_step6/lorapipe.json", **values)
    assert resume(tmp_path).steps[0] == 5
    assert f"global_step6 is damaged: lorapipe.json has a wrong value for {next(iter(values))}" in caplog.text


def test_so_is_progress_of_the_wrong_types_under_a_right_checksum(tmp_path):
    checkpoint = run(tmp_path, killed_after=4).folder / "global_step4"
    edit(checkpoint / "progress.json", position="four")
    content, files = (checkpoint / "progress.json").read_bytes(), read_json(checkpoint / "lorapipe.json")["files"]
    entry = {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    edit(checkpoint / "lorapipe.json", files=files | {"progress.json": entry})
    with pytest.raises(UserError, match=r"progress\.json has a wrong value for position"):
        resume(tmp_path)


@pytest.mark.parametrize("value", [5, [[]], None, "2020-01-01T00:00:00"], ids=str)
def test_wrong_types_in_the_other_records_cost_no_file_and_no_step(tmp_path, uninterrupted, value):
    run(tmp_path, killed_after=1, seed=1)
    folder = run(tmp_path, checkpoint_steps=2, evals={2: 2.0}, killed_after=4).folder
    edit(folder / "resolved_config.json", started=value, config=value, resolved=value)
    for name in ("best_loss", "global_step2"):
        edit(folder / name / "lorapipe.json", files=value)
    second = resume(tmp_path, evals={6: 1.0}, keep_states=1)
    assert (second.steps[0], second.step_of("best_loss")) == (5, 6)
    assert_same(second.weights(), uninterrupted.weights())
    assert (folder / "best_loss.kept/adapter_model.safetensors").exists()
