import math

import pytest
import torch

from lorapipe.trainer.metrics import HISTOGRAM_BINS, histogram
from tests.support.in_process import DEVICES

NOT_FINITE = [math.nan, math.inf, -math.inf]


@pytest.mark.parametrize("device", DEVICES)
def test_the_bins_are_torchs_own_for_the_finite_values(device):
    finite = torch.randn(5000, generator=torch.Generator().manual_seed(0)) * 3 - 20
    found = histogram(torch.cat([torch.tensor(NOT_FINITE), finite]).to(device))
    assert found.counts == torch.histc(finite, HISTOGRAM_BINS).tolist()
    assert found.edges == torch.linspace(finite.min().item(), finite.max().item(), HISTOGRAM_BINS + 1).tolist()


@pytest.mark.parametrize(("values", "low", "count"), [([-7.0] * 3, -7, 3), ([0.0], 0, 1), (NOT_FINITE, 0, 0)])
def test_values_without_a_range_still_get_rising_edges(values, low, count):
    found = histogram(torch.tensor(values))
    assert found.counts == [count] + [0] * (HISTOGRAM_BINS - 1)
    assert found.edges == sorted(set(found.edges))
    assert found.edges[0] == low
