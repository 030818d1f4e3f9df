"""What is read from a run's folder, and how runs are ranked."""

import shutil

import pytest
from filelock import FileLock

from lorapipe.comparison import Comparison
from tests.comparison.support import HELD_OUT, RELEASE, make_run, rows_by_name, write_json, write_metrics


def test_the_runs_of_the_first_release():
    lora, dpo, finished = Comparison.of([RELEASE]).to_json()
    assert lora | {"settings": None} == {
        "folder": str(RELEASE / "lora/20261226_19-26-49"),
        "settings": None,
        "state": "unfinished",
        "step": 4,
        "best_eval_loss": pytest.approx(3.2096969),
        "best_eval_step": 4,
        "last_eval_loss": pytest.approx(3.2096969),
        "train_loss": pytest.approx(3.2614330),
        "tokens_per_second": pytest.approx((248.12269 + 274.73266) / 2),
        "eval_data_group": 1,
    }
    assert [(row["state"], row["step"]) for row in (dpo, finished)] == [("unfinished", 3), ("finished", 2)]
    assert [row["settings"]["rl.dpo_beta"] for row in (lora, dpo, finished)] == [None, 0.5, 0.3]
    assert not {"lora_rank", "optimizer.lr", "output_dir"} & lora["settings"].keys()


def test_settings_are_the_keys_that_any_user_set_and_that_differ(tmp_path):
    make_run(tmp_path / "x/a", {"lora_rank": 8, "run_name": "a", "seed": 42, "optimizer": {"lr": 1e-3}})
    make_run(tmp_path / "y/b", {"datasets": [HELD_OUT, {"dataset_path": "more"}], "resume_from_checkpoint": True})
    rows = rows_by_name(tmp_path)
    assert rows["a"]["settings"] == {"lora_rank": 8, "optimizer.lr": 0.001, "datasets.1.dataset_path": None}
    assert rows["b"]["settings"] == {"lora_rank": 16, "optimizer.lr": None, "datasets.1.dataset_path": "more"}


@pytest.mark.parametrize(
    ("overrides", "expected"), [([], {}), (["optimizer.lr=0.5"], None), (["optimizer={lr = 0.5}"], None)]
)
def test_a_flag_sets_a_key_too(tmp_path, overrides, expected):
    plain = make_run(tmp_path / "a")
    flagged = make_run(tmp_path / "b", {"optimizer": {"lr": 0.5}}, overrides=overrides)
    shutil.copy(plain / "config.toml", flagged)
    assert rows_by_name(tmp_path)["b"]["settings"] == ({"optimizer.lr": 0.5} if expected is None else expected)


def test_a_key_that_is_newer_than_a_run_had_its_default(tmp_path):
    make_run(tmp_path / "new", {"compile": "auto", "fp8_matmul": True, "sampling": {"top_k": 5}})
    old = rows_by_name(RELEASE / "lora", tmp_path)["20261226_19-26-49"]["settings"]
    assert (old["fp8_matmul"], old["sampling.top_k"], "compile" in old) == (False, 0, False)


def test_the_order(tmp_path):
    make_run(tmp_path / "a_diverged", evals={1: 0.1}, ending="diverged", final=False)
    make_run(tmp_path / "b_silent", train=(), final=False)
    make_run(tmp_path / "c_lucky_last_step", train=(1, 1, 1, 1, 1, 0.1))
    make_run(tmp_path / "d_bad_first_step", train=(90, 0.5, 0.5, 0.5, 0.5, 0.5))
    make_run(tmp_path / "e_overfit", evals={0: 3, 1: 2, 2: 2.5})
    make_run(tmp_path / "f_tied", evals={1: 2, 2: 2.1})
    make_run(tmp_path / "g_best", evals={1: -1, 2: 9})
    assert [name[0] for name in rows_by_name(tmp_path)] == list("gfedcba")


def test_losses_and_speed_from_an_untidy_log(tmp_path, caplog):
    run = make_run(tmp_path / "a", final=False)
    write_metrics(
        run,
        {"step": 0, "eval/a/loss": 4, "eval/b/c/loss": 6, "eval/a/load_balancing_loss": 99, "eval/eval_time_sec": 1},
        {"step": 1, "train/loss": 3, "train/tokens_per_second": 1},
        {"step": 2, "train/not_finite": 1, "train/tokens_per_second": 100, "eval/a/loss": 0, "eval/b/c/loss": None},
        {"step": 3, "train/loss": 2, "train/tokens_per_second": 110, "eval/a/loss": 1, "eval/b/c/loss": 2},
        {"step": 4, "eval/a/loss": 2, "eval/b/c/loss": 3},
    )
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "train/lo')
    row = rows_by_name(run)["a"]
    assert (row["best_eval_loss"], row["best_eval_step"], row["last_eval_loss"]) == (1.5, 3, 2.5)
    assert (row["train_loss"], row["tokens_per_second"], row["step"]) == (2.5, 100, 4)
    assert not caplog.records


def test_without_metrics_the_exports_and_checkpoints_still_tell(tmp_path):
    run = shutil.copytree(RELEASE / "lora/20261226_19-26-49", tmp_path / "a")
    (run / "metrics.jsonl").unlink()
    row = rows_by_name(run)["a"]
    assert (row["best_eval_loss"], row["best_eval_step"], row["step"]) == (pytest.approx(3.2111543), 2, 3)
    assert row["last_eval_loss"] is row["tokens_per_second"] is None


def test_states(tmp_path):
    make_run(tmp_path / "finished", train=(None, 1))
    make_run(tmp_path / "early", ending="stopped early")
    make_run(tmp_path / "said", ending="diverged", final=False)
    make_run(tmp_path / "loss", train=(1, None), final=False)
    make_run(tmp_path / "eval", evals={2: None}, final=False)
    write_metrics(make_run(tmp_path / "skipped", final=False), {"step": 1, "train/not_finite": 1})
    make_run(tmp_path / "recovered", train=(None, 1), evals={1: None}, final=False)
    write_json(make_run(tmp_path / "extended") / "final/lorapipe.json", {"position": {"step": 1}})
    write_json(make_run(tmp_path / "unlogged") / "global_step3/progress.json", {})
    assert {name: row["state"] for name, row in rows_by_name(tmp_path).items()} == {
        "finished": "finished",
        "early": "stopped early",
        **dict.fromkeys(["said", "loss", "eval", "skipped"], "diverged"),
        **dict.fromkeys(["recovered", "extended", "unlogged"], "unfinished"),
    }


def test_a_held_lock_means_running_and_the_probe_leaves_no_trace(tmp_path):
    def files():
        return {path: (path.stat().st_mtime_ns, path.stat().st_ctime_ns) for path in tmp_path.rglob("*")}

    make_run(tmp_path / "no_lock")
    lock = FileLock(make_run(tmp_path / "a") / ".lock", blocking=False)
    with lock:
        assert [run.state for run in Comparison.of([tmp_path]).runs] == ["running", "finished"]
    before = files()
    assert [run.state for run in Comparison.of([tmp_path]).runs] == ["finished", "finished"]
    assert files() == before
    with lock:
        assert lock.is_locked


def test_each_run_is_found_once_and_nothing_inside_it(tmp_path, monkeypatch):
    run = make_run(tmp_path / "out/deep/a")
    make_run(run / "earlier_starts/1")
    make_run(run / "copy")
    (tmp_path / "out/latest").symlink_to(run)
    (tmp_path / "out/loop").symlink_to(tmp_path)
    (tmp_path / "config.toml").write_text("")
    monkeypatch.chdir(run)
    folders = [tmp_path, run, tmp_path / "out/latest", run.relative_to(run), run / "../a"]
    assert [each.folder for each in Comparison.of(folders).runs] == [run]


@pytest.mark.parametrize(
    ("keys", "fingerprint", "best"), [({}, "same", 1), ({}, "other", 5), ({"eval_max_rows": 2}, "same", 5)]
)
def test_evals_from_before_a_resume_changed_them_do_not_count(tmp_path, keys, fingerprint, best):
    run = tmp_path / "a"
    make_run(run, keys, evals={1: 1, 2: 5}, eval_fingerprint=fingerprint, resumed_from=f"{run}/global_step1")
    make_run(run / "earlier_starts/1", eval_fingerprint="same")
    comparison = Comparison.of([run])
    assert comparison.runs[0].best_eval.loss == best
    assert comparison.cautions == ["A resume changed the eval of #1, so only the later evals count."] * (best == 5)
