"""Decides whether ``collate_fn`` could tell a pickled copy of a sample from the sample.

A batch that is loaded in parts is collated from such copies. Where that could change the result, it is loaded whole.
"""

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
from unstall._inspect.children import attributes_of, slots_of
from unstall._inspect.fingerprint import reachable_values
from unstall._inspect.kinds import PRIMITIVES
from unstall._transport.pickling import dumps

_PICKLED_BY_NAME = (enum.Enum, type, types.FunctionType, types.BuiltinFunctionType, torch.dtype, torch.layout)
_VALUE_TYPES = (torch.Tensor, torch.TypedStorage, torch.UntypedStorage, np.ndarray, np.generic, np.dtype, tuple)

# A sample, and the numbers of the dataset's objects that are in it. Every worker numbers those objects alike.
# It is a plain tuple since one is pickled for each sample.
WrappedSample = tuple[Any, list[int]]


class NotCopyableError(Exception):
    """``collate_fn`` could tell copies of the samples from the samples, or no copies could be made."""


def has_identity(value: Any, held_by_dataset: Container[int]) -> bool:
    """Whether a copy of this object would not equal it, in a way that any collation could notice.

    `held_by_dataset` has the ids of the objects that the dataset can reach.
    """
    if isinstance(value, _VALUE_TYPES + _PICKLED_BY_NAME):
        return False
    image_file_type = getattr(sys.modules.get("PIL.ImageFile"), "ImageFile", ())
    if isinstance(value, image_file_type):  # a copy has no file name
        return True
    kind = type(value)
    if kind.__eq__ is not object.__eq__:  # type: ignore[comparison-overlap]
        return False
    is_sentinel = kind is object or getattr(value, "__dict__", None) == {}
    return is_sentinel or id(value) in held_by_dataset


class CopyCheck:
    """Looks in samples for what the user's own ``collate_fn`` could notice in a copy, and the default one cannot.

    A worker with such a ``collate_fn`` owns one for as long as it runs. The worker that loads a sample calls `wrap`,
    and the one that collates the batch calls `unwrap`.
    """

    def __init__(self, collate_fn: Any, held_by_dataset: Iterable[int]) -> None:
        """`held_by_dataset` has the ids of the objects that the dataset can reach, in the same order in each worker."""
        self._collate_fn = collate_fn
        self._held_by_dataset = held_by_dataset
        # The kinds of object whose copies keep every attribute. Each is a class, with its attributes' names and types.
        self._copied_completely: set[tuple[Any, ...]] = set()

    @functools.cached_property
    def _sentinels(self) -> dict[int, Any]:
        """The values that ``collate_fn`` could test for with ``is``, such as ``np.nan``, by their ids."""
        return {id(value): value for value in reachable_values(self._collate_fn) if not _unpickles_as_itself(value)}

    @functools.cached_property
    def _object_numbers(self) -> dict[int, int]:
        """A number for the id of each object that the dataset holds."""
        return {object_id: number for number, object_id in enumerate(self._held_by_dataset)}

    def wrap(self, sample: Any) -> WrappedSample:
        """Return what to send to the worker that collates. It raises `NotCopyableError` if a copy will not do."""
        objects: dict[int, Any] = {}  # the values are kept, so that their ids are not used again
        if self._would_differ(sample, objects):
            raise NotCopyableError
        held_ids = objects.keys() & self._object_numbers.keys()
        numbers = [self._object_numbers[held_id] for held_id in held_ids if type(objects[held_id]) is not tuple]
        return sample, numbers

    @staticmethod
    def unwrap(received: list[WrappedSample | Raised]) -> list[Any]:
        """Return the samples of a batch. It raises `NotCopyableError` if two of them have copies of one object."""
        samples = []
        all_numbers = []
        for wrapped in received:
            if isinstance(wrapped, Raised):
                samples.append(wrapped)
                continue
            sample, numbers = wrapped
            samples.append(sample)
            all_numbers += numbers
        if len(set(all_numbers)) < len(all_numbers):
            raise NotCopyableError
        return samples

    def _would_differ(self, sample: Any, seen: dict[int, Any]) -> bool:
        """Whether ``collate_fn`` could give another result for a copy. It adds the sample's objects to `seen`."""
        allocations: set[int] = set()
        # A container's members are taken as a group, so that a long list of numbers needs no loop in Python.
        groups: list[Any] = [[sample]]
        while groups:
            group = groups.pop()
            if not self._sentinels.keys().isdisjoint(map(id, group)):
                return True
            if PRIMITIVES.issuperset(map(type, group)):
                continue
            for value in group:
                if type(value) in PRIMITIVES or id(value) in seen or isinstance(value, _PICKLED_BY_NAME):
                    continue
                seen[id(value)] = value
                if isinstance(value, set | frozenset) and _changes_order(value):
                    return True
                allocation = _allocation_of(value)
                if allocation in allocations:  # an edit to one copy would not show in the other
                    return True
                if allocation:
                    allocations.add(allocation)
                attributes = _attributes_and_slots(value)
                if attributes and self._loses_attributes(value, attributes):
                    return True
                groups += filter(None, (attributes.values(), _items_of(value)))
        return False

    def _loses_attributes(self, value: Any, attributes: dict[str, Any]) -> bool:
        """Whether a copy would lack one of these attributes, or hold a value of another type in it."""
        if isinstance(value, np.ndarray):  # NumPy gives the copy default attributes, which may look right at first
            return True
        fields = _names_and_types(attributes)
        if (type(value), fields) in self._copied_completely:
            return False
        copied_fields = _names_and_types(_attributes_and_slots(pickle.loads(dumps(value))))
        if not fields <= copied_fields:
            return True
        self._copied_completely.add((type(value), fields))
        return False


def _unpickles_as_itself(value: Any) -> bool:
    """Whether a copy is the same object. Python keeps one None, and one of each small integer, letter and ``()``."""
    is_empty_tuple = type(value) is tuple and not value
    if type(value) in PRIMITIVES or is_empty_tuple:
        return pickle.loads(pickle.dumps(value)) is value
    return isinstance(value, _PICKLED_BY_NAME)


def _changes_order(members: Iterable[Any]) -> bool:
    """Whether a set's copy would iterate in another order. That depends on how it was built, and pickle rebuilds it."""
    rebuilt = set(iter(members))
    return list(map(id, rebuilt)) != list(map(id, members))


def _attributes_and_slots(value: Any) -> dict[str, Any]:
    return {**attributes_of(value), **dict(slots_of(value))}


def _items_of(value: Any) -> Any:
    """Return the members of a container, or the values of a dict. Anything else has none."""
    if isinstance(value, dict):
        return dict.values(value)
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return value.ravel().tolist()
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        return value
    return ()


def _names_and_types(attributes: dict[str, Any]) -> frozenset[tuple[str, type]]:
    return frozenset((name, type(value)) for name, value in attributes.items())


def _allocation_of(value: Any) -> int:
    """Return where the memory starts that a tensor or an array is a view of. For an empty one or anything else, 0."""
    while isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray | torch.Tensor):
        value = value.base
    if isinstance(value, np.ndarray) and value.size:
        return int(value.ctypes.data)
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and value.numel():
        return int(value.untyped_storage().data_ptr())
    return 0
