"""The GPUs that a plan is made for, and the speeds that it assumes of them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from lorapipe.config import Config
from lorapipe.errors import UserError

GIB = 2**30
FRAGMENTATION = 0.03
"""The share of a GPU that the allocator is taken to lose between tensors."""
RUNTIME_BYTES, RUNTIME_SHARE = GIB, 0.1
"""The driver, NCCL and the kernels' own scratch space are taken to need the smaller of these."""


@dataclass(frozen=True)
class Speeds:
    """Round numbers for one class of device. The split and the choice of a layout rest only on their ratios."""

    operations: float
    """A second, in matmuls."""
    memory: float
    """Bytes a second, in all other kernels."""
    link: float
    """Bytes a second, to another rank or to the host."""
    kernel_seconds: float
    """The least that a kernel takes."""


HALF_PRECISION_GPU = Speeds(operations=120e12, memory=800e9, link=10e9, kernel_seconds=10e-6)
FULL_PRECISION_GPU = replace(HALF_PRECISION_GPU, operations=30e12)
CPU_CORE = Speeds(operations=70e9, memory=10e9, link=1e9, kernel_seconds=10e-6)


@dataclass(frozen=True)
class Device:
    """One rank's device. On a CPU, its share of the machine."""

    memory: float
    is_gpu: bool = True
    has_flash: bool = True

    @classmethod
    def of(cls, device: torch.device, ranks_on_machine: int = 1) -> "Device":
        if device.type != "cuda":
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            return cls(memory / ranks_on_machine, is_gpu=False, has_flash=False)
        properties = torch.cuda.get_device_properties(device)
        return cls(properties.total_memory, has_flash=properties.major >= 8)

    @property
    def room(self) -> float:
        """What is left for tensors."""
        return (1 - FRAGMENTATION) * self.memory - min(RUNTIME_BYTES, RUNTIME_SHARE * self.memory)


@dataclass(frozen=True)
class Hardware:
    devices: tuple[Device, ...]
    """In rank order."""

    @classmethod
    def configured(cls, devices: Sequence[Device], config: Config) -> "Hardware":
        """With `gpu_memory_gib` in place of the GPUs' own memory."""
        sizes = config.gpu_memory_gib
        if sizes is None:
            return cls(tuple(devices))
        sizes = sizes if isinstance(sizes, tuple) else (sizes,) * len(devices)
        if len(sizes) != len(devices):
            raise UserError(
                f"gpu_memory_gib has {len(sizes)} entries, but the run has {len(devices)} "
                f"rank{'s' * (len(devices) > 1)}. Give one for each rank, or one number for all."
            )
        return cls(tuple(replace(device, memory=size * GIB) for device, size in zip(devices, sizes, strict=True)))

    @property
    def is_gpu(self) -> bool:
        return self.devices[0].is_gpu

    @property
    def has_flash(self) -> bool:
        return all(device.has_flash for device in self.devices)

    def speeds(self, dtype: torch.dtype) -> Speeds:
        if not self.is_gpu:
            return CPU_CORE
        return FULL_PRECISION_GPU if dtype == torch.float32 else HALF_PRECISION_GPU

    def stages_of_ranks(self, stages: int, column_major: bool) -> list[int]:
        replicas = len(self.devices) // stages
        return [rank % stages if column_major else rank // replicas for rank in range(len(self.devices))]

    def smallest_devices(self, stages: int, column_major: bool) -> list[Device]:
        """For each stage, the smallest of the GPUs that its replicas are on."""
        by_stage: list[list[Device]] = [[] for _ in range(stages)]
        for stage, device in zip(self.stages_of_ranks(stages, column_major), self.devices, strict=True):
            by_stage[stage].append(device)
        return [min(devices, key=lambda device: device.memory) for devices in by_stage]
