import random
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lorapipe.core.layout import assign_micro_batches
from lorapipe.planner.simulation import simulate


@settings(derandomize=True)
@given(st.lists(st.integers(0, 4096), min_size=1, max_size=40), st.integers(1, 8))
def test_each_micro_batch_runs_once_and_replicas_get_even_shares(sizes, replicas):
    sizes += [0] * (-len(sizes) % replicas)
    hands = assign_micro_batches(sizes, replicas)
    assert sorted(index for hand in hands for index in hand) == list(range(len(sizes)))
    assert [len(hand) for hand in hands] == [len(sizes) // replicas] * replicas
    totals = [sum(sizes[index] for index in hand) for hand in hands]
    assert max(totals) - min(totals) <= max(sizes) - min(sizes)


def test_sizes_rise_and_fall():
    sizes = [5, 1, 6, 3, 2, 4]
    assert [[sizes[index] for index in hand] for hand in assign_micro_batches(sizes, 1)] == [[1, 3, 5, 6, 4, 2]]
    assert [[sizes[index] for index in hand] for hand in assign_micro_batches(sizes, 2)] == [[2, 6, 3], [1, 5, 4]]


@pytest.mark.parametrize(("schedule", "chunks"), [("1f1b", 4), ("dualpipev", 8)])
def test_unequal_micro_batches_wait_hardly_longer_than_equal_ones(schedule, chunks):
    def idle(sizes):
        return fmean(simulate(schedule, [1.0] * chunks, [1.0] * chunks, sizes).idle_shares)

    draw = random.Random(0)
    sizes = [draw.uniform(100, 400) for _ in range(32)]
    assert (
        idle([sizes[index] for index in assign_micro_batches(sizes, 1)[0]])
        < idle([1.0] * 32) + 0.03
        < idle(sizes) - 0.1
    )
