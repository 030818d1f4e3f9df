"""Frozen look-up tables that stay in host memory. A look-up is all that they do, so only its rows travel."""

from typing import Any

import torch
from torch import Tensor, nn

from lorapipe.core.transfer import to_device

LARGE_TABLE_ROWS = 2**16


def is_large_table(module: nn.Module, vocab_size: int) -> bool:
    return isinstance(module, nn.Embedding) and module.num_embeddings >= min(vocab_size, LARGE_TABLE_ROWS)


class HostTable(nn.Module):
    known_ids: tuple[Tensor, Tensor] | None = None
    """A view may know the batch's ids on the device and on the host, which spares it a wait for the device."""

    def __init__(self, embedding: Any) -> None:
        super().__init__()
        # Neither a submodule nor a parameter, because DeepSpeed moves all of those to the device.
        self._look_up, self._weights = embedding.__call__, tuple(embedding.parameters())

    @property
    def table(self) -> Tensor:
        return self._weights[0]

    @property
    def weight(self) -> Tensor:
        """Models ask it for their dtype; and take the meta device to mean that the table is offloaded."""
        return torch.empty_like(self.table, device="meta")

    def forward(self, ids: Tensor) -> Tensor:
        is_known = self.known_ids is not None and ids is self.known_ids[0]
        on_host = self.known_ids[1] if self.known_ids and is_known else ids
        return to_device(self._look_up(on_host.to(self.table.device)), ids.device)
