"""Offloaded weights take no more page-locked memory than they need."""

import mmap
from types import SimpleNamespace

import psutil
import pytest
import torch

from lorapipe.models.quantization.pinned import host_tensors_like


def originals():
    return [torch.randn(33, 1000).T, torch.arange(7, dtype=torch.uint8), torch.tensor(0.5), torch.randn(3, 5).half()]


@pytest.fixture
def locked(monkeypatch):
    """The sizes that the driver has locked, by their addresses."""
    ranges = {}
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: ranges.update({address: size}) or 0,
        cudaHostUnregister=ranges.pop,
        cudaError=SimpleNamespace(success=0),
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "_cudart", runtime)
    return ranges


@pytest.mark.parametrize("pinned", [False, True])
def test_carved_tensors_keep_their_forms_and_do_not_overlap(pinned, locked):
    tensors = originals()
    copies = [place.copy_(t) for place, t in zip(host_tensors_like(tensors, pinned=pinned), tensors, strict=True)]
    torch.testing.assert_close(copies, tensors, rtol=0, atol=0, check_stride=True)
    assert len(locked) == pinned
    assert copies[0].untyped_storage().nbytes() == sum(tensor.nbytes for tensor in tensors)


def test_whole_pages_are_locked_for_as_long_as_a_tensor_lives(locked):
    tensors = host_tensors_like(originals(), pinned=True)
    ((address, size),) = locked.items()
    assert address % mmap.PAGESIZE == size % mmap.PAGESIZE == 0
    assert all(address <= t.data_ptr() and t.data_ptr() + t.nbytes <= address + size for t in tensors)
    assert size < sum(t.nbytes for t in tensors) + mmap.PAGESIZE
    del tensors[1:]
    assert locked
    del tensors
    assert not locked


@pytest.mark.gpu
def test_a_block_just_over_a_power_of_two_is_pinned_and_not_doubled():
    weight = torch.randn(2**26 + 2**20, device="cuda:0")
    before = psutil.Process().memory_info().rss
    (on_host,) = host_tensors_like([weight], pinned=True)
    on_host.copy_(weight)
    assert on_host.is_pinned()
    assert psutil.Process().memory_info().rss - before < 1.2 * weight.nbytes
    assert torch.equal(on_host.to("cuda:0", non_blocking=True), weight)
