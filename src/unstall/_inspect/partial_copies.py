"""Copies some of a dataset's objects, with those that lead to them, and shares all the rest. It runs no user code."""

import collections
import functools
import types
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from unstall._inspect import children
from unstall._inspect.kinds import PRIMITIVES, Kind, kind_of
from unstall._inspect.shallow import ShallowFingerprint
from unstall._inspect.snapshot import entries_of
from unstall._inspect.visits.containers import MAX_SHORT_LENGTH

_CONTAINERS = (list, tuple, set, dict, collections.deque, collections.OrderedDict, collections.defaultdict)


class CopyPlan:
    """The objects of one fingerprint that are to be copied. It lasts while copies are made."""

    def __init__(self, fingerprint: ShallowFingerprint) -> None:
        self.ids: set[int] = set()
        self._holders: dict[int, list[Any]] = collections.defaultdict(list)  # by an object's id, those that hold it
        states = _pickled_states(fingerprint)
        for holder in fingerprint.objects.values():
            if id(holder) not in states:
                for part in _parts_of(holder):
                    self._holders[id(part)].append(holder)
        # The code would go on finding the original of what a global, a class or a compiled object holds.
        self._fixed = {id(value) for value in fingerprint.variable_values()}
        for value_id, parent in fingerprint.parents.items():
            if parent is not None and value_id not in self._holders:
                self._fixed.add(value_id)

    def add(self, value: Any) -> bool:
        """Plan to copy an object and all that lead to it. Returns False, and plans nothing, if one cannot be copied."""
        found: set[int] = set()
        pending = [value]
        while pending:
            current = pending.pop()
            if id(current) in found or id(current) in self.ids:
                continue
            if id(current) in self._fixed or not _can_copy(current):
                return False
            found.add(id(current))
            pending += self._holders.get(id(current), ())
        self.ids |= found
        return True

    def copy(self, root: Any) -> Any:
        """Return a new copy of the fingerprint's root."""
        return _Copier(self.ids).copy(root)


def _pickled_states(fingerprint: ShallowFingerprint) -> set[int]:
    """The ids of the containers through which the walk has entered a partial or a namespace. No copy has those."""
    states = set()
    for value in fingerprint.objects.values():
        if type(value) is functools.partial:
            states |= {id(value.args), id(value.keywords)}
        if type(fingerprint.parents.get(id(value))) in (functools.partial, types.SimpleNamespace):
            is_part = any(part is value for part in _parts_of(fingerprint.parents[id(value)]))
            if not is_part:
                states.add(id(value))
    return states


def _can_copy(value: Any) -> bool:
    cls = type(value)
    if cls in _CONTAINERS:
        return len(value) <= MAX_SHORT_LENGTH
    if cls in (types.FunctionType, types.MethodType, functools.partial, np.ndarray, torch.Tensor):
        return True
    # The end of a copy must not close what the others still use.
    return (kind_of(cls) is Kind.ATTRIBUTES or cls is types.SimpleNamespace) and not hasattr(cls, "__del__")


def _parts_of(value: Any) -> Iterable[Any]:
    """The objects that a copy of this one would refer to."""
    parts: Iterable[Any] = ()
    if type(value) is types.MethodType:
        parts = (value.__func__, value.__self__)
    elif type(value) is functools.partial:
        parts = (value.func, *value.args, *value.keywords.values())
    elif _can_copy(value):
        parts = entries_of(value).values()
    return [part for part in parts if type(part) not in PRIMITIVES]


class _Copier:
    """Makes one copy. A mutable object's copy is noted before it is filled, since its parts may refer back to it."""

    def __init__(self, ids: set[int]) -> None:
        self._ids = ids
        self._copies: dict[int, Any] = {}  # by the id of the original

    def copy(self, value: Any) -> Any:
        if id(value) not in self._ids:
            return value
        if id(value) not in self._copies:
            self._copies.setdefault(id(value), self._make(value))
        return self._copies[id(value)]

    def _make(self, value: Any) -> Any:
        cls = type(value)
        if cls is tuple:
            return tuple(map(self.copy, value))
        if cls is types.MethodType:
            return types.MethodType(self.copy(value.__func__), self.copy(value.__self__))
        if cls is functools.partial:
            keywords = {name: self.copy(part) for name, part in value.keywords.items()}
            return functools.partial(self.copy(value.func), *map(self.copy, value.args), **keywords)
        if cls is torch.Tensor:
            return value.clone()
        if cls in (np.ndarray, set):
            return value.copy()
        if cls is types.FunctionType:
            return self._make_function(value)
        if cls in _CONTAINERS:
            return self._make_container(value)
        return self._make_instance(value)

    def _make_container(self, container: Any) -> Any:
        copied = container.copy()
        self._copies[id(container)] = copied
        for key, part in entries_of(container).items():
            copied[key] = self.copy(part)
        return copied

    def _make_instance(self, instance: Any) -> Any:
        cls = type(instance)
        copied = cls() if cls is types.SimpleNamespace else object.__new__(cls)
        self._copies[id(instance)] = copied
        for name, part in list(children.attributes_of(instance).items()):
            children.attributes_of(copied)[name] = self.copy(part)
        for name, part in children.slots_of(instance):
            object.__setattr__(copied, name, self.copy(part))
        return copied

    def _make_function(self, function: types.FunctionType) -> types.FunctionType:
        old_cells = function.__closure__ or ()
        cells = tuple(self._copies.setdefault(id(cell), types.CellType()) for cell in old_cells)
        copied = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
        copied.__kwdefaults__ = function.__kwdefaults__
        self._copies[id(function)] = copied
        entries = entries_of(function)
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            cell.cell_contents = self.copy(entries[name])
        vars(copied).update({name: self.copy(part) for name, part in vars(function).items()})
        return copied
