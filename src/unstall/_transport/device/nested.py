"""Rebuilds a nested batch around new tensors. The batch that was given is never changed.

Containers are copied field by field, without their constructors, whose arguments cannot be known.
"""

import contextlib
import copy
import dataclasses
import enum
import functools
import types
from array import array as c_array
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from typing import Any

import numpy as np
import torch

from unstall._util.package import package_of

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_NEVER_ENTERED = (str, bytes, np.generic, type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType)
_ARRAYS = (np.ndarray, bytearray, memoryview, c_array)
_ARRAY_BASES = {"pandas": "NDFrame", "PIL": "Image"}  # by name, since neither package need be installed
_BUILT_IN = (OrderedDict, dict, list, deque, set)
_CONTAINERS = (Mapping, Sequence, Set, types.SimpleNamespace)
# Deep enough for a batch object that holds sample objects. Further down lies the rest of the program.
_OBJECT_DEPTH = 2


def same(value: Any) -> Any:
    return value


def map_tensors(batch: Any, tensor: Callable[[torch.Tensor], Any], movable: Callable[[Any], Any]) -> Any:
    """The batch, with `tensor` applied to each tensor and `movable` to each object that has a ``to`` of its own."""
    return _BatchWalk(tensor, same, movable).visit(batch, 0)


def map_contents(batch: Any, tensor: Callable[[torch.Tensor], Any], array: Callable[[Any], Any] = same) -> Any:
    """A copy of the batch, which also reaches the tensors and arrays in the attributes of any object."""
    return _BatchWalk(tensor, array, None).visit(batch, _OBJECT_DEPTH)


def tensors_in(batch: Any) -> list[torch.Tensor]:
    """All that `map_contents` reaches, each once."""
    found: list[torch.Tensor] = []
    map_contents(batch, noting(found))
    return found


def noting(found: list[Any]) -> Callable[[Any], Any]:
    """A function for the maps that only collects."""

    def note(value: Any) -> Any:
        found.append(value)
        return value

    return note


class _BatchWalk:
    def __init__(
        self, tensor: Callable[[torch.Tensor], Any], array: Callable[[Any], Any], movable: Callable[[Any], Any] | None
    ) -> None:
        self._tensor, self._array, self._movable = tensor, array, movable
        self._seen: dict[int, tuple[Any, Any]] = {}  # holds each original too, so that its id is not used again
        self._leaves = 0

    def visit(self, value: Any, objects: int) -> Any:
        """`objects` is how many levels of plain objects may still be entered."""
        if type(value) in _ATOMS:
            return value
        if (seen := self._seen.get(id(value))) is not None:
            self._leaves += isinstance(value, torch.Tensor) or seen[1] is not value
            return seen[1]
        self._seen[id(value)] = value, value
        result = self._convert(value, objects)
        self._seen[id(value)] = value, result
        return result

    def _convert(self, value: Any, objects: int) -> Any:
        if isinstance(value, torch.Tensor):
            self._leaves += 1
            return self._tensor(value)
        if _is_array(type(value)):
            self._leaves += self._array is not same
            return self._array(value)
        if isinstance(value, _NEVER_ENTERED):
            return value
        has_to = callable(getattr(type(value), "to", None))
        if has_to and self._movable is not None:
            self._leaves += 1
            return self._movable(value)
        if isinstance(value, tuple | frozenset):
            return self._immutable(value, objects)
        if isinstance(value, _BUILT_IN):
            return self._mutable(value, objects)
        if has_to or isinstance(value, _CONTAINERS) or dataclasses.is_dataclass(value):
            return self._object(value, objects, has_to or objects > 0)
        return self._object(value, objects - 1, False) if objects else value

    def _all(self, items: Collection[Any], objects: int) -> list[Any]:
        if _ATOMS.issuperset(map(type, items)):  # long lists of token ids or names
            return list(items)
        return [self.visit(item, objects) for item in items]

    def _immutable(self, value: Any, objects: int) -> Any:
        kind = type(value)
        base: Any = tuple if isinstance(value, tuple) else frozenset
        items = self._all(tuple(base.__iter__(value)), objects)
        try:
            clone = base.__new__(kind, items)
        except TypeError:  # written in C, like torch.Size and what torch.max returns
            return kind(items) if any(new is not old for new, old in zip(items, value, strict=True)) else value
        self._fill(clone, value, objects)
        return clone

    def _mutable(self, value: Any, objects: int) -> Any:
        base: Any = next(base for base in _BUILT_IN if isinstance(value, base))
        clone = base.__new__(type(value))
        self._seen[id(value)] = value, clone
        if isinstance(value, dict):
            for key, item in base.items(value):
                base.__setitem__(clone, key, self.visit(item, objects))
        else:
            bound = (value.maxlen,) if base is deque else ()
            base.__init__(clone, self._all(list(base.__iter__(value)), objects), *bound)
        if type(value) is not base:
            self._fill(clone, value, objects)
        return clone

    def _object(self, value: Any, objects: int, always: bool) -> Any:
        """Unless `always`, an object that holds nothing to convert is passed on as it is."""
        kind, leaves = type(value), self._leaves
        if hasattr(kind, "__del__"):  # a copy would release what the original owns
            return value
        # Its own way of copying may mend references, as those of torch_geometric's stores to their graph.
        clone = copy.copy(value) if hasattr(kind, "__copy__") and hasattr(kind, "to") else value
        fields = clone
        if clone is value:
            try:
                clone = (types.SimpleNamespace if isinstance(value, types.SimpleNamespace) else object).__new__(kind)
            except TypeError:
                return self._native(value, objects)
        self._seen[id(value)] = value, clone
        self._fill(clone, fields, objects)
        return clone if self._leaves > leaves or (always and _has_fields(value)) else value

    def _native(self, value: Any, objects: int) -> Any:
        """An object whose fields are out of reach. A mapping, such as ``MappingProxyType``, still shows its items."""
        if not isinstance(value, Mapping):
            return value
        kind: Any = type(value)
        leaves, items = self._leaves, self.visit(dict(value), objects)
        return kind(items) if self._leaves > leaves else value

    def _fill(self, clone: Any, original: Any, objects: int) -> None:
        kind: type = type(original)
        if kind.__dictoffset__:
            fields = vars(original)
            if fields is original:  # a dict whose keys are its attributes
                object.__setattr__(clone, "__dict__", clone)
            else:
                vars(clone).update({name: self.visit(field, objects) for name, field in tuple(fields.items())})
        for slot in _slots(kind):
            try:
                field = slot.__get__(original)
            except AttributeError:  # never set
                continue
            field = self.visit(field, objects)
            with contextlib.suppress(AttributeError):  # read-only
                slot.__set__(clone, field)


def _is_array(kind: type) -> bool:
    name = _ARRAY_BASES.get(package_of(kind.__module__))
    return issubclass(kind, _ARRAYS) if name is None else any(base.__name__ == name for base in kind.__mro__)


def _has_fields(value: Any) -> bool:
    kind: type = type(value)
    return bool(_slots(kind) or (kind.__dictoffset__ and vars(value)))


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> tuple[Any, ...]:
    return tuple(
        member
        for base in kind.__mro__
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and name not in ("__dict__", "__weakref__")
    )
