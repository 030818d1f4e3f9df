import pytest
import torch

from lorapipe.core.transfer import to_device


def test_a_tensor_that_is_already_there_is_not_copied():
    tensor = torch.arange(6)
    assert to_device(tensor, torch.device("cpu")) is tensor


def test_the_meta_device_gets_the_shape_and_dtype():
    sent = to_device(torch.arange(6).view(2, 3), torch.device("meta"))
    assert (sent.device.type, sent.shape, sent.dtype) == ("meta", (2, 3), torch.int64)


@pytest.mark.gpu
def test_a_gpu_gets_the_values_from_the_time_of_the_call():
    tensor = torch.arange(2**20).view(2, -1).T
    expected, sent = tensor.clone(), to_device(tensor, torch.device("cuda:0"))
    tensor.zero_()
    assert torch.equal(sent.cpu(), expected)
