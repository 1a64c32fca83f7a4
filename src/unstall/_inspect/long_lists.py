"""Finds a dataset's long lists and every reference to them, and tells which ones ``pack`` can replace with copies."""

import argparse
import collections
import dataclasses
import itertools
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from unstall._inspect import children
from unstall._inspect.kinds import PRIMITIVES, Kind, kind_of
from unstall._inspect.ownership import is_core_module, is_user_module
from unstall._util.lengths import length_or_zero
from unstall._util.package import package_of

# A shorter list costs each worker little.
MIN_LENGTH = 1000
# So many items stand for a list.
_SAMPLED_ITEMS = 200
# An item with more parts than this takes longer to copy at each read than a cheap sample takes to load.
_MAX_PARTS_PER_ITEM = 10_000
# So many bytes of an array or a tensor count as one part.
_BYTES_PER_PART = 4
# Visiting so many objects takes up to a few seconds.
_MAX_OBJECTS = 3_000_000
_KINDS_NOT_ENTERED = (
    Kind.FUNCTION,
    Kind.WRAPPER,
    Kind.CLASS,
    Kind.MODULE,
    Kind.TEXT,
    Kind.CONSTANT,
    Kind.LOGGER,
    Kind.ARROW,
)


class Reference(NamedTuple):
    """An attribute of an object, or an entry of a container, on the way from the dataset to a list."""

    holder: Any
    key: Any
    is_attribute: bool
    parent: "Reference | None"  # the reference to the holder, or None if the holder is the dataset

    def path(self) -> str:
        """The way from the dataset, such as ``splits['train']``."""
        parent_path = "" if self.parent is None else self.parent.path()
        step = f".{self.key}" if self.is_attribute else f"[{self.key!r}]"
        return (parent_path + step).removeprefix(".")

    def chain(self) -> Iterator["Reference"]:
        """This reference, and then each parent up to the dataset."""
        reference: Reference | None = self
        while reference is not None:
            yield reference
            reference = reference.parent

    def can_be_set(self) -> bool:
        return self.is_attribute or isinstance(self.holder, list | dict)

    def set(self, value: Any) -> None:
        """Make it refer to another value. An attribute is set without calling the holder's ``__setattr__``."""
        if not self.is_attribute:
            self.holder[self.key] = value
            return
        attributes = children.attributes_of(self.holder)
        if self.key in attributes:
            attributes[self.key] = value
        else:  # it is a slot
            object.__setattr__(self.holder, self.key, value)


@dataclasses.dataclass
class LongList:
    """A list that is worth packing, as `find_long_lists` reports it to one call of ``pack``."""

    items: list[Any]  # the list itself
    mutable_parts: list[Any]  # what can be edited in a sample of the items
    references: list[Reference] = dataclasses.field(default_factory=list)  # the nearest to the dataset is first
    reason_to_keep: str | None = None  # why a copy must not replace it


def find_long_lists(dataset: Any) -> list[LongList]:
    """The dataset's lists of `MIN_LENGTH` items or more, at any depth, whose items are cheap to copy."""
    search = _ListSearch(dataset)
    search.run()
    long_lists = list(search.long_lists.values())
    shared = _shared_parts(long_lists)
    for long_list in long_lists:
        if any(id(part) in shared or id(part) in search.seen for part in long_list.mutable_parts):
            long_list.reason_to_keep = (
                "its items share parts that can be edited, with each other or with the rest of the dataset"
            )
        elif not all(reference.can_be_set() for reference in long_list.references):
            long_list.reason_to_keep = "a tuple holds it"
    return long_lists


class _QueuedHolder(NamedTuple):
    """An object whose members have yet to be searched."""

    holder: Any
    reference: Reference | None
    dataset_length: int  # of the nearest dataset on the way to it
    in_samples: bool  # it may be part of a sample, where the type of a list would show


class _ListSearch:
    """A breadth-first search of one dataset, which lives for one call of `find_long_lists`."""

    def __init__(self, dataset: Any) -> None:
        self.long_lists: dict[int, LongList] = {}  # by the id of the list
        self.seen = {id(dataset): dataset}  # the objects are kept, so that their ids are not used again
        self._dataset = dataset
        self._dataset_packages: set[str] = set()
        self._queue = collections.deque([_QueuedHolder(dataset, None, dataset_length=0, in_samples=False)])

    def run(self) -> None:
        while self._queue and len(self.seen) < _MAX_OBJECTS:
            self._search(*self._queue.popleft())

    def _search(self, holder: Any, parent: Reference | None, dataset_length: int, in_samples: bool) -> None:
        if holder is self._dataset or isinstance(holder, Dataset):
            dataset_length = length_or_zero(holder)
            in_samples = False
        elif not in_samples and isinstance(holder, list | tuple | dict):
            # A long container, or one with an entry for each sample, may hand its members out in samples.
            in_samples = len(holder) >= MIN_LENGTH or len(holder) == dataset_length
        if isinstance(holder, Dataset) and not is_core_module(type(holder).__module__):
            self._dataset_packages.add(package_of(type(holder).__module__))

        for key, value, is_attribute in _members(holder, with_attributes=self._may_replace_attributes(holder)):
            if id(value) not in self.seen:
                self.seen[id(value)] = value
                long_list = None if in_samples else _as_long_list(value)
                if long_list is not None:
                    self.long_lists[id(value)] = long_list
                elif not _holds_only_primitives(value):
                    reference = Reference(holder, key, is_attribute, parent)
                    self._queue.append(_QueuedHolder(value, reference, dataset_length, in_samples))
            if id(value) in self.long_lists:
                self.long_lists[id(value)].references.append(Reference(holder, key, is_attribute, parent))

    def _may_replace_attributes(self, holder: Any) -> bool:
        """False for the objects of other libraries, which may need real lists in code that cannot be read."""
        if isinstance(holder, Dataset | types.SimpleNamespace | argparse.Namespace):
            return True
        module = type(holder).__module__
        return is_user_module(module) or package_of(module) in self._dataset_packages


def _holds_only_primitives(value: Any) -> bool:
    """A short cut for the commonest objects, which lead nowhere."""
    return type(value) in (dict, list, tuple) and PRIMITIVES.issuperset(map(type, children.child_values(value)))


def _members(holder: Any, *, with_attributes: bool) -> Iterator[tuple[Any, Any, bool]]:
    """For each child that is not a primitive: its key, its value, and whether it is an attribute."""
    if kind_of(type(holder)) in _KINDS_NOT_ENTERED:
        return
    for key, value in children.keyed_items(holder):
        if type(value) not in PRIMITIVES:
            yield key, value, False
    if with_attributes:
        for name, value in [*children.attributes_of(holder).items(), *children.slots_of(holder)]:
            if type(value) not in PRIMITIVES:
                yield name, value, True


def _as_long_list(value: Any) -> LongList | None:
    """None unless the value is a long list whose items are light, and hold no datasets."""
    if type(value) is not list or len(value) < MIN_LENGTH:
        return None
    positions = _sampled_positions(len(value))
    max_weight = _MAX_PARTS_PER_ITEM * len(positions)
    weight = 0
    mutable_parts = []
    for position in positions:
        for part in _parts_of(value[position]):
            weight += _weight(part)
            if isinstance(part, Dataset) or weight > max_weight:
                return None
            if type(part) not in PRIMITIVES and not isinstance(part, tuple | frozenset):
                mutable_parts.append(part)
    return LongList(value, mutable_parts)


def _sampled_positions(length: int) -> list[int]:
    """Evenly spread pairs of neighbours, since neighbours are the likeliest to share parts."""
    positions = []
    for position in range(0, length - 1, 2 * length // _SAMPLED_ITEMS):
        positions += [position, position + 1]
    return positions


def _parts_of(item: Any) -> Iterator[Any]:
    """The item, and each object inside it that is not a primitive, once."""
    pending = [item]
    seen: set[int] = set()
    while pending:
        part = pending.pop()
        if id(part) in seen or kind_of(type(part)) in _KINDS_NOT_ENTERED:
            continue
        seen.add(id(part))
        yield part
        pending += [value for _, value, _ in _members(part, with_attributes=True)]


def _weight(part: Any) -> int:
    """What it costs to copy one object, counted in parts."""
    is_dense_tensor = isinstance(part, torch.Tensor) and part.layout is torch.strided
    if is_dense_tensor or isinstance(part, np.ndarray):
        return 1 + int(part.nbytes) // _BYTES_PER_PART
    if isinstance(part, list | tuple | dict | set):
        return 1 + len(part)
    return 1


def _shared_parts(long_lists: list[LongList]) -> set[int]:
    """The ids of the sampled parts that turn up twice: among the sampled parts, or among the items of all the lists."""
    part_counts = collections.Counter(id(part) for long_list in long_lists for part in long_list.mutable_parts)
    if not part_counts:
        return set()
    items = itertools.chain.from_iterable(long_list.items for long_list in long_lists)
    item_counts = collections.Counter(filter(part_counts.__contains__, map(id, items)))  # in C: there may be millions
    return _repeated(part_counts) | _repeated(item_counts)


def _repeated(counts: collections.Counter[int]) -> set[int]:
    return {object_id for object_id, count in counts.items() if count > 1}
