"""When eval losses cannot be compared."""

import json

import pytest

from lorapipe.comparison import Comparison
from tests.comparison.support import HELD_OUT, RELEASE, make_run, write_json

EVAL_FILE = {"datasets": [{"dataset_path": "rows"}], "eval_datasets": [{"dataset_path": "test"}]}
MOVED = {"datasets": [HELD_OUT | {"dataset_path": "/elsewhere/rows.jsonl"}]}
GRPO = {"method": "grpo", "rewards": ["gone.py:score"]}


def cautions(folder, first, second):
    make_run(folder / "a", evals={2: 1}, **first)
    make_run(folder / "b", evals={2: 2}, **second)
    return Comparison.of([folder]).cautions


def test_runs_are_grouped_by_their_eval_rows(tmp_path):
    for loss, fingerprint in enumerate("xyx"):
        make_run(tmp_path / str(loss), evals={2: loss}, eval_fingerprint=fingerprint)
    make_run(tmp_path / "unscored", eval_fingerprint="z")
    comparison = Comparison.of([tmp_path])
    assert comparison.cautions == [
        "The runs were scored on different eval data, so their eval losses compare only within a group: #1, #3; #2."
    ]
    assert [row["eval_data_group"] for row in comparison.to_json()] == [1, 2, 1, None]


@pytest.mark.parametrize(
    ("first", "second", "differ"),
    [
        ({"eval_fingerprint": "x"}, {"eval_fingerprint": "x", "keys": MOVED}, False),
        ({"eval_fingerprint": "x", "data": "d"}, {}, False),
        ({}, {"keys": {"lora_rank": 2, "seed": 1, "datasets": [HELD_OUT | {"name": "n", "num_repeats": 2}]}}, False),
        ({"data": "d"}, {"data": "e", "keys": {"datasets": [HELD_OUT, {"dataset_path": "more"}]}}, False),
        ({"data": "d"}, {"data": "d", "keys": MOVED}, False),
        ({"data": "d", "keys": EVAL_FILE}, {"data": "e", "keys": EVAL_FILE}, False),
        ({"data": "d", "keys": EVAL_FILE}, {"data": "e", "keys": EVAL_FILE | {"model": "other"}}, True),
        ({"data": "d"}, {"data": "e"}, True),
        ({}, {"keys": MOVED}, True),
        ({"eval_fingerprint": "x"}, {"keys": {"datasets": [HELD_OUT | {"eval_size": 8}]}}, True),
        ({"keys": EVAL_FILE}, {"keys": EVAL_FILE | {"eval_datasets": [{"dataset_path": "other"}]}}, True),
        ({}, {"keys": {"sliding_window": 8}}, True),
        ({}, {"keys": {"chat_template": "chatml"}}, True),
    ],
)
def test_eval_data_with_and_without_fingerprints(tmp_path, first, second, differ):
    assert ["different eval data" in caution for caution in cautions(tmp_path, first, second)] == [True] * differ


def test_a_release_run_and_a_new_one_of_the_same_config_agree(tmp_path):
    keys = {"datasets": [{"name": "rows", "dataset_path": "/project/rows.jsonl", "eval_size": 4}]}
    make_run(tmp_path / "new", keys, evals={2: 1}, eval_fingerprint="x")
    assert Comparison.of([tmp_path, RELEASE / "lora"]).cautions == []


@pytest.mark.parametrize(
    ("first", "second", "named"),
    [
        ({"rl": {"method": "dpo"}}, {"rl": {"method": "dpo", "dpo_beta": 0.5}}, "rl.dpo_beta"),
        ({"rl": {"method": "dpo"}}, {"rl": {"method": "dpo", "orpo_lambda": 0.5}}, None),
        ({}, {"rl": {"method": "orpo"}}, "rl.method"),
        ({}, {"eval_max_rows": 2}, "eval_max_rows"),
        ({}, {"loss_type": "focal_loss", "focal_loss_gamma": 2}, "loss_type and focal_loss_gamma"),
        ({}, {"loss_reduction": "sum", "load_balancing_loss_coef": 1, "sampling": {"top_k": 3}}, None),
        ({"rl": GRPO}, {"rl": GRPO | {"grpo_beta": 0.1, "num_generations": 2}}, None),
        ({"rl": GRPO}, {"rl": GRPO, "sampling": {"temperature": 0.5, "batch_size": 1}}, "sampling.temperature"),
    ],
)
def test_eval_losses_that_measure_different_things(tmp_path, first, second, named):
    expected = f"The eval losses measure different things, since the runs differ in {named}."
    assert cautions(tmp_path, {"keys": first}, {"keys": second}) == [expected] * bool(named)


def test_an_objective_of_a_plugin_that_is_gone(tmp_path):
    for margin in 1, 2:
        path = make_run(tmp_path / str(margin), evals={2: margin}) / "resolved_config.json"
        config = json.loads(path.read_text())["config"]
        write_json(path, {"config": config | {"plugins": ["gone.py"], "rl": {"method": "own", "margin": margin}}})
    assert Comparison.of([tmp_path]).cautions == [
        "The eval losses measure different things, since the runs differ in rl.margin."
    ]


def test_training_losses_that_rank_runs_must_be_alike_too(tmp_path):
    make_run(tmp_path / "a", {"loss_reduction": "sum", "eval_max_rows": 1})
    make_run(tmp_path / "b")
    assert Comparison.of([tmp_path]).cautions == [
        "The training losses measure different things, since the runs differ in loss_reduction."
    ]
