"""Decides whether ``collate_fn`` could tell a pickled copy of a sample from the sample."""

import collections
import enum
import functools
import pickle
import sys
import types
from collections.abc import Container, Iterable
from typing import Any

import numpy as np
import torch

from unstall._errors import Raised
from unstall._inspect.fingerprint import reachable_values
from unstall._inspect.kinds import PRIMITIVES, attributes_of
from unstall._inspect.visits import slots_of
from unstall._transport.pickling import dumps

_PICKLED_BY_NAME = (enum.Enum, type, types.FunctionType, types.BuiltinFunctionType, torch.dtype, torch.layout)
_VALUES = (torch.Tensor, torch.TypedStorage, torch.UntypedStorage, np.ndarray, np.generic, np.dtype, tuple)

# A sample, and the numbers of the dataset's objects that are in it. Every worker numbers those objects alike.
Wrapped = tuple[Any, list[int]]


class NotCopyableError(Exception):
    """``collate_fn`` could tell copies of the samples from the samples."""


def has_identity(value: Any, held_by_dataset: Container[int]) -> bool:
    """Whether a copy of this object would not equal it, in a way that any collation could notice."""
    if isinstance(value, _VALUES + _PICKLED_BY_NAME):
        return False
    if isinstance(value, getattr(sys.modules.get("PIL.ImageFile"), "ImageFile", ())):  # a copy has no file name
        return True
    kind = type(value)
    if kind.__eq__ is not object.__eq__:  # type: ignore[comparison-overlap]
        return False
    is_marker = kind is object or getattr(value, "__dict__", None) == {}
    return is_marker or id(value) in held_by_dataset


class CopyCheck:
    """Looks for what the user's own ``collate_fn`` could notice, and the default one cannot."""

    def __init__(self, collate_fn: Any, held_by_dataset: Iterable[int]) -> None:
        self._collate_fn = collate_fn
        self._held_by_dataset = held_by_dataset
        self._complete_copies: set[tuple[Any, ...]] = set()  # each is a class, with its attributes' names and types

    @functools.cached_property
    def _markers(self) -> dict[int, Any]:
        """The values that ``collate_fn`` could test for with ``is``, such as ``np.nan``, by their ids."""
        return {id(value): value for value in reachable_values(self._collate_fn) if not _unpickles_as_itself(value)}

    @functools.cached_property
    def _numbers(self) -> dict[int, int]:
        """A number for the id of each object that the dataset holds."""
        return {held: number for number, held in enumerate(self._held_by_dataset)}

    def wrap(self, sample: Any) -> Wrapped:
        """What to send to the worker that collates. Raises `NotCopyableError` if a copy will not do."""
        parts: dict[int, Any] = {}  # the values are kept, so that their ids are not used again
        if self._would_differ(sample, parts):
            raise NotCopyableError
        held = parts.keys() & self._numbers.keys()
        return sample, [self._numbers[key] for key in held if type(parts[key]) is not tuple]

    @staticmethod
    def unwrap(received: list[Wrapped | Raised]) -> list[Any]:
        """The samples of a batch. Raises `NotCopyableError` if two of them have copies of one object."""
        numbers = [number for one in received if not isinstance(one, Raised) for number in one[1]]
        if len(set(numbers)) < len(numbers):
            raise NotCopyableError
        return [one if isinstance(one, Raised) else one[0] for one in received]

    def _would_differ(self, sample: Any, seen: dict[int, Any]) -> bool:
        """Whether ``collate_fn`` could give another result for a copy. It adds the sample's objects to `seen`."""
        allocations: set[int] = set()
        groups: list[Any] = [[sample]]
        while groups:
            group = groups.pop()
            if not self._markers.keys().isdisjoint(map(id, group)):
                return True
            if PRIMITIVES.issuperset(map(type, group)):
                continue
            for value in group:
                if type(value) in PRIMITIVES or id(value) in seen or isinstance(value, _PICKLED_BY_NAME):
                    continue
                seen[id(value)] = value
                if isinstance(value, set | frozenset) and _changes_order(value):
                    return True
                if allocation := _allocation_of(value):
                    if allocation in allocations:  # an edit to one copy would not show in the other
                        return True
                    allocations.add(allocation)
                attributes = _attributes_and_slots(value)
                if attributes and self._loses_attributes(value, attributes):
                    return True
                groups += filter(None, (attributes.values(), _items_of(value)))
        return False

    def _loses_attributes(self, value: Any, attributes: dict[str, Any]) -> bool:
        if isinstance(value, np.ndarray):  # NumPy gives the copy default attributes, which may look right at first
            return True
        fields = _names_and_types(attributes)
        if (type(value), fields) not in self._complete_copies:
            if not fields <= _names_and_types(_attributes_and_slots(pickle.loads(dumps(value)))):
                return True
            self._complete_copies.add((type(value), fields))
        return False


def _unpickles_as_itself(value: Any) -> bool:
    """Python keeps one None, and one of each small integer, single letter and empty tuple."""
    if type(value) in PRIMITIVES or (type(value) is tuple and not value):
        return pickle.loads(pickle.dumps(value)) is value
    return isinstance(value, _PICKLED_BY_NAME)


def _changes_order(members: Iterable[Any]) -> bool:
    """A set's order depends on how it was built, and pickle builds it anew."""
    return list(map(id, set(iter(members)))) != list(map(id, members))


def _attributes_and_slots(value: Any) -> dict[str, Any]:
    return {**attributes_of(value), **dict(slots_of(value))}


def _items_of(value: Any) -> Any:
    if isinstance(value, dict):
        return dict.values(value)
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return value.ravel().tolist()
    return value if isinstance(value, list | tuple | set | frozenset | collections.deque) else ()


def _names_and_types(attributes: dict[str, Any]) -> frozenset[tuple[str, type]]:
    return frozenset((name, type(value)) for name, value in attributes.items())


def _allocation_of(value: Any) -> int:
    """Where the memory starts that a tensor or an array is a view of. 0 for anything else."""
    while isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray | torch.Tensor):
        value = value.base
    if isinstance(value, np.ndarray):
        return int(value.ctypes.data) if value.size else 0
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and value.numel():
        return int(value.untyped_storage().data_ptr())
    return 0
