from collections import Counter

import pytest

from lorapipe.errors import UserError
from tests.dataloader.support import chat


def numbered(count, mark=0, length=2):
    return [{"input_ids": [number] + [mark] * (length - 1)} for number in range(count)]


def contents(rows):
    return Counter(tuple(row.sequences[0].input_ids.tolist()) for row in rows)


def sizes(data):
    return [len(selection) for selection in data.train.selections]


@pytest.mark.parametrize("strategy", ["first_exhausted", "all_exhausted"])
def test_no_eval_row_is_ever_trained(space, strategy):
    entries = [
        space.entry(numbered(40) * 2, eval_size=0.25, num_repeats=2.5),
        space.entry(numbered(200, 1), eval_size=7),
    ]
    data = space.mix(*entries, dataset_combination_mode="interleave", dataset_interleave_stopping_strategy=strategy)
    assert {name: len(rows) for name, rows in data.evals.items()} == {"dataset0": 20, "dataset1": 7}
    assert not any(contents(rows).keys() & contents(data.train).keys() for rows in data.evals.values())


def test_the_split_does_not_depend_on_seed_order_or_template(space):
    rows = [chat(f"Q{number}", f"A{number}") for number in range(50)]

    def held_out(rows, **keys):
        data = space.mix(space.entry(rows, eval_size=10), **keys)
        return {rows[row.index]["messages"][0]["content"] for row in data.evals["dataset0"]}

    assert held_out(rows) == held_out(rows[::-1], seed=7, chat_template="tulu")
    assert len(held_out(rows) & held_out([*rows, chat("New", "Row")])) >= 9


def test_the_eval_count_is_exact_even_when_all_rows_are_alike(space):
    data = space.prepare(numbered(1) * 10, eval_size=3)
    assert (len(data.train), len(data.evals["dataset0"])) == (7, 3)
    with pytest.raises(UserError, match="leaves none of its 3 rows"):
        space.prepare(numbered(3), eval_size=3)


def test_fractions_counts_and_repeats(space):
    rows = numbered(100)
    assert sorted(contents(space.prepare(rows, num_repeats=2.5).train).values()) == [2] * 50 + [3] * 50
    assert list(contents(space.prepare(rows, subsample=30, num_repeats=2).train).values()) == [2] * 30
    data = space.prepare(rows, subsample=0.5, eval_size=0.2)
    assert (len(data.train), len(data.evals["dataset0"])) == (40, 10)
    data = space.mix(space.entry(rows, eval_size=20), eval_datasets=[space.entry(numbered(9, 1))], eval_max_rows=5)
    assert [len(rows) for rows in (data.train, *data.evals.values())] == [80, 5, 5]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [60, 20]),
        ({"dataset_interleave_stopping_strategy": "all_exhausted"}, [90, 30]),
        ({"batch_size_tokens": 100}, [60, 5]),
    ],
)
def test_interleave_by_rows_or_tokens(space, keys, expected):
    entries = [space.entry(numbered(60), sample_weight=3), space.entry(numbered(30, 1, length=8))]
    data = space.mix(*entries, dataset_combination_mode="interleave", **keys)
    assert sizes(data) == expected
    assert len(contents(data.train)) == min(expected[0], 60) + expected[1]
    assert sizes(space.mix(*entries)) == [60, 30]


def test_the_fingerprint_follows_the_training_rows_alone(space):
    rows = numbered(10)
    fingerprint = space.prepare(rows).fingerprint
    same = space.mix(space.entry(rows, name="other"), eval_datasets=[space.entry(numbered(3, 1))], pipeline_stages=2)
    assert same.fingerprint == fingerprint
    changed = [space.prepare(rows[1:]), space.prepare(rows, num_repeats=2), space.prepare(rows, eval_size=1)]
    changed.append(space.prepare([*rows[:-1], {**rows[-1], "labels": [-100, 0]}]))
    assert len({fingerprint, *(data.fingerprint for data in changed)}) == 5
