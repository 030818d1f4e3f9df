"""The plan counts memory the way that the driver, torch and bitsandbytes hand it out."""

from dataclasses import replace

import bitsandbytes as bnb
import pytest
import torch

from lorapipe.core.capabilities import GEFORCE, H100, Capabilities
from lorapipe.engine.optim.optimizers import make_optimizer
from lorapipe.errors import LorapipeError
from lorapipe.planner import Device, Hardware
from lorapipe.planner.hardware import GIB
from lorapipe.planner.report import shortfall
from tests.planner.conftest import WIDE
from tests.planner.models import save_shape
from tests.support.in_process import make_config

TURING = Capabilities(is_gpu=True)


@pytest.fixture
def gpu_with(monkeypatch):
    def gpu_with(free, total=24, own_tensors=0):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (int(free * GIB), total * GIB))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: own_tensors * GIB)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 9))
        return Device.of(torch.device("cuda:0"))

    return gpu_with


def test_what_other_programs_hold_is_left_out_and_our_own_is_not(gpu_with):
    assert gpu_with(free=23.6).memory == gpu_with(free=21.6, own_tensors=2).memory == 24 * GIB
    assert gpu_with(free=20.5).memory == 21 * GIB
    assert gpu_with(free=20.45) == gpu_with(free=20.55)  # The same plan is then found in the cache.


def test_a_run_that_fits_only_an_idle_gpu_is_told_of_the_other_programs(gpu_with, planner_for, wide):
    planner, config = planner_for([32], wide, activation_checkpointing=True)
    assert planner.plan(config).fits
    planner.hardware = Hardware((gpu_with(free=23.5, total=32),))
    plan = planner.plan(config)
    assert not plan.fits
    assert "Other programs hold another 8.00 GiB" in shortfall(plan)


def test_a_gpu_too_full_to_be_asked_gets_a_plain_message(monkeypatch):
    def refuse(_):
        raise RuntimeError("CUDA error: out of memory\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1")

    monkeypatch.setattr(torch.cuda, "mem_get_info", refuse)
    with pytest.raises(LorapipeError, match=r"GPU 1 cannot be used: CUDA error: out of memory\. See"):
        Device.of(torch.device("cuda:1"))


def test_gpu_memory_gib_replaces_what_is_free():
    busy = Device(4 * GIB, TURING, used_by_others=12 * GIB)
    assert Hardware.configured([busy], make_config(gpu_memory_gib=15)).devices == (Device(15 * GIB, TURING),)


def test_the_oldest_gpu_decides_for_all():
    mixed = Hardware((Device(GIB, H100), Device(GIB, TURING)))
    assert (mixed.capabilities.default_dtype, mixed.capabilities.has_flash, mixed.is_gpu) == ("float16", False, True)
    assert mixed.speeds(torch.bfloat16) == mixed.speeds(torch.float32) != mixed.speeds(torch.float16)
    assert replace(mixed, devices=(Device(GIB),)).capabilities == GEFORCE


@pytest.mark.parametrize(
    ("lengths", "blocks_mib"), [([512] * 4, 8), ([520] * 4, 16), ([520, 500, 400, 100], 16 + 8 + 2)], ids=str
)
def test_inputs_on_the_host_take_a_block_of_each_power_of_two(lengths, blocks_mib, planner_for, wide):
    """A token's hidden state has 16 KiB."""
    planner, config = planner_for([80], wide, lengths=lengths, activation_checkpointing="cpu")
    on_the_gpu = config.model_copy(update={"activation_checkpointing": True})
    added = planner.plan(config).host_bytes - planner.plan(on_the_gpu).host_bytes
    assert added == WIDE["num_hidden_layers"] * blocks_mib * 2**20


@pytest.mark.parametrize(
    "keys", [{"lora_rank": 4}, {"lora_rank": 16}, {"lora_rank": 4, "modules_to_save": ["lm_head"]}], ids=str
)
def test_a_paged_optimizer_leaves_on_the_gpu_what_bitsandbytes_does(keys, planner_for, tmp_path, monkeypatch):
    model = save_shape(tmp_path / "model", **WIDE | {"num_hidden_layers": 2})
    planner, config = planner_for([80], model, optimizer={"type": "paged_adamw"}, **keys)
    plan = planner.plan(config)

    monkeypatch.setattr(bnb.functional, "get_paged", lambda *_, **__: torch.empty(0))
    monkeypatch.setattr(bnb.functional, "fill", lambda *_: None)
    parameters = plan.costs.dry.model.trainable_parameters()
    optimizer = make_optimizer(parameters, config)
    unpaged = sum(2 * optimizer.get_state_buffer(parameter).nbytes for parameter in parameters.values())
    assert plan.loads[0].memory.optimizer == unpaged > 0
