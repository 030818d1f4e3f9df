from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from lorapipe.core import capabilities
from lorapipe.core.capabilities import CPU, GEFORCE, H100, Capabilities


@pytest.fixture
def gpu(monkeypatch):
    def gpu(capability, amd=None):
        monkeypatch.setattr(capabilities, "find_spec", lambda name: name)
        monkeypatch.setattr(torch.version, "hip", amd and "7.1")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(gcnArchName=amd))
        return Capabilities.of(torch.device("cuda:0"))

    return gpu


@pytest.mark.parametrize(
    ("capability", "amd", "expected"),
    [
        ((7, 5), None, "fused_sdpa"),
        ((8, 6), None, "bfloat16 flash triton fused_sdpa"),
        ((9, 0), "gfx906:sramecc+:xnack-", ""),
        ((10, 3), "gfx1030", ""),
        ((9, 0), "gfx90a:sramecc+:xnack-", "bfloat16 flash triton fused_sdpa"),
        ((9, 4), "gfx942:sramecc+:xnack-", "bfloat16 flash triton fused_sdpa"),
        ((11, 0), "gfx1102", "bfloat16 triton"),
        ((12, 0), "gfx1201", "bfloat16 flash triton fp8 fused_sdpa"),
    ],
)
def test_what_a_gpu_has(gpu, capability, amd, expected):
    found = gpu(capability, amd)
    assert [name.removeprefix("has_") for name, has in vars(found).items() if has] == ["is_gpu", *expected.split()]
    assert found.default_dtype == ("bfloat16" if "bfloat16" in expected else "float16")


def test_the_named_devices(gpu):
    assert [gpu((8, 9)), gpu((12, 0)), gpu((9, 0))] == [GEFORCE, GEFORCE, H100]
    assert Capabilities.of(torch.device("cpu")) == CPU
    assert CPU.default_dtype == "float32"


def test_different_gpus_take_what_all_have(gpu):
    turing = gpu((7, 5))
    assert Capabilities.common_to([H100, turing, GEFORCE]) == turing
    assert Capabilities.common_to([H100, GEFORCE]) == GEFORCE


def test_where_sdpa_is_quadratic(gpu):
    dtypes = torch.bfloat16, torch.float16, torch.float32
    assert list(map(gpu((7, 5)).fuses_sdpa, dtypes)) == [False, True, True]
    assert not any(map(gpu((10, 3), "gfx1030").fuses_sdpa, dtypes))
    assert all(device.fuses_sdpa(dtype) for device in (CPU, GEFORCE) for dtype in dtypes)


@pytest.mark.gpu
def test_this_gpu_has_fused_attention_in_its_default_dtype():
    found = Capabilities.of(torch.device("cuda:0"))
    dtype = getattr(torch, found.default_dtype)
    if not found.fuses_sdpa(dtype):
        pytest.skip("this GPU has no fused attention")
    ones = torch.ones(1, 2, 64, 64, dtype=dtype, device="cuda:0")
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION if found.has_flash else SDPBackend.EFFICIENT_ATTENTION):
        torch.testing.assert_close(F.scaled_dot_product_attention(ones, ones, ones, is_causal=True), ones)
