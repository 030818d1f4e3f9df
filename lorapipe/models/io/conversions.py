"""Transformers renames some tensors as it loads them, splits others, and joins the experts' matrices."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from lorapipe.models.quantization.formats.base import PackedTensor
from lorapipe.models.quantization.frozen import JoinedWeight, transposed


@dataclass
class Origin:
    """The tensors on disk that one or more of the model's are made of."""

    name: str
    """The first of those that they make."""
    converter: WeightConverter | None
    keys_by_pattern: dict[str | None, list[str]] = field(default_factory=lambda: defaultdict(list))

    @property
    def keys(self) -> list[str]:
        return [key for keys in self.keys_by_pattern.values() for key in keys]


class Conversions:
    def __init__(self, model: PreTrainedModel) -> None:
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self._transforms = get_model_conversion_mapping(model)
        self._renamings, self._converters = _by_kind(self._transforms)
        self._for_single_experts = _single_expert_converters(model)
        operations = [operation for converter in self._converters for operation in converter.operations]
        # The other operations look up the model's parameters, which PEFT is about to wrap.
        only_joins = all(isinstance(operation, MergeModulelist | Concatenate) for operation in operations)
        self._model = model if only_joins else copy.deepcopy(model)

    def find_origins(self, keys: Iterable[str]) -> tuple[dict[str, Origin], list[str]]:
        """By the model's names; and the keys that the model has no place for."""
        converters = {
            pattern: converter
            for converter in (*self._for_single_experts, *self._converters)
            for pattern in converter.source_patterns
        }
        origins: dict[str, Origin] = {}
        unplaced = []
        for key in sorted(keys, key=dot_natural_key):
            name, pattern = self._place(key)
            if name not in self._shapes:
                unplaced.append(key)
                continue
            if name not in origins:
                origin = Origin(name, converters.get(pattern))
                first, *others = origin.converter.target_patterns if origin.converter else [name]
                origins |= dict.fromkeys([name, *(name.replace(first, other) for other in others)], origin)
            origins[name].keys_by_pattern[pattern].append(key)
        return origins, unplaced

    def is_split(self, name: str) -> bool:
        """Whether it is one of several that Transformers makes of one tensor on disk."""
        splitting = (each.target_patterns for each in self._converters if len(each.target_patterns) > 1)
        return any(pattern in name for patterns in splitting for pattern in patterns)

    def module_names(self, name: str) -> list[str]:
        """What a `quantization_config` may call a weight's module. Experts also go by the first one's name."""
        saved, _ = rename_source_key(name, *self._reversed, reverse=True)
        single, _ = rename_source_key(name, [], [each.reverse_transform() for each in self._for_single_experts])
        return [key.replace("*", "0").removesuffix(".weight") for key in dict.fromkeys((saved, name, single))]

    def convert(self, name: str, origin: Origin, read: Callable[[str], Tensor]) -> Tensor:
        if origin.converter is None:
            return read(origin.keys[0])
        converter = copy.deepcopy(origin.converter)
        for pattern, keys in origin.keys_by_pattern.items():
            for key in keys:
                converter.add_tensor(origin.name, key, pattern, read(key))
        return converter.convert(origin.name, model=self._model, config=self._model.config)[name]

    def convert_packed(self, name: str, origin: Origin, read: Callable[[str], PackedTensor]) -> PackedTensor | None:
        """The same, with nothing expanded. None if the conversion does more than stack, join and transpose."""
        if origin.converter is None:
            return read(origin.keys[0])
        shape, operations = self._shapes[name], origin.converter.operations
        if len(origin.converter.target_patterns) > 1 or not all(_keeps_packed(op, len(shape)) for op in operations):
            return None
        groups = [[read(key) for key in origin.keys_by_pattern[p]] for p in origin.converter.source_patterns]
        for operation in operations:
            if isinstance(operation, MergeModulelist):
                groups = [[_stacked(group)] for group in groups]
            elif isinstance(operation, Concatenate):
                groups = [[_joined([tensor for group in groups for tensor in group])]]
            elif not (operation.check_dims and groups[0][0].shape == shape):
                groups = [[_transposed(tensor) for tensor in group] for group in groups]
        ((result,),) = groups
        return result

    def _place(self, key: str) -> tuple[str, str | None]:
        prefix = self._model.base_model_prefix
        name, pattern = rename_source_key(key, self._renamings, self._converters, prefix, self._shapes)
        if name in self._shapes:
            return name, pattern
        if key in self._shapes:
            return key, None
        # compressed-tensors saves a stack of experts as if it were a module.
        if len(self._shapes.get(stack := name.removesuffix(".weight"), ())) == 3:
            return stack, None
        return rename_source_key(key, self._renamings, self._for_single_experts, prefix, self._shapes)

    @cached_property
    def _reversed(self) -> tuple[list[WeightRenaming], list[WeightConverter]]:
        return _by_kind([transform.reverse_transform() for transform in reversed(self._transforms)])


def _single_expert_converters(model: PreTrainedModel) -> list[WeightConverter]:
    """Quantizing tools make linear layers of each expert, even where Transformers saves them fused, as for Llama 4."""
    for name, module in model.named_modules():
        shapes = {leaf: parameter.shape for leaf, parameter in module.named_parameters(recurse=False)}
        if name.endswith(".experts") and shapes.keys() == {"gate_up_proj", "down_proj"}:
            break
    else:
        return []
    if not getattr(module, "is_concatenated", True):  # Its gate and up projections take turns.
        return []
    is_transposed = shapes["gate_up_proj"][-1] == 2 * shapes["down_proj"][-2]
    last = [Transpose(1, 2)] if is_transposed else []
    gate, up, down = (f".experts.*.{kind}_proj.weight" for kind in ("gate", "up", "down"))
    return [
        WeightConverter([gate, up], ".experts.gate_up_proj", [MergeModulelist(dim=0), Concatenate(dim=1), *last]),
        WeightConverter(down, ".experts.down_proj", [MergeModulelist(dim=0), *last]),
    ]


def _by_kind(transforms: list[object]) -> tuple[list[WeightRenaming], list[WeightConverter]]:
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    return renamings, [transform for transform in transforms if isinstance(transform, WeightConverter)]


def _keeps_packed(operation: object, ndim: int) -> bool:
    if isinstance(operation, MergeModulelist):
        return operation.dim == 0
    if isinstance(operation, Concatenate):
        return operation.dim % ndim == ndim - 2
    if isinstance(operation, Transpose):
        return {operation.dim0 % ndim, operation.dim1 % ndim} == {ndim - 2, ndim - 1}
    return False


def _stacked(tensors: list[PackedTensor]) -> PackedTensor:
    if len({tensor.shape for tensor in tensors}) != 1:
        raise ValueError("Experts must have one shape.")
    return PackedTensor([matrix for tensor in tensors for matrix in tensor.matrices], is_stack=True)


def _joined(tensors: list[PackedTensor]) -> PackedTensor:
    if len({tensor.shape[-1] for tensor in tensors}) != 1:
        raise ValueError("Matrices that are joined must have the same inputs.")
    by_expert = zip(*(tensor.matrices for tensor in tensors), strict=True)
    return PackedTensor([JoinedWeight(parts) for parts in by_expert], tensors[0].is_stack)


def _transposed(tensor: PackedTensor) -> PackedTensor:
    return PackedTensor([transposed(matrix) for matrix in tensor.matrices], tensor.is_stack)
