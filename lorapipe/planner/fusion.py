"""An estimate of what the compiler fuses, since running it would take a plan minutes.

An element-wise result is never written while only element-wise kernels and reductions read it. It holds on to the
tensors that it is made from, as the compiler does when it makes such a result again for the backward pass.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

aten = torch.ops.aten

_REARRANGING = {
    aten._to_copy,
    aten.cat,
    aten.clone,
    aten.constant_pad_nd,
    aten.index_select,
    aten.masked_fill,
    aten.masked_fill_,
    aten.slice_backward,
    aten.select_backward,
}
_REDUCING = {aten.amax, aten.logsumexp, aten.mean, aten.sum, aten.var_mean}


class Unwritten(NamedTuple):
    nbytes: int
    sources: dict[UntypedStorage, int]
    """With the bytes that are read of each."""


class Fusion:
    def __init__(self) -> None:
        self.unwritten: WeakKeyDictionary[UntypedStorage, Unwritten] = WeakKeyDictionary()

    def is_element_wise(self, func: Any, args: Any) -> bool:
        if func._schema.is_mutable and args[0].untyped_storage() not in self.unwritten:
            return False
        return torch.Tag.pointwise in func.tags or func.overloadpacket in _REARRANGING

    def is_reduction(self, func: Any) -> bool:
        return func.overloadpacket in _REDUCING

    def sources(self, inputs: Iterable[Tensor]) -> dict[UntypedStorage, int]:
        found: dict[UntypedStorage, int] = {}
        for tensor in inputs:
            storage = tensor.untyped_storage()
            found |= self.unwritten[storage].sources if storage in self.unwritten else {storage: tensor.nbytes}
        return found
