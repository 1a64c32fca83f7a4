"""Gives each loading thread its own value of an attribute, on an object that all of them share.

The object keeps its identity and its type: a descriptor on its class takes over the attribute. That changes the class
for good, so only a worker may do it.
"""

import threading
from collections.abc import Callable
from typing import Any

from unstall._inspect import children
from unstall._inspect.kinds import NotInspected

_ABSENT = object()
_thread = threading.local()  # a loading thread has `values`: its own, by the owner's id and the attribute's name


def begin_loading_thread() -> None:
    """Make the calling thread one that has its own values. Any other reads and writes the object's."""
    _thread.values = {}


class _ThreadAttribute(NotInspected):
    """One attribute of one class. For all but the `owners` it is an ordinary one."""

    def __init__(self, name: str, inherited: Any) -> None:
        self.owners: dict[int, Any] = {}  # by id. They are kept, so that their ids are not used again
        self.on_write: dict[int, Callable[[], None]] = {}  # by the id of an owner, until its first write
        self.copied: set[int] = set()  # the ids of the owners whose value is a container that calls edit
        self._name = name
        self._default: Any = inherited._default if type(inherited) is _ThreadAttribute else inherited

    def __get__(self, instance: Any, cls: type | None = None) -> Any:
        value = self._default
        if instance is not None:
            value = children.attributes_of(instance).get(self._name, value)
            values = self._own_values(instance)
            if values is not None:
                key = (id(instance), self._name)
                if key not in values and id(instance) in self.copied and type(value) is dict:
                    values[key] = value.copy()
                value = values.get(key, value)
        if value is _ABSENT:
            raise AttributeError(self._name)
        return value

    def __set__(self, instance: Any, value: Any) -> None:
        values = self._own_values(instance)
        if values is None:
            children.attributes_of(instance)[self._name] = value
            return
        values[id(instance), self._name] = value
        on_write = self.on_write.pop(id(instance), None)
        if on_write is not None:
            on_write()

    def __delete__(self, instance: Any) -> None:
        self.__get__(instance)  # which raises if there is none
        if self._own_values(instance) is None:
            del children.attributes_of(instance)[self._name]
        else:
            self.__set__(instance, _ABSENT)

    def _own_values(self, instance: Any) -> dict[tuple[int, str], Any] | None:
        return getattr(_thread, "values", None) if id(instance) in self.owners else None


def separate_for_threads(owner: Any, name: str, on_write: Callable[[], None] | None) -> bool:
    """From now on, what a loading thread assigns to this attribute only that thread sees. Returns False if it cannot.

    `on_write` is called at the first such assignment. None means that the attribute is scratch: nobody need be told,
    and each thread also gets its own copy of a dict that is there.
    """
    cls = type(owner)
    inherited = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), _ABSENT)
    attribute = vars(cls).get(name)
    if type(attribute) is not _ThreadAttribute:
        if hasattr(type(inherited), "__get__") and type(inherited) is not _ThreadAttribute:  # a slot or a property
            return False
        attribute = _ThreadAttribute(name, inherited)
        try:
            type.__setattr__(cls, name, attribute)
        except TypeError:  # a built-in class
            return False
    if on_write is None:
        attribute.copied.add(id(owner))
    else:
        attribute.on_write[id(owner)] = on_write
    attribute.owners[id(owner)] = owner
    return True
