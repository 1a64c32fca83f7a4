"""Finds the attribute of a dataset that holds the most Python objects, from a few of them and running no user code."""

import itertools
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from unstall._inspect.code import is_own

_MANY = 1000  # a shorter container is looked through, for longer ones within
_SAMPLED = 16  # entries of a container that stand for the rest
_DEEPEST = 6
_MOST_VISITS = 5000
_PARTS_NAMED = 64
_Size = tuple[float, float]  # objects and bytes


class PythonObjects(NamedTuple):
    """An attribute of the dataset that consists of many Python objects. The numbers are estimates."""

    name: str
    objects: int
    bytes: int


def heaviest(dataset: Any) -> PythonObjects | None:
    found, seen, pending = [], set[int](), deque([("dataset", dataset, 0)])
    while pending and len(seen) < _MOST_VISITS:
        name, value, depth = pending.popleft()
        if id(value) in seen or depth > _DEEPEST:
            continue
        seen.add(id(value))
        if _count(value) >= _MANY:
            objects, size = _size_of(value, set(), _DEEPEST)
            found.append(PythonObjects(name, round(objects), round(size)))
        else:
            pending.extend((path, part, depth + 1) for path, part in _parts(name, value))
    return max(found, key=lambda holding: holding.bytes, default=None)


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        for key, part in itertools.islice(dict.items(value), _PARTS_NAMED):
            yield f"{name}[{key!r}]" if type(key) in (str, int) else f"{name}[...]", part
    elif kind is list or kind is tuple:
        yield from ((f"{name}[{place}]", part) for place, part in enumerate(value[:_PARTS_NAMED]))
    elif _is_frame(value):
        for label, column in itertools.islice(value.items(), _PARTS_NAMED):
            if column.dtype == object:
                yield f"{name}[{label!r}]", column.to_numpy()
    else:
        yield from ((f"{name}.{key}", part) for key, part in _attributes(value).items())
        method = getattr(kind, "__getitem__", None) or getattr(kind, "__iter__", None)
        if isinstance(method, types.FunctionType) and is_own(method.__module__):
            known = method.__globals__
            yield from ((key, known[key]) for key in method.__code__.co_names if key in known)


def _is_frame(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("pandas"), "DataFrame", None)


def _attributes(value: Any) -> dict[str, Any]:
    if issubclass(type(value), type | types.ModuleType | types.FunctionType):
        return {}
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _count(value: Any) -> int:
    """The Python objects that a container holds directly."""
    base = next((base for base in (list, tuple, dict, set, frozenset) if issubclass(type(value), base)), None)
    if base is not None:
        return int(base.__len__(value))
    is_array = type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)
    return int(value.size) if is_array and value.dtype == object else 0


def _entries(value: Any, most: int) -> list[Any]:
    kind, step = type(value), max(1, _count(value) // most)
    if issubclass(kind, dict):
        return list(itertools.islice(dict.values(value), most))
    if issubclass(kind, set | frozenset):
        return list(itertools.islice(value, most))
    if issubclass(kind, list | tuple):
        base: Any = list if issubclass(kind, list) else tuple
        return list(base.__getitem__(value, slice(0, step * most, step)))
    return list(value.flat[: step * most : step])


def _size_of(value: Any, seen: set[int], depth: int) -> _Size:
    """The buffer of an array or a tensor is left out: reading it copies nothing."""
    if id(value) in seen:
        return 0, 0
    seen.add(id(value))
    is_builtin = type(value).__module__ == "builtins"
    own = sys.getsizeof(value) if is_builtin else type(value).__basicsize__
    count = _count(value)
    if not depth or len(seen) > _MOST_VISITS:
        return 1, own
    entries = _entries(value, _SAMPLED) if count else list(_attributes(value).values())
    sizes = [_size_of(entry, seen, depth - 1) for entry in entries]
    scale = count / len(entries) if count else 1
    return 1 + scale * sum(size[0] for size in sizes), own + scale * sum(size[1] for size in sizes)
