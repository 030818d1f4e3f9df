"""A layer of Transformers' cache that grows in place, and what any layer's cache costs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, LinearAttentionCacheLayerMixin

from lorapipe.core.transfer import to_device
from lorapipe.models.wiring.calls import leaves

HEADROOM = 64
"""The tokens that a cache has room for before it is copied to a larger one."""


class GrowingLayer(DynamicLayer):
    """Transformers' own layer copies all keys and values for each new token, which can take as long as the matmuls.

    It serves lorapipe's attention, which picks a window's keys itself. Older ones are dropped with each copy.
    """

    def __init__(self, window: int | None) -> None:
        super().__init__()
        self.window, self.is_sliding = window, window is not None
        self._buffers: list[Tensor] = []  # Of keys and of values: [rows, heads, capacity, size].
        self._held = self._seen = 0

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        count = key_states.shape[2]
        if not self._buffers:
            self.fill([key_states, value_states], slice(None), len(key_states))
            return key_states, value_states
        if self._held + count > self._buffers[0].shape[2]:
            self._buffers = [self._with_room(self._recent(each[:, :, : self._held]), count) for each in self._buffers]
            self._held = min(self._held, self.window or self._held)
        for buffer, states in zip(self._buffers, (key_states, value_states), strict=True):
            buffer[:, :, self._held : self._held + count] = states
        self._held, self._seen = self._held + count, self._seen + count
        self._show()
        return self.keys, self.values

    def fill(self, states: list[Tensor], rows: slice, row_count: int) -> None:
        """Set the prompts' keys and values for some of the rows."""
        self._seen, states = states[0].shape[2], [self._recent(each) for each in states]
        self._held = states[0].shape[2]
        self._buffers = self._buffers or [
            each.new_empty(row_count, each.shape[1], self._held + HEADROOM, each.shape[3]) for each in states
        ]
        for buffer, each in zip(self._buffers, states, strict=True):
            buffer[rows, :, : self._held] = each
        self._show()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """The indices are on the host. When rows leave, only those that move are copied."""
        if not self._buffers:
            return
        device, count = self._buffers[0].device, len(beam_idx)
        if count > len(self._buffers[0]):
            self._buffers = [buffer[to_device(beam_idx, device)] for buffer in self._buffers]
        else:
            (moved,) = (beam_idx != torch.arange(count)).nonzero(as_tuple=True)
            targets, sources = to_device(moved, device), to_device(beam_idx[moved], device)
            for buffer in self._buffers:
                buffer[targets] = buffer[sources]
            self._buffers = [buffer[:count] for buffer in self._buffers]
        self._show()

    def get_seq_length(self) -> int:
        return self._seen

    def _recent(self, states: Tensor) -> Tensor:
        return states[:, :, -self.window :] if self.window else states

    def _show(self) -> None:
        self.keys, self.values = (buffer[:, :, : self._held] for buffer in self._buffers)
        self.is_initialized, self.device = True, self.keys.device

    @staticmethod
    def _with_room(states: Tensor, count: int) -> Tensor:
        return torch.nn.functional.pad(states, (0, 0, 0, max(count, HEADROOM)))


def is_empty(layer: Any) -> bool:
    return isinstance(layer, CacheLayerMixin | LinearAttentionCacheLayerMixin) and not layer.get_seq_length()


def count_tokens(layer: Any, shape: torch.Size) -> None:
    """Give the cache of another stage's layer one number a token. A model sizes its masks by its first layers'."""
    rows, tokens = shape
    if isinstance(layer, CacheLayerMixin):
        layer.update(*torch.zeros(2, rows, 1, tokens, 1))
    if isinstance(layer, LinearAttentionCacheLayerMixin):
        for state in range(layer.number_of_states):
            layer.update_conv_state(torch.zeros(rows, 1, tokens), state, conv_kernel_size=1)


@dataclass(frozen=True)
class CacheSize:
    """Of one decoder layer, for one row."""

    state_bytes: int = 0
    token_elements: float = 0
    """For each token, in the model's dtype."""
    window: int | None = None

    @classmethod
    def of(cls, layer: Any, rows: int, tokens: int) -> "CacheSize":
        state_bytes, token_elements = 0, 0.0
        for (name, *_), tensor in leaves(vars(layer)).items():
            if name in ("keys", "values") and tensor.ndim == 4:
                token_elements += tensor.shape[1] * tensor.shape[3]
            elif name == "compressed_states":
                token_elements += tensor.numel() / rows / tokens
            elif name != "_buffers":
                state_bytes += tensor.nbytes // rows
        window = getattr(layer, "window", None) or getattr(layer, "sliding_window", None)
        return cls(state_bytes, token_elements, None if hasattr(layer, "compressed_states") else window)

    def bytes(self, tokens: int, dtype: torch.dtype) -> float:
        held = min(tokens, self.window or tokens) + HEADROOM
        return self.state_bytes + self.token_elements * held * dtype.itemsize
