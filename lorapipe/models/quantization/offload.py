"""Frozen weights that live in host memory, and visit the device one layer at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lorapipe.models.quantization.frozen import FrozenWeight, Move
from lorapipe.models.quantization.pinned import host_tensors_like


class Prefetcher:
    """Holds one layer's weights on the device. They are copied on a side stream while that layer's attention runs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # The CPU's streams do nothing, which keeps this one path for all devices.
        self._streams = torch.cuda if device.type == "cuda" else torch.cpu
        self._side_stream = self._streams.Stream()
        self._resident: dict[HostWeight, FrozenWeight] = {}

    def keep_on_host(self, weight: FrozenWeight) -> "HostWeight":
        tensors = weight.tensors
        if any(tensor.is_meta for tensor in tensors):
            return HostWeight(weight, self)
        places = iter(host_tensors_like(tensors, pinned=self._device.type == "cuda"))
        return HostWeight(weight.moved(lambda tensor: next(places).copy_(tensor)), self)

    def prefetch(self, weights: Sequence["HostWeight"]) -> None:
        if not weights or weights[0] in self._resident:
            return
        # The old copies may still be on their way, and their memory is about to be handed out again.
        self._wait_for_copies()
        self._resident = {}
        self._resident = {weight: weight.stored.moved(self._start_copy) for weight in weights}

    def fetch(self, weight: "HostWeight") -> FrozenWeight:
        on_device = self._resident.get(weight) or weight.stored.moved(self._start_copy)
        self._wait_for_copies()
        return on_device

    def _start_copy(self, tensor: Tensor) -> Tensor:
        # Allocated on the main stream, which is where it is used and freed.
        destination = torch.empty_like(tensor, device=self._device)
        self._side_stream.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._side_stream):
            return destination.copy_(tensor, non_blocking=True)

    def _wait_for_copies(self) -> None:
        self._streams.current_stream().wait_stream(self._side_stream)


class HostWeight(FrozenWeight):
    def __init__(self, stored: FrozenWeight, prefetcher: Prefetcher) -> None:
        self.stored = stored
        self._prefetcher = prefetcher

    @property
    def shape(self) -> torch.Size:
        return self.stored.shape

    def dequantize(self) -> Tensor:
        return self.on_device().dequantize()

    def on_device(self) -> FrozenWeight:
        return self._prefetcher.fetch(self)

    def moved(self, move: Move) -> FrozenWeight:
        return self.stored.moved(move)

    def multiply(self, inputs: Tensor, out: Tensor) -> None:
        self.on_device().multiply(inputs, out)
