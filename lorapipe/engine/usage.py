"""How busy and how full this rank's device is."""

import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class BusyClock:
    """Adds up stretches of work. On a GPU it reads the stream's own times, so that the host never waits for it."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._stretches: list[tuple[Any, Any]] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        start = self._now()
        yield
        self._stretches.append((start, self._now()))

    def reset(self) -> None:
        self._stretches.clear()

    def seconds(self) -> float:
        if self._on_gpu:
            torch.cuda.synchronize()
            return sum(start.elapsed_time(end) for start, end in self._stretches) / 1000
        return sum(end - start for start, end in self._stretches)

    def _now(self) -> Any:
        if self._on_gpu:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            return event
        return time.perf_counter()


def peak_memory_bytes(device: torch.device) -> int:
    """Of tensors on a GPU, and of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
