"""Finds the attribute of a dataset that takes the most memory in Python objects, which each worker ends up copying.

It estimates from a few items of each container, and runs no user code. It imports neither torch nor NumPy.
"""

import itertools
import sys
import threading
import types
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from unstall._inspect import children
from unstall._inspect.ownership import is_user_module

_MIN_ITEMS = 1000  # a shorter container is not measured, but searched for longer ones within
_SAMPLED_ITEMS = 16  # so many items of a container stand for the rest
_MAX_DEPTH = 6
_MAX_VISITS = 5000
_MAX_SEARCHED_ITEMS = 64  # of each short container
_TYPES_NOT_ENTERED = (type, types.ModuleType, types.FunctionType, threading.local)


class PythonObjects(NamedTuple):
    """An attribute of the dataset that consists of many Python objects. The numbers are estimates."""

    name: str
    objects: int
    bytes: int


class _Footprint(NamedTuple):
    """The estimated size of an object with all that it holds."""

    objects: float
    bytes: float


def heaviest_attribute(dataset: Any) -> PythonObjects | None:
    """Of the long containers that the dataset holds at any depth, the one with the most bytes. None if it has none."""
    candidates = []
    seen: set[int] = set()
    pending = deque([("dataset", dataset, 0)])
    while pending and len(seen) < _MAX_VISITS:
        path, value, depth = pending.popleft()
        if id(value) in seen or depth > _MAX_DEPTH:
            continue
        seen.add(id(value))
        if children.stored_count(value) >= _MIN_ITEMS:
            footprint = _footprint_of(value, seen=set(), levels_left=_MAX_DEPTH)
            candidates.append(PythonObjects(path, round(footprint.objects), round(footprint.bytes)))
        else:
            for child_path, child in _children_with_paths(path, value):
                pending.append((child_path, child, depth + 1))
    return max(candidates, key=lambda candidate: candidate.bytes, default=None)


def _children_with_paths(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    cls = type(value)
    if issubclass(cls, dict) or cls is list or cls is tuple:
        for key, item in itertools.islice(children.keyed_items(value), _MAX_SEARCHED_ITEMS):
            yield f"{path}[{children.label_of(key)}]", item
    elif cls is getattr(sys.modules.get("pandas"), "DataFrame", None):
        for label, column in itertools.islice(value.items(), _MAX_SEARCHED_ITEMS):
            if column.dtype == object:
                yield f"{path}[{label!r}]", column.to_numpy()
    else:
        for name, attribute in _data_attributes(value).items():
            yield f"{path}.{name}", attribute
        # The data may also be in a global that the dataset reads.
        method = getattr(cls, "__getitem__", None) or getattr(cls, "__iter__", None)
        if isinstance(method, types.FunctionType) and is_user_module(method.__module__):
            yield from children.named_globals(method)


def _data_attributes(value: Any) -> dict[str, Any]:
    """A copy of the attributes of an ordinary instance."""
    if issubclass(type(value), _TYPES_NOT_ENTERED):
        return {}
    try:
        return dict(children.attributes_of(value))
    except (AttributeError, TypeError):  # a proxy's `__dict__` may be anything
        return {}


def _footprint_of(value: Any, seen: set[int], levels_left: int) -> _Footprint:
    """The buffer of an array or a tensor is left out, since reading it copies nothing."""
    if id(value) in seen:
        return _Footprint(objects=0, bytes=0)
    seen.add(id(value))
    is_builtin = type(value).__module__ == "builtins"
    shallow_bytes = sys.getsizeof(value) if is_builtin else type(value).__basicsize__
    if levels_left == 0 or len(seen) > _MAX_VISITS:
        return _Footprint(objects=1, bytes=shallow_bytes)

    count = children.stored_count(value)
    if count:
        measured = children.sample_items(value, _SAMPLED_ITEMS)
        scale = count / len(measured)
    else:
        measured = list(_data_attributes(value).values())
        scale = 1
    footprints = [_footprint_of(child, seen, levels_left - 1) for child in measured]
    return _Footprint(
        objects=1 + scale * sum(footprint.objects for footprint in footprints),
        bytes=shallow_bytes + scale * sum(footprint.bytes for footprint in footprints),
    )
