"""Tells within microseconds whether loading has assigned to anything that the dataset holds, and names it.

A snapshot remembers which object each attribute, entry and variable referred to. The garbage collector can list all
of those in one call, so comparing them needs no loop in Python.
"""

import collections
import contextlib
import gc
import itertools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from unstall import _torch
from unstall._inspect import children, kinds
from unstall._inspect.kinds import PRIMITIVES, Kind, kind_of
from unstall._inspect.mappings import is_shared
from unstall._inspect.scratch import scratch_attributes
from unstall._inspect.shallow import ShallowFingerprint, digest_of_items, is_library_cache, namespace_of
from unstall._inspect.visits.containers import MAX_SHORT_LENGTH
from unstall._util.package import package_of

# These keep a comparison within a few tenths of a millisecond. The objects nearest to the dataset come first.
_MAX_OBJECTS = 10_000
_MAX_SUMMARIES = 256
_MAX_ARRAY_BYTES = 1024
_MAX_LIST_LENGTH = 1 << 17

_ABSENT = object()
_CONTAINER_TYPES = (dict, list, set, collections.deque)


Place = tuple[int, Any]  # an owner's id, and a key


class Change(NamedTuple):
    """Something that is no longer as it was."""

    owner: Any  # an object, a container, a function, a class or a module's globals
    key: Any = _ABSENT  # the attribute, entry or variable; absent if it is the owner's contents as a whole
    is_table: bool = False  # the owner is a long container

    @property
    def place(self) -> Place:
        """What two changes have in common if the same thing changed."""
        return id(self.owner), self.key

    @property
    def is_attribute(self) -> bool:
        """Whether it is an attribute or a variable, and not an entry of a container."""
        is_container = issubclass(type(self.owner), (dict, *children.COLLECTION_TYPES))
        return type(self.key) is str and (not is_container or children.is_globals(self.owner))


class Snapshot:
    """The state of the objects that a shallow walk has reached. Whoever took it owns it.

    It does not see edits within large arrays, within the items of long containers, or within compiled objects.
    """

    def __init__(self, fingerprint: ShallowFingerprint, on_handle: Callable[[Any], object] = lambda _: None) -> None:
        """`on_handle` is called with each handle that is found to have been opened, perhaps more than once."""
        self._on_handle = on_handle
        self._known = fingerprint.objects
        self._variables = [(owner, namespace_of(owner), name) for owner, name in fingerprint.variables]
        self._owners: list[Any] = []
        self._holders: list[Any] = []  # the dicts, containers and cells that hold the owners' entries
        # The objects whose attributes are among the variables, each with its attributes and the names that it may have.
        self._named: list[tuple[Any, dict[str, Any], frozenset[str]]] = []
        self._summarised: list[Any] = []  # the objects that are compared by `_summary_of`
        for value in itertools.islice(fingerprint.objects.values(), _MAX_OBJECTS):
            with contextlib.suppress(Exception):  # the walk has found that it cannot be checked
                self._watch(value)
        del self._summarised[_MAX_SUMMARIES:]

        self._entries = list(map(entries_of, self._owners))
        self._values = self._read_variables()
        self._summaries = list(map(_summary_of, self._summarised))
        self._referents = self._read_referents()

    def _watch(self, value: Any) -> None:
        cls = type(value)
        kind = kind_of(cls)
        if issubclass(cls, _CONTAINER_TYPES) and cls.__dictoffset__:
            self._watch_by_name(value, ignored=frozenset())
        if _needs_summary(value, kind):
            self._summarised.append(value)
        elif kind is Kind.FUNCTION:
            self._owners.append(value)
            self._holders += [vars(value), *(value.__closure__ or ())]
        elif issubclass(cls, _CONTAINER_TYPES):
            self._owners.append(value)
            self._holders.append(value)
        elif (kind is Kind.ATTRIBUTES and not _keeps_private_caches(value)) or cls is types.SimpleNamespace:
            self._watch_attributes(value)

    def _watch_attributes(self, value: Any) -> None:
        scratch = scratch_attributes(type(value))
        if scratch:
            self._watch_by_name(value, ignored=scratch)
            return
        self._owners.append(value)
        self._holders.append(children.attributes_of(value))
        if hasattr(type(value), "__slots__"):
            self._holders.append(value)

    def _watch_by_name(self, value: Any, ignored: frozenset[str]) -> None:
        attributes = children.attributes_of(value)
        self._variables += [(value, attributes, name) for name in attributes if name not in ignored]
        self._named.append((value, attributes, ignored.union(attributes)))

    def _read_variables(self) -> list[Any]:
        return [namespace.get(name, _ABSENT) for _, namespace, name in self._variables]

    def _read_referents(self) -> list[Any]:
        return gc.get_referents(*self._holders) + self._read_variables()

    def changes(self) -> list[Change]:
        """Return what has changed. Opening a handle is no change, and nor is assigning an equal number or string."""
        changes: list[Change] = []
        referents = self._read_referents()
        if len(referents) != len(self._referents) or not all(map(operator.is_, referents, self._referents)):
            changes += self._changed_entries()
            if not changes:
                self._referents = referents
        for owner, attributes, names in self._named:
            if not names.issuperset(attributes):
                added = {name: value for name, value in attributes.copy().items() if name not in names}
                changes += [Change(owner, name) for name, value in added.items() if self._differ(_ABSENT, value)]
        summaries = list(map(_summary_of, self._summarised))
        if summaries != self._summaries:
            compared = zip(self._summarised, self._summaries, summaries, strict=True)
            changed = [value for value, old, new in compared if old != new]
            changes += [Change(value, is_table=issubclass(type(value), _CONTAINER_TYPES)) for value in changed]
        return changes

    def _changed_entries(self) -> Iterator[Change]:
        for owner, old_entries in zip(self._owners, self._entries, strict=True):
            new_entries = entries_of(owner)
            keys = [
                key
                for key in old_entries | new_entries
                if self._differ(old_entries.get(key, _ABSENT), new_entries.get(key, _ABSENT))
            ]
            yield from (Change(owner, key) for key in keys)
            is_reordered = len(old_entries) == len(new_entries) and list(old_entries) != list(new_entries)
            if is_reordered and not keys and issubclass(type(owner), dict):
                yield Change(owner)
        for (owner, _, name), old, new in zip(self._variables, self._values, self._read_variables(), strict=True):
            if self._differ(old, new):
                yield Change(owner, name)

    def _differ(self, old: Any, new: Any) -> bool:
        if old is new:
            return False
        if type(new) in PRIMITIVES:
            return type(old) is not type(new) or bool(old != new)
        if type(old) is tuple and type(new) is tuple and len(old) == len(new):
            return any(map(self._differ, old, new))
        is_new_value = (old is None or old is _ABSENT) and id(new) not in self._known
        if is_new_value and kinds.looks_like_handle(new, self._known):
            self._on_handle(new)
            return False
        return True


def entries_of(owner: Any) -> dict[Any, Any]:
    """Return a container's items, a function's attributes and closure, or any other object's attributes, by key."""
    cls = type(owner)
    if issubclass(cls, dict):
        return children.stored_entries(owner)
    if issubclass(cls, set):
        return {id(item): item for item in children.stored_items(owner)}
    if issubclass(cls, children.COLLECTION_TYPES):
        return dict(enumerate(children.stored_items(owner)))
    if cls is types.FunctionType:
        cells = zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True)
        return {**vars(owner), **{name: next(iter(gc.get_referents(cell)), None) for name, cell in cells}}
    return {**children.attributes_of(owner), **dict(children.slots_of(owner))}


def _keeps_private_caches(value: Any) -> bool:
    return kinds.is_known_handle(value) or package_of(type(value).__module__) == "pandas"


def _needs_summary(value: Any, kind: Kind) -> bool:
    if kind is Kind.TENSOR:
        with _torch.ignoring_tensor_subclasses():
            return value.layout is torch.strided and not is_shared(value)
    if kind is Kind.ARRAY:
        return type(value) is np.ndarray and value.nbytes <= _MAX_ARRAY_BYTES and kinds.sharing_of(value) is None
    if kind is Kind.WRAPPER:
        return hasattr(type(value), "cache_info") and not is_library_cache(value)
    return issubclass(type(value), _CONTAINER_TYPES) and children.stored_length(value) > MAX_SHORT_LENGTH


def _summary_of(value: Any) -> object:
    """Return something small that changes when a tensor, a small array, a long container or a cache does."""
    cls = type(value)
    if cls is np.ndarray:
        return value.tobytes()
    if issubclass(cls, torch.Tensor):
        return _torch.tensor_version(value)
    if not issubclass(cls, _CONTAINER_TYPES):
        return value.cache_info().currsize
    length = children.stored_length(value)
    if issubclass(cls, list) and length <= _MAX_LIST_LENGTH:
        return digest_of_items(value)
    return length
