"""Seeded properties of the batch sampler, and the steps cut from it."""

import hashlib
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lorapipe.core.batch import Position
from lorapipe.core.token_batch import collate
from lorapipe.dataloader import PipelineDataLoader
from lorapipe.dataloader.batching.sampler import BatchSampler, Budget

budgets = st.builds(Budget, st.integers(1, 9), st.none() | st.integers(1, 300), st.booleans(), st.booleans())
row_lengths = st.lists(st.tuples(st.integers(1, 120), st.just(0)), min_size=1, max_size=80)
pair_lengths = st.lists(st.tuples(st.integers(1, 120), st.integers(1, 120)), min_size=1, max_size=80)


def single(lengths):
    return np.stack([lengths, np.zeros_like(lengths)], axis=1)


def cost(lengths, packed):
    return lengths.sum() if packed else np.count_nonzero(lengths) * lengths.max()


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(row_lengths | pair_lengths, budgets, st.none() | st.integers(0, 99))
def test_every_row_once_within_the_budget_and_the_largest_first(lengths, budget, seed):
    lengths = np.array(lengths)
    plan = BatchSampler(lengths, budget).plan(seed, largest_first=True)
    batches = [plan[index] for index in range(len(plan))]
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    costs = [cost(lengths[rows], budget.packed) for rows in batches]
    assert max(costs) in costs[: 1 if budget.tokens or budget.packed else 2]
    if budget.tokens:
        assert all(len(rows) == 1 or size <= budget.tokens for rows, size in zip(batches, costs, strict=True))
    else:
        assert sorted(map(len, batches))[1:] == [budget.rows] * ((len(lengths) - 1) // budget.rows)


@pytest.mark.parametrize("group_by_length", [False, True])
@pytest.mark.parametrize("median", [60, 180, 450])
def test_token_budgets_are_full(median, group_by_length):
    lengths = np.random.default_rng(0).lognormal(np.log(median), 0.4, 5000).astype(int).clip(1, 2048)
    plan = BatchSampler(single(lengths), Budget(tokens=2048, group_by_length=group_by_length)).plan(0)
    assert lengths.sum() / (len(plan) * 2048) > 0.98


@pytest.mark.parametrize("budget", [Budget(rows=8), Budget(tokens=2048)])
def test_an_epoch_is_well_shuffled_and_even(budget):
    lengths = np.sort(np.random.default_rng(0).lognormal(5, 0.5, 8000).astype(int))
    planner = BatchSampler(single(lengths), budget)
    first, second = planner.plan(0), planner.plan(1)
    assert abs(np.corrcoef(first.order, np.arange(8000))[0, 1]) < 0.05
    neighbours = [set(zip(plan.order[:-1].tolist(), plan.order[1:].tolist(), strict=True)) for plan in (first, second)]
    assert len(neighbours[0] & neighbours[1]) < 80
    assert planner.costs(first).std() < 0.7 * lengths.std() * 8**0.5


def test_grouping_by_length_leaves_little_padding():
    lengths = np.random.default_rng(0).integers(10, 500, 2000)
    planner = BatchSampler(single(lengths), Budget(rows=8, packed=False, group_by_length=True))
    assert planner.costs(planner.plan(0)).sum() < 1.02 * lengths.sum()


def test_grouping_by_length_gives_a_step_micro_batches_of_like_cost():
    lengths = np.random.default_rng(0).lognormal(5, 0.5, 1024).astype(int)
    planner = BatchSampler(single(lengths), Budget(rows=1, group_by_length=True))
    first, second = planner.plan(0), planner.plan(1)
    steps = planner.costs(first).reshape(-1, 8)
    assert steps.sum() / (steps.max(axis=1).sum() * 8) > 0.9
    assert np.count_nonzero(first.order == second.order) < 30


def test_the_plan_of_this_version_never_moves():
    """Resumed runs find their place by it. A change here needs a new `PLAN_VERSION`."""
    lengths = single(np.array([5, 9, 2, 7, 7, 3, 8, 1, 6]))
    assert BatchSampler(lengths, Budget(tokens=16)).plan(3, largest_first=True).order.tolist() == [
        1,
        3,
        0,
        4,
        7,
        5,
        6,
        8,
        2,
    ]
    assert BatchSampler(lengths, Budget(rows=2)).plan(3, largest_first=True).order.tolist() == [
        1,
        8,
        6,
        0,
        7,
        3,
        5,
        4,
        2,
    ]


@pytest.fixture
def loader_for(space):
    def loader_for(rows, per_step=1, share=False, entry=None, **keys):
        entry = space.entry(rows, **(entry or {}))
        data = space.mix(entry, **keys)
        return PipelineDataLoader(
            data.train, space.config(entry, **keys), micro_batches_per_step=per_step, share_prefixes=share
        )

    return loader_for


ROWS = [{"input_ids": [number] * (2 + number % 7)} for number in range(23)]


def batches_of(steps):
    return [(batch.place, [row.index for row in batch.rows]) for step in steps for batch in step.micro_batches]


@pytest.mark.parametrize("keys", [{"micro_batch_size_per_gpu": 2}, {"batch_size_tokens": 12}])
def test_steps_are_slices_of_one_list_and_resume_anywhere(loader_for, keys):
    loaders = {size: loader_for(ROWS, size, epochs=3, **keys) for size in (1, 5, 64)}
    whole = batches_of(loaders[1].steps())
    epochs = [[index for place, rows in whole if place[0] == epoch for index in rows] for epoch in range(3)]
    assert all(sorted(epoch) == list(range(23)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3

    for loader in loaders.values():
        steps = list(loader.steps())
        assert batches_of(steps) == whole
        assert [step.number for step in steps] == list(range(1, loader.total_steps() + 1))
        assert [step.epochs_done for step in steps if step.ends_epoch] == [1, 2, 3]
        assert [step.is_last for step in steps] == [False] * (len(steps) - 1) + [True]
        assert steps[loader.steps_per_epoch - 1].end == Position(loader.steps_per_epoch, 1, 0)
    for done, step in enumerate(loaders[1].steps(), start=1):
        rest = list(loaders[5].steps(step.end))
        assert batches_of(rest) == whole[done:]
        assert loaders[5].total_steps(step.end) == done + len(rest)


@pytest.mark.parametrize(
    ("keys", "last"),
    [
        *[({}, 3), ({"max_steps": 7}, 7), ({"max_steps": 7, "epochs": 2}, 6), ({"max_steps": 2, "epochs": 2}, 2)],
        *[({"epochs": epochs}, last) for epochs, last in {1e-9: 1, 0.34: 1, 0.35: 2, 0.99: 3, 1.5: 5, 2.0: 6}.items()],
    ],
)
def test_the_length_of_a_run(loader_for, keys, last):
    loader = loader_for(ROWS, 8, **keys)
    steps = list(loader.steps())
    assert (len(steps), loader.total_steps(), steps[-1].is_last) == (last, last, True)
    assert not list(loader.steps(steps[-1].end))
    assert [row.index for step in loader.one_pass() for row in step.rows] == list(range(23))


@pytest.mark.parametrize("keys", [{}, {"batch_size_tokens": 12}])
@pytest.mark.parametrize("epochs", [0.3, 1.1, 2.7])
def test_a_fraction_of_an_epoch_is_the_beginning_of_a_whole_one(loader_for, epochs, keys):
    loader = loader_for(ROWS[:20], 1, epochs=epochs, **keys)
    steps, whole = list(loader.steps()), list(loader_for(ROWS[:20], 1, epochs=3, **keys).steps())
    assert batches_of(steps) == batches_of(whole[: len(steps)])
    assert steps[-2].epochs_done < epochs - 1e-9 < steps[-1].epochs_done
    for done, step in enumerate(steps, start=1):
        assert loader.total_steps(step.end) == done + len(list(loader.steps(step.end))) == len(steps)


def tree_rows(random, count, pairs):
    """Rows that branch off each other at random depths, some too early to be shared."""
    beginnings = [[]]
    for _ in range(8):
        beginnings.append(
            beginnings[random.integers(len(beginnings))] + random.integers(0, 200, random.integers(5, 45)).tolist()
        )

    def ending():
        return random.integers(0, 200, random.integers(0, 25)).tolist()

    prompts = [beginnings[random.integers(1, 9)] + ending() for _ in range(count)]
    return [{"input_ids": p + ending()} | ({"rejected_input_ids": p + ending()} if pairs else {}) for p in prompts]


@pytest.mark.parametrize("seed", range(16))
def test_shared_prefixes_are_never_counted_below_what_is_computed(loader_for, seed):
    random, pairs = np.random.default_rng(seed), seed % 2
    budget = {"batch_size_tokens": int(random.integers(60, 500))} if seed < 12 else {"micro_batch_size_per_gpu": 4}
    keys = {**budget, "rl": {"method": "dpo"} if pairs else None, "group_by_length": seed % 3 == 0}
    loader = loader_for(tree_rows(random, 70, pairs), 1000, share=True, entry={"num_repeats": 2}, **keys)
    (step,) = loader.steps()
    assert Counter(row.index for row in step.rows) == dict.fromkeys(range(70), 2)
    counted = [sum(lengths) for lengths in loader.micro_batch_lengths()]
    for batch, count in zip(step.micro_batches, counted, strict=True):
        assert collate(batch, torch.device("cpu"), share_prefixes=True).input_ids.numel() <= count
        assert len(batch.rows) == 1 or count <= budget.get("batch_size_tokens", count)
    assert counted[0] == max(counted)
    assert sum(counted) < step.tokens


@pytest.mark.parametrize("pairs", [False, True])
@pytest.mark.parametrize("size", [1, 3])
def test_under_a_row_budget_packing_moves_no_row(space, size, pairs):
    entry = space.entry(tree_rows(np.random.default_rng(size), 50, pairs))
    keys = {"micro_batch_size_per_gpu": size, "epochs": 2, "rl": {"method": "dpo"} if pairs else None}
    rows, config = space.mix(entry, **keys).train, space.config(entry, **keys)
    loaders = [
        PipelineDataLoader(rows, config, micro_batches_per_step=1, packed=packed, share_prefixes=share)
        for packed, share in ((True, True), (True, False), (False, False))
    ]
    assert all(batches_of(loader.steps()) == batches_of(loaders[0].steps()) for loader in loaders)
    assert loaders[0].token_counts()[0] < loaders[1].token_counts()[0] or (size, pairs) == (1, False)


def test_every_group_gets_micro_batches_of_even_cost(loader_for):
    rows = [{"input_ids": [group] * 40 + [9 + n] * (1, 50, 100)[n % 3]} for group in range(3) for n in range(30)]
    loader = loader_for(rows, share=True, micro_batch_size_per_gpu=3)
    assert [sum(lengths) for lengths in loader.micro_batch_lengths()] == [40 + 151] * 30


@pytest.mark.parametrize(
    ("keys", "digest"),
    [
        ({"micro_batch_size_per_gpu": 3}, "9f810710"),
        ({"micro_batch_size_per_gpu": 3, "group_by_length": True}, "0c75b970"),
        ({"batch_size_tokens": 300}, "a7021943"),
        ({"batch_size_tokens": 300, "group_by_length": True}, "ce02787d"),
    ],
)
def test_nor_does_the_plan_of_rows_that_begin_alike_ever_move(loader_for, keys, digest):
    """From the seed and the cache's groups to the steps. A change here needs a new `PLAN_VERSION` too."""
    rows = [{"input_ids": [n % 2] * 20 + [n % 5] * (n % 5 * 9) + [n] * (1 + n * n % 31)} for n in range(200)]
    loader = loader_for(rows, share=True, entry={"num_repeats": 2}, epochs=2, **keys)
    assert hashlib.sha256(repr(batches_of(loader.steps())).encode()).hexdigest()[:8] == digest


def test_rows_that_begin_alike_go_together_and_pay_once(loader_for):
    rows = [{"input_ids": [200] * 20 + [number % 3] * 180 + [number] * 10} for number in range(3, 123)]
    assert list(loader_for(rows, share=True, batch_size_tokens=400).micro_batch_lengths()) == [[210] + [10] * 19] * 6
    by_rows = loader_for(rows, share=True, micro_batch_size_per_gpu=8)
    assert list(by_rows.micro_batch_lengths()) == [[210] + [10] * 7] * 15


@pytest.mark.parametrize("keys", [{"micro_batch_size_per_gpu": 4}, {"batch_size_tokens": 100}])
def test_the_plan_is_the_same_when_only_copies_begin_alike(loader_for, keys):
    rows = [{"input_ids": [0] * 15 + [number] * number} for number in range(1, 30)] * 2
    shared, plain = (loader_for(rows, share=share, entry={"num_repeats": 2}, **keys) for share in (True, False))
    assert batches_of(shared.steps()) == batches_of(plain.steps())
