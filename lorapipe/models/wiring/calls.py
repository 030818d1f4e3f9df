"""A layer's arguments and results as trees of tuples, lists and mappings, whose leaves are found by path."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor

Key = int | str
Path = tuple[Key, ...]
Call = dict[Key, Any]
"""Positional arguments by their index, and the others by their name."""


def as_call(*args: Any, **kwargs: Any) -> Call:
    call: Call = dict(enumerate(args))
    return call | kwargs


def invoke(function: Callable[..., Any], call: Call) -> Any:
    args = [value for key, value in call.items() if isinstance(key, int)]
    return function(*args, **{key: value for key, value in call.items() if isinstance(key, str)})


def leaves(tree: Any, kind: type = Tensor) -> dict[Path, Any]:
    if isinstance(tree, kind):
        return {(): tree}
    return {(key, *path): leaf for key, child in _children(tree).items() for path, leaf in leaves(child, kind).items()}


def leaf_at(tree: Any, path: Path) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def with_leaves(tree: Any, values: Mapping[Path, Any]) -> Any:
    """A copy with these values at their paths. All containers are new, since a layer may write into one."""
    if () in values:
        return values[()]
    below: dict[Key, dict[Path, Any]] = defaultdict(dict)
    for path, value in values.items():
        below[path[0]][path[1:]] = value
    if tree is None and below:
        tree = () if all(isinstance(key, int) for key in below) else {}
    children = dict.fromkeys(below) | _children(tree)
    copies = {key: with_leaves(child, below.get(key, {})) for key, child in children.items()}
    if isinstance(tree, MutableMapping):
        mapping = copy.copy(tree)
        mapping.update(copies)
        return mapping
    if type(tree) in (tuple, list):
        return type(tree)(map(copies.get, range(max(map(int, copies), default=-1) + 1)))
    return tree


def _children(tree: Any) -> dict[Any, Any]:
    if isinstance(tree, MutableMapping):
        return dict(tree)
    return dict(enumerate(tree)) if type(tree) in (tuple, list) else {}
