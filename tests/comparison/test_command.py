"""`lorapipe compare`: its table, its JSON, its plot and its errors."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from lorapipe.cli import main
from lorapipe.comparison import Comparison
from lorapipe.comparison.plot import draw
from lorapipe.core.console import console
from tests.comparison.support import RELEASE, make_run

FIRST, SECOND = "20261230_04-50-00_lora_rank=8,lr=0.001", "20261230_04-50-00_lora_rank=32"


@pytest.fixture
def compare(capsys, monkeypatch):
    def run(*words, width=80):
        monkeypatch.setattr(console, "_width", width)
        return main(["compare", *map(str, words)]), *capsys.readouterr()

    return run


@pytest.fixture
def sweep(tmp_path):
    make_run(tmp_path / FIRST, {"lora_rank": 8, "optimizer": {"lr": 1e-3}}, evals={1: 1.25, 2: 1.5})
    make_run(tmp_path / SECOND, {"lora_rank": 32}, train=(3, 4), evals={1: 2, 2: 3}, ending="stopped early")
    return tmp_path


def test_the_table_at_80_columns(compare, sweep):
    assert compare(sweep) == (
        0,
        f"""Runs in {sweep}, best first:
                              best    at    last
#  lora_rank  optimizer.lr    eval  step    eval  step  tokens/s  state
1  8          0.001         1.2500     1  1.5000     2     1,500  finished
2  32         default       2.0000     1  3.0000     2     1,500  stopped early

#  run
1  {FIRST}
2  {SECOND}
""",
        "",
    )


def test_a_wide_terminal_has_a_run_on_one_line(compare, sweep):
    last = compare(sweep, width=160)[1].splitlines()[-1]
    assert last.split()[:5] == ["2", SECOND, "32", "default", "2.0000"]


def test_many_settings_of_few_runs_get_a_line_each(compare):
    lines = compare(RELEASE, width=100)[1].splitlines()
    assert ["rl.dpo_beta", "-", "0.5", "0.3"] in map(str.split, lines)
    assert "3  dpo_finished/20261226_19-26-59" in lines


def test_settings_that_fit_in_no_table_get_a_paragraph_for_each_run(compare):
    lines = compare(RELEASE)[1].splitlines()
    assert max(map(len, lines[1:])) <= 80
    assert "rl.dpo_beta=0.3" in " ".join(lines[lines.index("3  dpo_finished/20261226_19-26-59") :]).split()
    assert "Runs without an eval loss (#2, #3) follow those with one, by training loss" in "".join(lines)


def test_nothing_is_cut_however_long(compare, tmp_path):
    model, name = "/long" * 60, "folder" * 30
    make_run(tmp_path / name, {"model": model, "seed": 1})
    make_run(tmp_path / "b")
    lines = [line.strip() for line in compare(tmp_path)[1].splitlines()]
    assert {f"2  {name}", f"model={model}", "seed=1", "model=/gone/model  seed=42"} <= set(lines)
    assert any(line.startswith("No run has an eval loss, so the order is by training loss") for line in lines)


def test_a_users_text_stays_text(compare, tmp_path):
    make_run(tmp_path / "[bold]:smile:\x1b[2J\n", {"model": r"$\frac{$ [/x]" + "\x1b[31m模型"})
    make_run(tmp_path / "b")
    status, out, error = compare(tmp_path, "--plot", tmp_path / "curves.svg")
    assert (status, error) == (0, "")
    assert "\x1b" not in out
    assert r"[bold]:smile:\x1b[2J\n" in out
    assert r"$\frac{$ [/x]\x1b[31m模型" in out
    assert ElementTree.parse(tmp_path / "curves.svg").getroot().tag.endswith("svg")


def test_json_is_alone_on_stdout_and_has_no_nan(compare, tmp_path):
    make_run(tmp_path / "a", evals={1: 1}, eval_fingerprint="x")
    make_run(tmp_path / "b", train=(1, float("nan")), evals={1: 2, 2: None}, final=False, eval_fingerprint="y")
    (make_run(tmp_path / "c") / "resolved_config.json").write_text("{")
    (tmp_path / "a/config.toml").unlink()
    with (tmp_path / "a/metrics.jsonl").open("ab") as file:
        file.write(b"\xff\n[1]\n")
    status, out, error = compare(tmp_path, "--json", "--plot", tmp_path / "curves.PNG")
    rows = json.loads(out, parse_constant=pytest.fail)
    assert status == 0
    assert [(row["last_eval_loss"], row["train_loss"]) for row in rows] == [(1, 1.5), (None, None)]
    assert "c/resolved_config.json is damaged: it is not JSON. This run is left out." in error
    assert "a/config.toml is missing or damaged" in error
    assert "a/metrics.jsonl is damaged, and 2 of its lines could not be read." in error
    assert "different eval data" in error
    assert (tmp_path / "curves.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["a", "missing"], "missing: no such folder."),
        (["a/config.toml"], "a/config.toml is not a folder."),
        (["a/final"], "There is no run in or under a/final."),
        (["a/earlier_starts"], "There is no run in or under a/earlier_starts."),
        (["damaged"], "resolved_config.json is damaged: config is missing or has a wrong value."),
        (["lost"], "resolved_config.json is missing."),
        (["a", "--plot", "curves.txt"], "--plot curves.txt: the file's ending chooses the format"),
        (["a", "--plot", "missing/curves.svg"], "--plot missing/curves.svg: cannot be written: No such file"),
    ],
)
def test_bad_input_is_one_message(compare, tmp_path, monkeypatch, words, expected):
    make_run(make_run(tmp_path / "a") / "earlier_starts/1")
    make_run(tmp_path / "damaged", config=[])
    (make_run(tmp_path / "lost") / "resolved_config.json").unlink()
    monkeypatch.chdir(tmp_path)
    status, out, error = compare(*words, "--json")
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert expected in error


def test_the_plot_gives_a_run_one_colour_and_is_not_flattened_by_a_diverged_one(sweep):
    make_run(sweep / "bad", {"lora_rank": 64}, train=(3, 1e9, None), final=False)
    figure = draw(Comparison.of([sweep]))
    (legend,), (training, evals) = figure.legends, figure.axes
    assert [text.get_text() for text in legend.texts] == [
        "#1  lora_rank=8  optimizer.lr=0.001",
        "#2  lora_rank=32  optimizer.lr=default  (stopped early)",
        "#3  lora_rank=64  optimizer.lr=default  (diverged)",
    ]
    colours = [handle.get_color() for handle in legend.legend_handles]
    assert len(set(colours)) == 3
    for axes, best in (training, [[1, 2], [2, 1]]), (evals, [[1, 1.25], [2, 1.5]]):
        assert [line.get_color() for line in reversed(axes.lines)] == colours
        assert axes.lines[-1].get_xydata().tolist() == best
    assert training.get_ylim() == pytest.approx((0.85, 5.5))


@pytest.mark.parametrize("plots", [False, True])
def test_nothing_heavy_is_imported(tmp_path, plots):
    words = [sys.executable, "-X", "importtime", "-m", "lorapipe", "compare", RELEASE]
    result = subprocess.run(words + ["--plot", tmp_path / "x.pdf"] * plots, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "3.2097" in result.stdout
    assert not imported & {"torch", "transformers", "deepspeed", "datasets", "matplotlib.pyplot"}
    assert ("matplotlib" in imported) == plots
