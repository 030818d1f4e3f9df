"""The simulator against what is known of the schedules in closed form."""

import pytest

from lorapipe.planner.simulation import fullest_moments, simulate


@pytest.mark.parametrize(("stages", "count"), [(1, 3), (2, 1), (2, 16), (4, 2), (4, 9), (8, 32)])
def test_even_stages_wait_for_the_pipeline_to_fill_and_drain(stages, count):
    result = simulate("1f1b", [1.0] * stages, [2.0] * stages, count)
    assert result.step_seconds == 3 * (count + stages - 1)
    assert result.idle_shares == pytest.approx([(stages - 1) / (count + stages - 1)] * stages)


@pytest.mark.parametrize(("stages", "count"), [(1, 2), (2, 4), (2, 16), (3, 7), (4, 16), (8, 32)])
def test_dualpipev_waits_three_of_its_half_passes_a_stage_where_1f1b_waits_four(stages, count):
    result = simulate("dualpipev", [1.0] * 2 * stages, [1.0] * 2 * stages, count)
    assert result.step_seconds == 4 * count + 3 * (stages - 1)


def test_the_slowest_stage_sets_the_pace():
    result = simulate("1f1b", [1.0, 2.0], [1.0, 2.0], 10)
    assert result.step_seconds == 1 + 40 + 1
    assert result.idle_shares == pytest.approx([22 / 42, 2 / 42])


def test_sizes_scale_the_passes_and_the_messages():
    assert simulate("1f1b", [1.0, 1.0], [2.0, 2.0], [3.0], transfer_seconds=0.5).step_seconds == 3 * (6 + 1)


@pytest.mark.parametrize(("stages", "count"), [(1, 5), (4, 1), (4, 3), (4, 100)])
def test_what_a_stage_holds_under_1f1b(stages, count):
    for stage in range(stages):
        held = 1 + max(moment.waiting[0] for moment in fullest_moments("1f1b", stages, stage, count))
        assert held == min(stages - stage, count)


@pytest.mark.parametrize("stages", [2, 4])
def test_what_a_stage_holds_under_dualpipev(stages):
    for stage in range(stages):
        assert 1 + max(sum(m.waiting) for m in fullest_moments("dualpipev", stages, stage, 64)) == 2 * stages + 1
