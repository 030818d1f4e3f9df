"""The tensors that pass between a model's layers: who makes each, who reads it, and its shape.

Layers are numbered as in the pipeline here: the embedding is 0, and the head follows the last decoder layer.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from lorapipe.models.wiring.calls import Path, with_leaves

Axis = Literal["rows", "tokens", "flat", "selected"]
"""`flat` is rows times tokens. `selected` is the keys that sparse attention picks: the tokens, up to a limit."""


@dataclass(frozen=True)
class Slot:
    source: int
    last_reader: int
    axes: tuple[int | Axis, ...]
    dtype_name: str | None
    """None where it is the model's."""
    limit: int = 0
    """Of the `selected` axis."""

    def shape(self, rows: int, tokens: int) -> tuple[int, ...]:
        sizes = {"rows": rows, "tokens": tokens, "flat": rows * tokens, "selected": min(tokens, self.limit)}
        return tuple(axis if isinstance(axis, int) else sizes[axis] for axis in self.axes)

    def dtype(self, model_dtype: torch.dtype) -> torch.dtype:
        return getattr(torch, self.dtype_name) if self.dtype_name else model_dtype

    def sent_as(self, model_dtype: torch.dtype) -> torch.dtype:
        """DeepSpeed wants a gradient for all that it sends, so indices and flags travel as float32."""
        dtype = self.dtype(model_dtype)
        return dtype if dtype.is_floating_point else torch.float32

    def at_tokens(self, tensor: Tensor, indices: Tensor) -> Tensor:
        """The tokens at these flat indices, each as a row of its own."""
        axes = self.axes.index("rows"), self.axes.index("tokens")
        return tensor.movedim(axes, (0, 1)).flatten(0, 1).index_select(0, indices)[:, None].movedim((0, 1), axes)


class Port(NamedTuple):
    path: Path
    slot: int


@dataclass(frozen=True)
class LayerWiring:
    reads: tuple[Port, ...]
    """Among its arguments. All other arguments depend on the batch alone."""
    writes: tuple[Port, ...]
    """What it leaves in a mapping among its arguments, as Gemma 4 does with keys and values for later layers."""
    returns: tuple[Port, ...]
    result_length: int | None
    """If it returns a tuple."""
    overwrites_inputs: bool
    outputs: tuple[Path, ...] = ()
    """Of all tensors that it returned or wrote when it was traced, whether or not they are read."""

    def result(self, tensors: Mapping[int, Tensor]) -> Any:
        """What the layer would have returned, with None for whatever nobody reads."""
        empty = None if self.result_length is None else (None,) * self.result_length
        return with_leaves(empty, {path: tensors[slot] for path, slot in self.returns})


@dataclass(frozen=True)
class Wiring:
    slots: tuple[Slot, ...]
    layers: tuple[LayerWiring, ...]
    """The decoder layers'."""
    embedding_parts: tuple[str, ...]
    """The skeleton's parts that the decoder uses before its layers."""
    final_parts: tuple[str, ...]
    """Those that it uses after them."""
    head_parts: tuple[str, ...]
    """Those that make logits of the decoder's output."""

    @property
    def parts(self) -> set[str]:
        return {*self.embedding_parts, *self.final_parts, *self.head_parts}

    def entering(self, index: int) -> tuple[int, ...]:
        """The slots that a pipeline layer is handed, newest first, so that the hidden states lead."""
        alive = [number for number, slot in enumerate(self.slots) if slot.source < index <= slot.last_reader]
        return tuple(sorted(alive, key=lambda number: -self.slots[number].source))
