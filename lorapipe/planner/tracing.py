"""Watching torch's kernels go by, to count the memory that they hold and the time that they would take."""

import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from lorapipe.core.token_batch import Spans
from lorapipe.planner.hardware import Speeds

aten = torch.ops.aten

BACKWARD_ATTENTION = 2.5
"""Fused attention makes five matmuls on the way back, and two on the way there."""
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_IN_PLACE = {aten.addmm_: aten.addmm, aten.baddbmm_: aten.baddbmm}


class Trace(TorchDispatchMode):
    """Counts the tensors that are made on one kind of device while it is entered, for as long as they live."""

    def __init__(self, speeds: Speeds, spans: Spans | None = None, device_type: str = "meta") -> None:
        super().__init__()
        self._speeds, self._device_type = speeds, device_type
        lengths = zip(spans.query_lengths.tolist(), spans.key_lengths.tolist(), strict=True) if spans else ()
        self._attended_pairs = sum(queries * (keys - queries / 2) for queries, keys in lengths)
        self.live = self._peak = 0
        self._seconds = 0.0
        self._sizes: dict[weakref.ref, int] = {}
        self._kernel_seconds: dict[Hashable, float] = {}

    def lap(self) -> tuple[int, float]:
        """The peak bytes and the seconds since the last lap."""
        result = self._peak, self._seconds
        self._peak, self._seconds = self.live, 0.0
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        inputs: list[Tensor] = []
        key = func, tuple(kwargs), _form((*args, *kwargs.values()), inputs)
        result = _remembered(key, func, args, kwargs) if self._device_type == "meta" else func(*args, **kwargs)
        old = {id(tensor.untyped_storage()) for tensor in inputs}
        new = [tensor for tensor in self._own_tensors([result]) if id(tensor.untyped_storage()) not in old]
        for storage in {tensor.untyped_storage() for tensor in new}:
            self.live += storage.nbytes()
            self._sizes[weakref.ref(storage, self._free)] = storage.nbytes()
        self._peak = max(self._peak, self.live)
        if (seconds := self._kernel_seconds.get(key)) is None:
            seconds = self._kernel_seconds[key] = self._time(func, args, result, [*self._own_tensors(inputs), *new])
        self._seconds += seconds
        return result

    def _time(self, func: Any, args: Any, result: Any, touched: list[Tensor]) -> float:
        if not touched or func.overloadpacket in _ALLOCATIONS or func is aten._unsafe_view.default:
            return 0.0
        return max(
            self._operations(func, args, result) / self._speeds.operations,
            sum(tensor.nbytes for tensor in touched) / self._speeds.memory,
            self._speeds.kernel_seconds,
        )

    def _free(self, storage: weakref.ref) -> None:
        self.live -= self._sizes.pop(storage)

    def _own_tensors(self, values: Iterable[Any]) -> Iterator[Tensor]:
        for value in values:
            if isinstance(value, list | tuple):
                yield from self._own_tensors(value)
            elif isinstance(value, Tensor) and value.device.type == self._device_type:
                yield value

    def _operations(self, func: Any, args: Any, result: Any) -> float:
        """torch's own formulas, but for attention, where they know neither the spans nor the causal mask."""
        name = func.overloadpacket.__name__
        if "_varlen_attn" in name or "flash_attention_for_cpu" in name:
            is_backward = name.endswith("backward")
            query, key = args[is_backward], args[is_backward + 1]
            if "varlen" in name:
                reach = self._attended_pairs / len(query)
                window = next((value[0] for value in args if isinstance(value, list) and value[0] >= 0), reach)
                reach = min(reach, window)
            else:
                reach = key.shape[2] / (2 if any(value is True for value in args) else 1)
            return 4 * query.numel() * reach * (BACKWARD_ATTENTION if is_backward else 1)
        if name.startswith("int8_") and "mm" in name:
            return 2 * args[0].numel() * len(args[1])
        if name == "_grouped_mm":
            return 2 * args[0].numel() * args[1].shape[-1]
        formula = flop_registry.get(_IN_PLACE.get(func.overloadpacket, func.overloadpacket))
        return formula(*args, out_val=result) if formula else 0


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
    """Of experts that train. torch's meta kernel takes bfloat16 only, unlike its real ones."""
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
