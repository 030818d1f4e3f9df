import pytest
import torch
from transformers import get_scheduler

from lorapipe.engine import LrSchedule
from tests.support.in_process import make_config


def rates(total=20, per_epoch=10, **keys):
    rate = LrSchedule(make_config(**{"optimizer": {"lr": 1.0}, **keys}), total, per_epoch)
    return [rate.at(step) for step in range(1, total + 1)]


@pytest.mark.parametrize(
    ("name", "keys", "stock_name", "stock_settings"),
    [
        ("constant_with_warmup", {}, None, {}),
        ("linear", {}, None, {}),
        ("cosine", {}, None, {}),
        ("cosine", {"optimizer": {"lr": 1.0, "lr_min": 0.1}}, "cosine_with_min_lr", {"min_lr": 0.1}),
        ("polynomial", {"lr_polynomial_power": 2}, None, {"power": 2, "lr_end": 0}),
        ("cosine_with_restarts", {"lr_decay_steps": 8}, None, {"num_cycles": 2}),
        ("wsd", {"lr_decay_steps": 5}, "warmup_stable_decay", {"num_decay_steps": 5}),
    ],
)
def test_after_the_warm_up_the_schedules_are_transformers(name, keys, stock_name, stock_settings):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    stock = get_scheduler(stock_name or name, optimizer, 4, 20, stock_settings).lr_lambdas[0]
    assert rates(lr_scheduler=name, warmup_steps=4, **keys) == pytest.approx(
        [0.25, 0.5, 0.75, 1, *map(stock, range(4, 20))]
    )


def test_stairs():
    assert rates(5, lr_scheduler="step", lr_decay_steps=2, lr_step_factor=0.5) == [1, 1, 0.5, 0.5, 0.25]


@pytest.mark.parametrize("keys", [{"warmup_steps": 0.4}, {"warmup_ratio": 0.2}, {"warmup_steps": 4}])
def test_the_warm_up_as_a_share_of_an_epoch_or_of_the_run(keys):
    assert rates(**keys)[:5] == [0.25, 0.5, 0.75, 1, 1]


def test_a_forced_rate_overrides_the_schedule():
    assert set(rates(lr_scheduler="cosine", warmup_steps=4, force_constant_lr=0.3)) == {0.3}
