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

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_NEVER_ENTERED = (str, bytes, np.generic, type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType)
_ARRAYS = (np.ndarray, bytearray, memoryview, c_array)
# The base class of other packages' arrays, by name, since neither package need be installed.
_ARRAY_BASE_NAMES = {"pandas": "NDFrame", "PIL": "Image"}
_MUTABLE_BUILT_INS = (OrderedDict, dict, list, deque, set)  # the first that matches is used
_OTHER_CONTAINERS = (Mapping, Sequence, Set, types.SimpleNamespace)
# Deep enough for a batch object that holds sample objects. Further down lies the rest of the program.
_MAX_OBJECT_DEPTH = 2

_Convert = Callable[[Any], Any]


def unchanged(value: Any) -> Any:
    """The conversion that leaves a value as it is."""
    return value


def collect_into(values: list[Any]) -> _Convert:
    """Make a conversion that leaves each value as it is, and appends it to `values`."""

    def collect(value: Any) -> Any:
        values.append(value)
        return value

    return collect


def map_tensors(batch: Any, on_tensor: _Convert, on_movable: _Convert) -> Any:
    """Rebuild a batch with each tensor converted, and each *movable*: an object that has a ``to`` method of its own.

    It enters containers and dataclasses at any depth, but neither movables nor other objects.
    """
    return _BatchWalk(on_tensor, on_array=unchanged, on_movable=on_movable).visit(batch, object_depth=0)


def map_contents(batch: Any, on_tensor: _Convert, on_array: _Convert = unchanged) -> Any:
    """Rebuild a batch with each tensor and each array converted.

    Unlike `map_tensors`, it also enters objects with a ``to`` method, and other objects down to a limited depth.
    """
    return _BatchWalk(on_tensor, on_array=on_array, on_movable=None).visit(batch, object_depth=_MAX_OBJECT_DEPTH)


def tensors_in(batch: Any) -> list[torch.Tensor]:
    """List the tensors that `map_contents` reaches, each once."""
    tensors: list[torch.Tensor] = []
    map_contents(batch, collect_into(tensors))
    return tensors


class _BatchWalk:
    """One walk over one batch. A value that occurs twice is converted once, so sharing and cycles are kept.

    In every method, `object_depth` is how many more levels of plain objects may be entered. Containers, dataclasses and
    movables do not count as levels.
    """

    def __init__(self, on_tensor: _Convert, on_array: _Convert, on_movable: _Convert | None) -> None:
        self._on_tensor = on_tensor
        self._on_array = on_array
        self._on_movable = on_movable
        # Each original and its result, by the original's id. Holding the original keeps that id from being used again.
        self._seen: dict[int, tuple[Any, Any]] = {}
        # If this count grows while an object's fields are visited, the object holds something that was converted.
        self._conversions = 0

    def visit(self, value: Any, object_depth: int) -> Any:
        """Return what takes the place of `value` in the new batch."""
        if type(value) in _SCALARS:
            return value
        seen = self._seen.get(id(value))
        if seen is not None:
            _, result = seen
            if isinstance(value, torch.Tensor) or result is not value:
                self._conversions += 1
            return result
        self._seen[id(value)] = (value, value)  # what a cycle gets, until a copy is entered here
        result = self._convert(value, object_depth)
        self._seen[id(value)] = (value, result)
        return result

    def _convert(self, value: Any, object_depth: int) -> Any:
        if isinstance(value, torch.Tensor):
            self._conversions += 1
            return self._on_tensor(value)
        if _is_array(type(value)):
            if self._on_array is not unchanged:
                self._conversions += 1
            return self._on_array(value)
        if isinstance(value, _NEVER_ENTERED):
            return value
        is_movable = callable(getattr(type(value), "to", None))
        if is_movable and self._on_movable is not None:
            self._conversions += 1
            return self._on_movable(value)
        if isinstance(value, tuple | frozenset):
            return self._copy_immutable(value, object_depth)
        if isinstance(value, _MUTABLE_BUILT_INS):
            return self._copy_mutable(value, object_depth)
        if is_movable or isinstance(value, _OTHER_CONTAINERS) or dataclasses.is_dataclass(value):
            return self._copy_object(value, object_depth, always=is_movable or object_depth > 0)
        if object_depth > 0:
            return self._copy_object(value, object_depth - 1, always=False)
        return value

    def _visit_all(self, items: Collection[Any], object_depth: int) -> list[Any]:
        if _SCALARS.issuperset(map(type, items)):  # a fast path for long lists of token ids or names
            return list(items)
        return [self.visit(item, object_depth) for item in items]

    def _copy_immutable(self, value: Any, object_depth: int) -> Any:
        """Copy a tuple or a frozenset, or an instance of a subclass."""
        kind = type(value)
        base: Any = tuple if isinstance(value, tuple) else frozenset
        items = self._visit_all(tuple(base.__iter__(value)), object_depth)
        try:
            clone = base.__new__(kind, items)
        except TypeError:  # the class is written in C, like torch.Size and what torch.max returns
            if any(new is not old for new, old in zip(items, value, strict=True)):
                return kind(items)
            return value
        self._copy_attributes(clone, value, object_depth)
        return clone

    def _copy_mutable(self, value: Any, object_depth: int) -> Any:
        """Copy a dict, list, deque or set. It uses the built-in class's methods, which a subclass may have replaced."""
        base: Any = next(base for base in _MUTABLE_BUILT_INS if isinstance(value, base))
        clone = base.__new__(type(value))
        self._seen[id(value)] = (value, clone)
        if isinstance(value, dict):
            for key, item in base.items(value):
                base.__setitem__(clone, key, self.visit(item, object_depth))
        else:
            extra_arguments = (value.maxlen,) if base is deque else ()
            items = self._visit_all(list(base.__iter__(value)), object_depth)
            base.__init__(clone, items, *extra_arguments)
        if type(value) is not base:
            self._copy_attributes(clone, value, object_depth)
        return clone

    def _copy_object(self, value: Any, object_depth: int, always: bool) -> Any:
        """Copy an object by its attributes. Unless `always`, one that holds nothing to convert is returned itself."""
        kind = type(value)
        conversions_before = self._conversions
        if hasattr(kind, "__del__"):  # a copy would release what the original owns
            return value
        source = value
        if hasattr(kind, "__copy__") and hasattr(kind, "to"):
            # Its own way of copying may mend references, as those of torch_geometric's stores to their graph.
            source = copy.copy(value)
        clone = source
        if source is value:
            base: Any = types.SimpleNamespace if isinstance(value, types.SimpleNamespace) else object
            try:
                clone = base.__new__(kind)
            except TypeError:
                return self._copy_native(value, object_depth)
        self._seen[id(value)] = (value, clone)
        self._copy_attributes(clone, source, object_depth)
        if self._conversions > conversions_before:
            return clone
        if always and _has_attributes(value):
            return clone
        return value

    def _copy_native(self, value: Any, object_depth: int) -> Any:
        """An object that is written in C hides its fields. Only a mapping, like ``MappingProxyType``, can be copied."""
        if not isinstance(value, Mapping):
            return value
        kind: Any = type(value)
        conversions_before = self._conversions
        items = self.visit(dict(value), object_depth)
        if self._conversions > conversions_before:
            return kind(items)
        return value

    def _copy_attributes(self, clone: Any, source: Any, object_depth: int) -> None:
        """Give `clone` the converted contents of the ``__dict__`` and the slots of `source`."""
        kind: type = type(source)
        if kind.__dictoffset__:  # its instances have a __dict__
            attributes = vars(source)
            if attributes is source:  # a dict whose keys are its attributes
                object.__setattr__(clone, "__dict__", clone)
            else:
                vars(clone).update({name: self.visit(item, object_depth) for name, item in tuple(attributes.items())})
        for slot in _slots_of(kind):
            try:
                item = slot.__get__(source)
            except AttributeError:  # it was never set
                continue
            item = self.visit(item, object_depth)
            with contextlib.suppress(AttributeError):  # it is read-only
                slot.__set__(clone, item)


def _is_array(kind: type) -> bool:
    base_name = _ARRAY_BASE_NAMES.get(package_of(kind.__module__))
    if base_name is None:
        return issubclass(kind, _ARRAYS)
    return any(base.__name__ == base_name for base in kind.__mro__)


def _has_attributes(value: Any) -> bool:
    kind: type = type(value)
    if _slots_of(kind):
        return True
    return bool(kind.__dictoffset__) and bool(vars(value))


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: type) -> tuple[Any, ...]:
    """The descriptors of the slots of a class and of its bases."""
    return tuple(
        member
        for base in kind.__mro__
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and name not in ("__dict__", "__weakref__")
    )
