import pytest
import torch
from torch import nn

from lorapipe.engine.optim.optimizers import make_optimizer, read_state, write_state
from tests.support.in_process import DEVICES, make_config

TYPES = ["adamw", "adamw_kahan", "adamw8bit", "paged_adamw", "paged_adamw8bit"]


def optimizer_for(parameters, **table):
    return make_optimizer(parameters, make_config(optimizer={"lr": 1e-2, **table}))


def take_steps(optimizer, parameter, seeds):
    for seed in seeds:
        parameter.grad = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(seed)).to(parameter)
        optimizer.step()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", TYPES)
def test_each_optimizer_is_adamw_and_its_state_carries_over(kind, device):
    # Large enough for bitsandbytes to quantize its state, and to page it.
    ours, stock = (nn.Parameter(torch.ones(400, 256, device=device)) for _ in range(2))
    first = optimizer_for({"weight": ours}, type=kind)
    take_steps(first, ours, range(3))
    restored = nn.Parameter(ours.detach().clone())
    second = optimizer_for({"weight": restored}, type=kind)
    write_state(second, restored, read_state(first, ours))
    take_steps(first, ours, range(3, 6))
    take_steps(second, restored, range(3, 6))
    assert torch.equal(restored, ours)

    take_steps(torch.optim.AdamW([stock], lr=1e-2, betas=(0.9, 0.99), eps=1e-6), stock, range(6))
    assert (ours - stock).norm() / (stock - 1).norm() < (0.05 if "8bit" in kind else 1e-4)


@pytest.mark.parametrize(("kahan_sum", "expected"), [(True, 0.99), (False, 1.0)])
def test_kahan_summation_keeps_updates_that_bfloat16_rounds_away(kahan_sum, expected):
    weight = nn.Parameter(torch.ones(2, 2, dtype=torch.bfloat16))
    optimizer = optimizer_for({"weight": weight}, type="adamw_kahan", lr=1e-4, weight_decay=0, kahan_sum=kahan_sum)
    for _ in range(100):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    assert weight[0, 0].item() == pytest.approx(expected, abs=0.003)


def test_norms_and_biases_do_not_decay():
    shapes = {"q_proj.weight": (2, 2), "q_proj.bias": (2,), "q_norm.weight": (2, 2), "experts.down_proj_bias": (2, 2)}
    parameters = {name: nn.Parameter(torch.ones(shape)) for name, shape in shapes.items()}
    for parameter in parameters.values():
        parameter.grad = torch.zeros_like(parameter)
    optimizer_for(parameters, weight_decay=1.0).step()
    assert [name for name, parameter in parameters.items() if (parameter != 1).any()] == ["q_proj.weight"]
