"""The GPUs that a plan is made for, and the speeds that it assumes of them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from lorapipe.config import Config
from lorapipe.core.capabilities import CPU, GEFORCE, Capabilities
from lorapipe.distributed.ranks import Ranks
from lorapipe.errors import LorapipeError, UserError, first_line

GIB = 2**30
FRAGMENTATION = 0.03
"""The share of a GPU that the allocator is taken to lose between tensors."""
RUNTIME_BYTES, RUNTIME_SHARE = GIB, 0.1
"""The driver, NCCL and the kernels' own scratch space are taken to need the smaller of these."""
CONTEXT_BYTES = GIB // 2
"""The part of that which this process has taken by the time that it can ask what is free."""
IN_USE_STEP = GIB // 4
"""What other programs hold is rounded to this, so that a desktop's small changes do not make a new plan."""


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
    """Without what other programs hold."""
    capabilities: Capabilities = GEFORCE
    used_by_others: float = 0

    @classmethod
    def of(cls, device: torch.device, ranks_on_machine: int = 1) -> "Device":
        if device.type != "cuda":
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            return cls(memory / ranks_on_machine, CPU)
        try:
            free, total = torch.cuda.mem_get_info(device)
        except RuntimeError as error:  # Asking takes a CUDA context, which a full or reserved GPU refuses.
            reason = first_line(error)
            raise LorapipeError(
                f"GPU {device.index} cannot be used: {reason}. See in `nvidia-smi` whether another program holds it. "
                "`lorapipe plan --gpus` needs no GPU."
            ) from error
        own = torch.cuda.memory_reserved(device) + CONTEXT_BYTES
        used_by_others = max(0, round((total - free - own) / IN_USE_STEP)) * IN_USE_STEP
        return cls(total - used_by_others, Capabilities.of(device), used_by_others)

    @property
    def is_gpu(self) -> bool:
        return self.capabilities.is_gpu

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
        """With `gpu_memory_gib` in place of the GPUs' free memory."""
        sizes = config.gpu_memory_gib
        if sizes is None:
            return cls(tuple(devices))
        sizes = sizes if isinstance(sizes, tuple) else (sizes,) * len(devices)
        if len(sizes) != len(devices):
            raise UserError(
                f"gpu_memory_gib has {len(sizes)} entries, but the run has {len(devices)} "
                f"rank{'s' * (len(devices) > 1)}. Give one for each rank, or one number for all."
            )
        return cls(tuple(Device(size * GIB, device.capabilities) for device, size in zip(devices, sizes, strict=True)))

    @classmethod
    def of_ranks(cls, config: Config, device: torch.device, ranks: Ranks) -> "Hardware":
        """Collective. Call it while this process holds next to nothing on its GPU."""
        ranks_on_machine = 1 + max(ranks.gather(ranks.local_rank))
        return cls.configured(ranks.gather(Device.of(device, ranks_on_machine)), config)

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities.common_to(device.capabilities for device in self.devices)

    @property
    def is_gpu(self) -> bool:
        return self.devices[0].is_gpu

    def speeds(self, dtype: torch.dtype) -> Speeds:
        if not self.is_gpu:
            return CPU_CORE
        is_slow = dtype == torch.float32 or self.capabilities.emulates(dtype)
        return FULL_PRECISION_GPU if is_slow else HALF_PRECISION_GPU

    def stages_of_ranks(self, stages: int, column_major: bool) -> list[int]:
        replicas = len(self.devices) // stages
        return [rank % stages if column_major else rank // replicas for rank in range(len(self.devices))]

    def smallest_devices(self, stages: int, column_major: bool) -> list[Device]:
        """For each stage, the smallest of the GPUs that its replicas are on."""
        by_stage: list[list[Device]] = [[] for _ in range(stages)]
        for stage, device in zip(self.stages_of_ranks(stages, column_major), self.devices, strict=True):
            by_stage[stage].append(device)
        return [min(devices, key=lambda device: device.memory) for devices in by_stage]
