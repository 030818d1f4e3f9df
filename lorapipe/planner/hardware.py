"""The cards that a plan is made for, and the speeds that it assumes of them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from lorapipe.config import Config
from lorapipe.errors import UserError

GIB = 2**30
FRAGMENTATION = 0.03
"""The share of a card that the allocator is taken to lose between tensors."""
RUNTIME_BYTES, RUNTIME_SHARE = GIB, 0.1
"""The driver, NCCL and the kernels' own scratch space are taken to need the smaller of these."""


@dataclass(frozen=True)
class Speeds:
    """Round figures for one class of device. The split and the choice of a layout rest only on their ratios."""

    operations: float
    """A second, in matrix products."""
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
class Card:
    """One rank's device. On a CPU, its share of the machine."""

    memory: float
    is_gpu: bool = True
    has_flash: bool = True

    @classmethod
    def of(cls, device: torch.device, ranks_on_machine: int = 1) -> "Card":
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
    cards: tuple[Card, ...]
    """In rank order."""

    @classmethod
    def configured(cls, cards: Sequence[Card], config: Config) -> "Hardware":
        """With `gpu_memory_gib` in place of the cards' own memory."""
        sizes = config.gpu_memory_gib
        if sizes is None:
            return cls(tuple(cards))
        sizes = sizes if isinstance(sizes, tuple) else (sizes,) * len(cards)
        if len(sizes) != len(cards):
            raise UserError(
                f"gpu_memory_gib has {len(sizes)} entries, but the run has {len(cards)} rank{'s' * (len(cards) > 1)}. "
                "Give one for each rank, or one number for all."
            )
        return cls(tuple(replace(card, memory=size * GIB) for card, size in zip(cards, sizes, strict=True)))

    @property
    def is_gpu(self) -> bool:
        return self.cards[0].is_gpu

    @property
    def has_flash(self) -> bool:
        return all(card.has_flash for card in self.cards)

    def speeds(self, dtype: torch.dtype) -> Speeds:
        if not self.is_gpu:
            return CPU_CORE
        return FULL_PRECISION_GPU if dtype == torch.float32 else HALF_PRECISION_GPU

    def stages_of_ranks(self, stages: int, column_major: bool) -> list[int]:
        replicas = len(self.cards) // stages
        return [rank % stages if column_major else rank // replicas for rank in range(len(self.cards))]

    def smallest_cards(self, stages: int, column_major: bool) -> list[Card]:
        """For each stage, the smallest of the cards that its replicas are on."""
        by_stage: list[list[Card]] = [[] for _ in range(stages)]
        for stage, card in zip(self.stages_of_ranks(stages, column_major), self.cards, strict=True):
            by_stage[stage].append(card)
        return [min(cards, key=lambda card: card.memory) for cards in by_stage]
