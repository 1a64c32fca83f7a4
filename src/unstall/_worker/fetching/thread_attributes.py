"""Makes single attributes safe for loading threads, on objects that all of them share.

The object keeps its identity and its type: a descriptor on its class takes over the attribute. That changes the class
for good, so only a worker may do it. Threads other than the loading ones use the attribute as it is.

A library's scratch attribute gets a value for each thread. That would be wrong for any other, which may describe
something that stays shared, such as an open decoder. So calls take turns with those: see `attribute_lock`.
"""

import threading
from typing import Any

from unstall._inspect import children
from unstall._inspect.kinds import NotInspected
from unstall._worker.fetching.attribute_lock import LockedAttribute

_ABSENT = object()
_thread = threading.local()  # a loading thread has `values`: its own, by the owner's id and the attribute's name


def begin_loading_thread() -> None:
    """Make the calling thread one that the descriptors act for."""
    _thread.values = {}


class _ThreadAttribute(NotInspected):
    """One attribute of one class. For all but the `owners` it is an ordinary one."""

    def __init__(self, name: str, inherited: Any) -> None:
        self.owners: dict[int, Any] = {}  # by id. They are kept, so that their ids are not used again
        self.separated: set[int] = set()  # the ids of the owners for which each thread has a value
        self.locked: dict[int, LockedAttribute] = {}  # by the id of an owner
        self._name = name
        self._default: Any = inherited._default if type(inherited) is _ThreadAttribute else inherited

    def __get__(self, instance: Any, cls: type | None = None) -> Any:
        value = self._default
        if instance is not None:
            locked = self._locked(instance)
            if locked is not None:
                present = children.attributes_of(instance).get(self._name, value)
                locked.before_read(is_empty=present is None or present is _ABSENT)
            value = children.attributes_of(instance).get(self._name, value)
            values = self._own_values(instance)
            if values is not None:
                key = (id(instance), self._name)
                if key not in values and type(value) is dict:  # which calls may edit
                    values[key] = value.copy()
                value = values.get(key, value)
        if value is _ABSENT:
            raise AttributeError(f"{type(instance).__name__!r} object has no attribute {self._name!r}")
        return value

    def __set__(self, instance: Any, value: Any) -> None:
        values = self._own_values(instance)
        if values is not None:
            values[id(instance), self._name] = value
            return
        attributes = children.attributes_of(instance)
        locked = self._locked(instance)
        is_workers_own = locked is not None or threading.current_thread() is threading.main_thread()
        if is_workers_own and id(instance) in self.locked:
            self.locked[id(instance)].was_assigned = True
        if locked is not None:
            old = attributes.get(self._name)
            locked.before_write(is_replacing=old is not None and old is not value)
        attributes[self._name] = value

    def __delete__(self, instance: Any) -> None:
        self.__get__(instance)  # which raises if there is none
        self.__set__(instance, _ABSENT)
        if self._own_values(instance) is None:
            del children.attributes_of(instance)[self._name]

    def _own_values(self, instance: Any) -> dict[tuple[int, str], Any] | None:
        return getattr(_thread, "values", None) if id(instance) in self.separated else None

    def _locked(self, instance: Any) -> LockedAttribute | None:
        return self.locked.get(id(instance)) if hasattr(_thread, "values") else None


def separate_for_threads(owner: Any, name: str) -> None:
    """From now on, what a loading thread assigns to this scratch attribute only that thread sees."""
    descriptor = _take_over(owner, name)
    if descriptor is not None:
        descriptor.separated.add(id(owner))


def lock_for_threads(owner: Any, name: str, locked: LockedAttribute) -> bool:
    """From now on, tell `locked` before a loading thread uses this attribute. Returns False if that cannot be done."""
    descriptor = _take_over(owner, name)
    if descriptor is not None:
        descriptor.locked[id(owner)] = locked
    return descriptor is not None


def _take_over(owner: Any, name: str) -> _ThreadAttribute | None:
    cls = type(owner)
    descriptor = vars(cls).get(name)
    if type(descriptor) is not _ThreadAttribute:
        inherited = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), _ABSENT)
        if hasattr(type(inherited), "__get__") and type(inherited) is not _ThreadAttribute:  # a slot or a property
            return None
        descriptor = _ThreadAttribute(name, inherited)
        try:
            type.__setattr__(cls, name, descriptor)
        except TypeError:  # a built-in class
            return None
    descriptor.owners[id(owner)] = owner
    return descriptor
