"""Finds a dataset's long lists and everything that holds them, and tells which can be swapped for copies."""

import argparse
import collections
import dataclasses
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from unstall._inspect import code, kinds
from unstall._inspect.kinds import PRIMITIVES, Kind
from unstall._inspect.visits import slots_of
from unstall._util.lengths import length_or_zero
from unstall._util.package import package_of

# A shorter list costs each worker little.
SHORTEST = 1000
# So many items stand for a list.
_SAMPLED = 200
# An item with more parts than this takes longer to copy at each read than a cheap sample takes to load.
_MOST_PARTS = 10_000
_BYTES_IN_A_PART = 4
# Up to a few seconds' worth.
_MOST_VISITED = 3_000_000
_DEFINITIONS = (Kind.FUNCTION, Kind.WRAPPER, Kind.CLASS, Kind.MODULE, Kind.TEXT, Kind.CONSTANT, Kind.LOGGER, Kind.ARROW)


class Reference(NamedTuple):
    """An attribute of an object, or an entry of a container."""

    holder: Any
    key: Any
    is_attribute: bool
    above: "Reference | None"

    def path(self) -> str:
        above = "" if self.above is None else self.above.path()
        return (f"{above}.{self.key}" if self.is_attribute else f"{above}[{self.key!r}]").removeprefix(".")

    def lineage(self) -> Iterator["Reference"]:
        place: Reference | None = self
        while place is not None:
            yield place
            place = place.above

    def can_be_set(self) -> bool:
        return self.is_attribute or isinstance(self.holder, list | dict)

    def set(self, value: Any) -> None:
        if not self.is_attribute:
            self.holder[self.key] = value
        elif self.key in (attributes := kinds.attributes_of(self.holder)):
            attributes[self.key] = value
        else:
            object.__setattr__(self.holder, self.key, value)


@dataclasses.dataclass
class Found:
    items: list[Any]
    parts: list[Any]  # what can be edited in a sample of the items
    places: list[Reference]
    objection: str | None = None


def find_lists(dataset: Any) -> list[Found]:
    found: dict[int, Found] = {}
    seen = {id(dataset): dataset}
    queue: collections.deque[tuple[Any, Reference | None, int, bool]] = collections.deque([(dataset, None, 0, False)])
    packages: set[str] = set()
    while queue and len(seen) < _MOST_VISITED:
        holder, above, length, in_samples = queue.popleft()
        if holder is dataset or isinstance(holder, Dataset):
            length, in_samples = length_or_zero(holder), False
        elif isinstance(holder, list | tuple | dict):  # its members may go out in samples, where their type shows
            in_samples = in_samples or len(holder) >= SHORTEST or len(holder) == length
        if isinstance(holder, Dataset) and not code.is_foundation(type(holder).__module__):
            packages.add(package_of(type(holder).__module__))
        for is_attribute, key, value in _members(holder, _may_enter(holder, packages)):
            if id(value) not in seen:
                seen[id(value)] = value
                is_long = type(value) is list and len(value) >= SHORTEST
                if is_long and not in_samples and (parts := _sample_parts(value)) is not None:
                    found[id(value)] = Found(value, parts, [])
                elif not _is_flat(value):
                    queue.append((value, Reference(holder, key, is_attribute, above), length, in_samples))
            if id(value) in found:
                found[id(value)].places.append(Reference(holder, key, is_attribute, above))
    shared = _shared_between(list(found.values()))
    for one in found.values():
        if any(id(part) in shared or id(part) in seen for part in one.parts):
            one.objection = "its items share parts that can be edited, with each other or with the rest of the dataset"
        elif not all(place.can_be_set() for place in one.places):
            one.objection = "a tuple holds it"
    return list(found.values())


def _may_enter(value: Any, packages: set[str]) -> bool:
    """Other libraries' objects may need real lists, in code that cannot be read."""
    module = type(value).__module__
    is_known = isinstance(value, Dataset | types.SimpleNamespace | argparse.Namespace)
    return is_known or code.is_own(module) or package_of(module) in packages


def _is_flat(value: Any) -> bool:
    """A short cut for the commonest objects, which lead nowhere."""
    members = value.values() if type(value) is dict else value
    return type(value) in (dict, list, tuple) and PRIMITIVES.issuperset(map(type, members))


def _members(holder: Any, with_attributes: bool) -> Iterator[tuple[bool, Any, Any]]:
    """Whether it is an attribute, its key and its value, for each member that is not a primitive."""
    if kinds.kind_of(type(holder)) in _DEFINITIONS:
        return
    entries: Iterable[tuple[Any, Any]] = ()
    if isinstance(holder, dict):
        entries = dict.items(holder)
    elif isinstance(holder, list | tuple | set | frozenset | collections.deque):
        entries = enumerate(holder)
    yield from ((False, key, value) for key, value in entries if type(value) not in PRIMITIVES)
    if with_attributes:
        for key, value in [*kinds.attributes_of(holder).items(), *slots_of(holder)]:
            if type(value) not in PRIMITIVES:
                yield True, key, value


def _sample_parts(items: list[Any]) -> list[Any] | None:
    """None if the items are too heavy, or are datasets. Neighbours are sampled together, as the likeliest to share."""
    places = [place + step for place in range(0, len(items) - 1, 2 * len(items) // _SAMPLED) for step in (0, 1)]
    parts, weight = [], 0
    for place in places:
        pending, own = [items[place]], set[int]()
        while pending:
            part = pending.pop()
            if id(part) in own or kinds.kind_of(type(part)) in _DEFINITIONS:
                continue
            own.add(id(part))
            weight += _weight(part)
            if isinstance(part, Dataset) or weight > _MOST_PARTS * len(places):
                return None
            if type(part) not in PRIMITIVES and not isinstance(part, tuple | frozenset):
                parts.append(part)
            pending += [value for _, _, value in _members(part, with_attributes=True)]
    return parts


def _weight(part: Any) -> int:
    if isinstance(part, np.ndarray) or (isinstance(part, torch.Tensor) and part.layout is torch.strided):
        return 1 + part.nbytes // _BYTES_IN_A_PART
    return 1 + len(part) if isinstance(part, list | tuple | dict | set) else 1


def _shared_between(lists: list[Found]) -> set[int]:
    """The ids of sampled parts that turn up twice: in the samples, or as an item of any list."""
    counts = collections.Counter(id(part) for one in lists for part in one.parts)
    shared = {number for number, count in counts.items() if count > 1}
    if counts:
        items = itertools.chain.from_iterable(one.items for one in lists)
        as_items = collections.Counter(filter(counts.__contains__, map(id, items)))
        shared |= {number for number, count in as_items.items() if count > 1}
    return shared
