"""Finding a model's wiring, by watching its decoder run.

The decoder runs three times on one batch: whole, then with its layers left out, then with no weights at all. An
argument of a layer is thereby an earlier layer's result, or is made by the embedding, or depends on the batch alone.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lorapipe.core.dtypes import name_of_dtype
from lorapipe.models.skeleton import Part, Skeleton, UnsupportedModelError
from lorapipe.models.views import view
from lorapipe.models.wiring.calls import Call, Path, leaves
from lorapipe.models.wiring.slots import Axis, LayerWiring, Port, Slot, Wiring
from lorapipe.models.wiring.trunk import StandIn, Trunk

_SHAPES = ((2, 5), (3, 7))
"""Rows and tokens. An axis is known by how it changes from one to the other."""


def first_ordinary_id(vocab_size: int) -> int:
    """The lowest ids are often special."""
    return min(5, vocab_size // 2)


def sample_ids(skeleton: Skeleton, shape: tuple[int, int]) -> Tensor:
    """Tokens that differ where the vocabulary allows."""
    embedding: Any = skeleton.model.get_submodule(skeleton.embedding_name)
    size = len(embedding.weight)
    first = first_ordinary_id(size)
    return first + torch.arange(shape[0] * shape[1]).view(shape) % (size - first)


def trace_wiring(skeleton: Skeleton, run_layer: StandIn) -> Wiring:
    """The skeleton needs weights, and on the CPU."""
    first, second = (trace_shape(skeleton, run_layer, shape) for shape in _SHAPES)
    if first.layers != second.layers:
        raise UnsupportedModelError("what its layers pass to each other depends on the size of the batch")
    limit = getattr(skeleton.decoder.config, "index_topk", 0)
    slots = tuple(_for_any_shape(*pair, limit) for pair in zip(first.slots, second.slots, strict=True))
    wiring = replace(first, slots=slots)
    if not all({"rows", "tokens"} <= set(slots[number].axes) for number in wiring.entering(len(wiring.layers) + 1)):
        raise UnsupportedModelError("its last layer does not return one hidden state for each token")
    return wiring


def trace_shape(skeleton: Skeleton, run_layer: StandIn, shape: tuple[int, int] = _SHAPES[0]) -> Wiring:
    """The wiring for one shape of batch, with all axes as numbers."""
    trunk, parts = Trunk(skeleton, torch.device("cpu")), skeleton.parts()
    inputs = {"input_ids": sample_ids(skeleton, shape)}
    watch = _Watch(skeleton, run_layer)
    with watch:
        output = trunk.run(inputs, watch.parts, watch.call_layer)
    watch.finish(output.last_hidden_state)
    with watch:
        trunk.logits(watch.parts, lambda: watch.enter_head(output), *shape)

    wiring, count = watch.wiring(), skeleton.layer_count
    with torch.no_grad():
        with_embedding, without = (trunk.calls(wiring, inputs, each, count) for each in (parts, {}))
    for index, (seen, embedded, bare) in enumerate(zip(watch.unexplained, with_embedding, without, strict=True)):
        for path, tensor in seen.items():
            if _is_at(tensor, bare, path):
                continue
            if not _is_at(tensor, embedded, path):
                raise _changed_between_layers(index)
            watch.read_from_embedding(index, path, leaves(embedded)[path])
    return watch.wiring()


@dataclass(eq=False)
class _Value:
    """A tensor that may become a slot. Holding it keeps its address from being used again."""

    tensor: Tensor
    source: int
    version: int
    last_reader: int = 0


class _Watch(TorchFunctionMode):
    """Notes what each layer reads and makes, and when the parts outside the layers are used."""

    def __init__(self, skeleton: Skeleton, run_layer: StandIn) -> None:
        super().__init__()
        self._run_layer, self._count, self._dtype = run_layer, skeleton.layer_count, skeleton.model.dtype
        self._values: dict[Hashable, _Value] = {}
        self._reads: list[dict[Path, _Value]] = []
        self._made: list[tuple[dict[Path, _Value], dict[Path, _Value], int | None, bool]] = []
        self.unexplained: list[dict[Path, Tensor]] = []
        """Each layer's arguments that no earlier layer made."""
        self._embedding_parts: set[str] = set()
        self._final_parts: set[str] = set()
        self._head_parts: set[str] = set()
        self._used = self._embedding_parts
        self.parts = {name: self._watched(name, part) for name, part in skeleton.parts().items()}
        self._owners = {id(tensor): name for name, part in self.parts.items() for tensor in _stored(part)}

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if leaves(result):  # Asking a weight for its dtype is no use of it.
            used = map(id, leaves((args, kwargs)).values())
            self._used.update(self._owners[address] for address in used if address in self._owners)
        return result

    def call_layer(self, index: int, call: Call) -> Any:
        if index != len(self._reads):
            raise UnsupportedModelError("it does not run each of its layers once, in order")
        before = leaves(call)
        reads = {path: self._values[key] for path, tensor in before.items() if (key := _place(tensor)) in self._values}
        if any(value.tensor._version != value.version for value in reads.values()):
            raise _changed_between_layers(index)
        for value in reads.values():
            value.last_reader = index + 1
        self._reads.append(reads)
        self.unexplained.append({path: each.detach().clone() for path, each in before.items() if path not in reads})

        versions = [tensor._version for tensor in before.values()]
        with torch.no_grad():
            result = self._run_layer(index, call)
        overwrites = versions != [tensor._version for tensor in before.values()]
        # Fresh tensors, each of which autograd can tell apart when it is asked what the decoder's output depends on.
        returned = {path: self._add(_traceable(tensor), index + 1) for path, tensor in leaves(result).items()}
        written = {path: self._add(new, index + 1) for path, new in leaves(call).items() if new is not before.get(path)}
        length = len(result) if isinstance(result, tuple | list) else None
        self._made.append((written, returned, length, overwrites))
        if index == self._count - 1:
            self._used = self._final_parts
        ports = tuple(Port(path, number) for number, path in enumerate(returned))
        return LayerWiring((), (), ports, length, overwrites).result(
            dict(enumerate(v.tensor for v in returned.values()))
        )

    def finish(self, hidden: Tensor) -> None:
        if len(self._reads) != self._count:
            raise UnsupportedModelError("it does not run all of its layers on text")
        values = [value for value in self._values.values() if value.tensor.requires_grad]
        gradients = torch.autograd.grad(hidden.sum(), [value.tensor for value in values], allow_unused=True)
        for value, gradient in zip(values, gradients, strict=True):
            if gradient is not None:
                value.last_reader = self._count + 1
        for index, (_, returned, _, _) in enumerate(self._made[:-1]):
            if not any(value.last_reader for value in returned.values()):
                raise _changed_between_layers(index + 1)
        self._used = set()

    def enter_head(self, decoder_output: Any) -> Any:
        self._used = self._head_parts
        return decoder_output

    def read_from_embedding(self, index: int, path: Path, tensor: Tensor) -> None:
        value = self._reads[index][path] = self._values.get(_place(tensor)) or self._add(tensor, source=0)
        value.last_reader = index + 1

    def wiring(self) -> Wiring:
        read = [value for value in self._values.values() if value.last_reader]
        numbers = {value: number for number, value in enumerate(read)}

        def ports(values: Mapping[Path, _Value]) -> tuple[Port, ...]:
            return tuple(Port(path, numbers[value]) for path, value in values.items() if value in numbers)

        return Wiring(
            tuple(map(self._slot, read)),
            tuple(
                LayerWiring(ports(reads), ports(written), ports(returned), length, overwrites, (*returned, *written))
                for reads, (written, returned, length, overwrites) in zip(self._reads, self._made, strict=True)
            ),
            *(tuple(sorted(parts)) for parts in (self._embedding_parts, self._final_parts, self._head_parts)),
        )

    def _add(self, tensor: Tensor, source: int) -> _Value:
        return self._values.setdefault(_place(tensor), _Value(tensor, source, tensor._version))

    def _slot(self, value: _Value) -> Slot:
        dtype = value.tensor.dtype
        name = None if dtype == self._dtype else name_of_dtype(dtype)
        return Slot(value.source, value.last_reader, tuple(value.tensor.shape), name)

    def _watched(self, name: str, part: Part) -> Part:
        """Dropout has no weight by which its use would show."""

        def note(inputs: Tensor) -> Tensor:
            self._used.add(name)
            return inputs

        return view(part, forward=note) if isinstance(part, nn.Dropout) else part


def _for_any_shape(first: Slot, second: Slot, limit: int) -> Slot:
    rows, tokens = zip(*_SHAPES, strict=True)
    flat = tuple(count * length for count, length in _SHAPES)
    known: dict[tuple[Any, ...], Axis] = {rows: "rows", tokens: "tokens", flat: "flat"}
    axes: list[int | Axis] = []
    for sizes in zip(first.axes, second.axes, strict=True):
        is_indices = first.dtype_name is not None and "int" in first.dtype_name
        if is_indices and "tokens" in axes and sizes == tuple(min(length, limit) for length in tokens):
            axes.append("selected")
        elif sizes in known or sizes[0] == sizes[1]:
            axes.append(known.get(sizes, sizes[0]))
        else:
            raise UnsupportedModelError("its layers pass on a tensor whose size does not follow the rows and tokens")
    return replace(first, axes=tuple(axes), limit=limit if "selected" in axes else 0)


def _place(tensor: Tensor) -> Hashable:
    """The same for a tensor and for any view of all of it."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _traceable(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point()).clone()


def _stored(part: Part) -> list[Tensor]:
    return [part] if isinstance(part, Tensor) else list(part.state_dict(keep_vars=True).values())


def _is_at(tensor: Tensor, call: Call, path: Path) -> bool:
    other = leaves(call).get(path)
    return other is not None and torch.equal(tensor, other)


def _changed_between_layers(index: int) -> UnsupportedModelError:
    return UnsupportedModelError(f"its forward changes the hidden states between layers {index - 1} and {index}")
