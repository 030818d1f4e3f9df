"""Watching torch's kernels go by, to count the memory that they hold and the time that they would take."""

import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from lorapipe.core.token_batch import Spans
from lorapipe.planner.fusion import Fusion, Unwritten
from lorapipe.planner.hardware import Speeds

aten = torch.ops.aten

BACKWARD_ATTENTION = 2.5
"""Fused attention makes five matmuls on the way back, and two on the way there."""
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_IN_PLACE = {aten.addmm_: aten.addmm}


class Kernel(NamedTuple):
    operations: float
    """In the time of half-precision ones, where they are faster."""
    nbytes: int


class Trace(TorchDispatchMode):
    """Counts the tensors that are made on one kind of device while it is entered, for as long as they live."""

    def __init__(self, speeds: Speeds, spans: Spans | None = None, device_type: str = "meta") -> None:
        super().__init__()
        self._speeds, self._device_type = speeds, device_type
        lengths = zip(spans.query_lengths.tolist(), spans.key_lengths.tolist(), strict=True) if spans else ()
        self._attended_pairs = sum(queries * (keys - queries / 2) for queries, keys in lengths)
        self.live = self._peak = 0
        self.kernels: list[Kernel] = []
        """Since the last lap."""
        self.fuses = False
        """Whether what runs now stands for compiled code."""
        self._fusion = Fusion()
        self._sizes: dict[weakref.ref, int] = {}
        self._known: dict[Hashable, Kernel] = {}

    def lap(self) -> tuple[int, float]:
        """The peak bytes and the seconds since the last lap."""
        result = self._peak, sum(map(self.seconds_of, self.kernels))
        self._peak, self.kernels = self.live, []
        return result

    def seconds_of(self, kernel: Kernel) -> float:
        speeds = self._speeds
        return max(kernel.operations / speeds.operations, kernel.nbytes / speeds.memory, speeds.kernel_seconds)

    def write(self, values: Iterable[Any]) -> None:
        """Those of these tensors that were fused away are needed whole."""
        for tensor in self._own_tensors(values):
            if unwritten := self._fusion.unwritten.pop(tensor.untyped_storage(), None):
                self._allocate(tensor.untyped_storage())
                self.kernels.append(Kernel(0, unwritten.nbytes + sum(unwritten.sources.values())))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or func is aten._unsafe_view.default:
            return func(*args, **kwargs)
        inputs: list[Tensor] = []
        key = func, tuple(kwargs), _form((*args, *kwargs.values()), inputs)
        result = _remembered(key, func, args, kwargs) if self._device_type == "meta" else func(*args, **kwargs)
        old = {id(tensor.untyped_storage()) for tensor in inputs}
        new = [tensor for tensor in self._own_tensors([result]) if id(tensor.untyped_storage()) not in old]
        inputs, fusion = list(self._own_tensors(inputs)), self._fusion
        if self.fuses and "out" not in kwargs and fusion.is_element_wise(func, args):
            for storage in (tensor.untyped_storage() for tensor in self._own_tensors([result])):
                fusion.unwritten[storage] = Unwritten(storage.nbytes(), fusion.sources(inputs))
            return result
        if self.fuses and new and fusion.is_reduction(func):
            self.kernels.append(Kernel(0, sum(fusion.sources(inputs).values()) + new[0].nbytes))
        elif (inputs or new) and func.overloadpacket not in _ALLOCATIONS:
            self.write(inputs if fusion.unwritten else ())
            if key not in self._known:
                self._known[key] = Kernel(self._operations(func, args, kwargs, result), _traffic(func, inputs, new))
            self.kernels.append(self._known[key])
        for storage in {tensor.untyped_storage() for tensor in new}:
            self._allocate(storage)
        if func is aten._flash_attention_backward.default:
            self._peak = max(self._peak, self.live + _flash_scratch(*args[1:3]))
        return result

    def _allocate(self, storage: UntypedStorage) -> None:
        self.live += storage.nbytes()
        self._sizes[weakref.ref(storage, self._free)] = storage.nbytes()
        self._peak = max(self._peak, self.live)

    def _free(self, storage: weakref.ref) -> None:
        self.live -= self._sizes.pop(storage)

    def _own_tensors(self, values: Iterable[Any]) -> Iterator[Tensor]:
        for value in values:
            if isinstance(value, list | tuple):
                yield from self._own_tensors(value)
            elif isinstance(value, Tensor) and value.device.type == self._device_type:
                yield value

    def _operations(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> float:
        """torch's own formulas, but for attention, where they know neither the spans nor the causal mask."""
        name = func.overloadpacket.__name__
        if "flash_attention" in name:
            is_backward = name.endswith("backward")
            query, key = args[is_backward], args[is_backward + 1]
            if "for_cpu" in name:
                reach = key.shape[2] / (2 if any(value is True for value in args) else 1)
            else:
                reach, window = self._attended_pairs / len(query), kwargs["window_size_left"]
                reach = reach if window < 0 else min(reach, window)
            return 4 * query.numel() * reach * (BACKWARD_ATTENTION if is_backward else 1)
        if name == "_scaled_mm":
            return args[0].numel() * args[1].shape[1]
        if name.startswith("int8_") and "mm" in name:
            return 2 * args[0].numel() * len(args[1])
        if name == "_grouped_mm":
            return 2 * args[0].numel() * args[1].shape[-1]
        formula = flop_registry.get(_IN_PLACE.get(func.overloadpacket, func.overloadpacket))
        return formula(*args, out_val=result) if formula else 0


def _traffic(func: Any, inputs: list[Tensor], new: list[Tensor]) -> int:
    if func in (aten.index_select.default, aten.embedding.default):  # They read only what they pick.
        return 2 * new[0].nbytes + inputs[-1].nbytes
    return sum(tensor.nbytes for tensor in (*inputs, *new))


def _flash_scratch(query: Tensor, key: Tensor) -> int:
    """It adds up the queries' gradient in float32, and makes those of grouped keys and values for every head."""
    return 4 * query.numel() + 2 * query.nbytes * (key.shape[1] < query.shape[1])


_results: dict[Hashable, tuple[bool, list[tuple[Any, ...] | int]]] = {}
"""For a kernel and the forms of its arguments: whether it returns one tensor, and each one's form or argument."""


def _remembered(key: tuple[Any, ...], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Most meta kernels are slow Python, and layers, experts and the head's chunks call the same ones over again."""
    arguments = [*args, *kwargs.values()]
    if key in _results:
        is_single, forms = _results[key]
        tensors = tuple(
            arguments[form] if isinstance(form, int) else torch.empty_strided(*form[:2], dtype=form[2], device=form[3])
            for form in forms
        )
        return tensors[0] if is_single else tensors

    result = (_grouped_matmul if func is aten._grouped_mm.default else func)(*args, **kwargs)
    tensors = result if isinstance(result, tuple) else (result,)
    if all(isinstance(tensor, Tensor) and tensor.is_meta for tensor in tensors) and _form(arguments, []) == key[2]:
        places = {id(argument): place for place, argument in enumerate(arguments)}
        storages = {id(argument.untyped_storage()) for argument in arguments if isinstance(argument, Tensor)}
        if all(id(tensor) in places or id(tensor.untyped_storage()) not in storages for tensor in tensors):
            _results[key] = (
                isinstance(result, Tensor),
                [places.get(id(tensor), _form(tensor, [])) for tensor in tensors],
            )
    return result


def _grouped_matmul(left: Tensor, right: Tensor, offsets: Tensor, *_: Any, **__: Any) -> Tensor:
    """torch's meta kernel takes bfloat16 only, unlike its real ones."""
    groups = [len(offsets)] if left.ndim == right.ndim else []
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


def _form(value: Any, tensors: list[Tensor]) -> Any:
    """All of it but the values of its tensors, which are added to the list."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.stride(), value.dtype, value.device
    if type(value) in (list, tuple):
        return tuple([_form(each, tensors) for each in value])
    return type(value), value
