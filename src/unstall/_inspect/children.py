"""Lists an object's children: its attributes, its slots and its items. It imports neither torch nor NumPy.

The listings differ on purpose. The ``stored_`` ones, like those of attributes and slots, go round what a class
overrides, since running the user's code could be slow or change the object. `pickled_children` does the opposite, and
asks the object as pickle would.
"""

import collections
import contextlib
import functools
import itertools
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any

COLLECTION_TYPES = (list, tuple, set, frozenset, collections.deque)
_MAPPING_TYPES = (collections.OrderedDict, dict, types.MappingProxyType)  # OrderedDict first: it has its own order
_COUNTED_TYPES = (list, tuple, dict, set, frozenset)


def attributes_of(value: Any) -> Any:
    """The object's ``__dict__`` itself, or an empty dict if it has none. Its ``__getattribute__`` is not called."""
    try:
        if issubclass(type(value), threading.local):  # this thread's, which is the one that a fork keeps
            return threading.local.__getattribute__(value, "__dict__")
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def slots_of(value: Any) -> list[tuple[str, Any]]:
    """The name and value of each slot that is set, with those of the base classes."""
    slots = []
    for base in type(value).__mro__:
        if "__slots__" in vars(base):
            slots += _slots_declared_by(base, value)
    return slots


def stored_items(collection: Any) -> list[Any]:
    """The items of an instance of one of `COLLECTION_TYPES`, without calling a subclass's ``__iter__``."""
    base = _first_base(type(collection), COLLECTION_TYPES)
    return list(base.__iter__(collection))


def stored_entries(mapping: Any) -> dict[Any, Any]:
    """A plain copy of a dict or a mapping proxy.

    A subclass's own ``items`` is not called, since it may do much work: transformers' imports every model.
    """
    base = _first_base(type(mapping), _MAPPING_TYPES)
    return dict(base.items(mapping))


def stored_count(value: Any) -> int:
    """How many Python objects a list, tuple, dict, set or NumPy object array holds directly. 0 for anything else."""
    base = _first_base(type(value), _COUNTED_TYPES)
    if base is not None:
        return int(base.__len__(value))
    is_array = type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)
    if is_array and value.dtype == object:
        return int(value.size)
    return 0


def stored_length(value: Any) -> int:
    """As `stored_count`, but a deque is counted too."""
    if issubclass(type(value), collections.deque):
        return collections.deque.__len__(value)
    return stored_count(value)


def sample_items(container: Any, max_items: int) -> list[Any]:
    """Some of the objects that `stored_count` counts: evenly spread, or the first ones of a dict or a set."""
    cls = type(container)
    if issubclass(cls, dict):
        return list(itertools.islice(dict.values(container), max_items))
    if issubclass(cls, set | frozenset):
        return list(itertools.islice(container, max_items))
    step = max(1, stored_count(container) // max_items)
    spread = slice(0, step * max_items, step)
    base = _first_base(cls, (list, tuple))
    if base is not None:
        return list(base.__getitem__(container, spread))
    return list(container.flat[spread])


def keyed_items(value: Any) -> Iterable[tuple[Any, Any]]:
    """The keys and values of a dict, or the positions and items of a collection. Nothing for any other object.

    They are given lazily. A collection is read through its own ``__iter__``, so that the positions are those it shows.
    """
    if isinstance(value, dict):
        return dict.items(value)
    if isinstance(value, COLLECTION_TYPES):
        return enumerate(value)
    return ()


def child_values(value: Any) -> Iterable[Any]:
    """Without names: the items of a plain list or tuple, the values of a plain dict, or else the attributes."""
    if type(value) is list or type(value) is tuple:
        return value
    if type(value) is dict:
        return value.values()
    attributes: dict[str, Any] = getattr(value, "__dict__", {})  # a wrapper may pass on those of what it wraps
    return attributes.values()


def is_globals(value: Any) -> bool:
    """Whether this is the dict of a module's globals."""
    return type(value) is dict and "__builtins__" in value


def label_of(key: Any) -> str:
    """A key as a path shows it between brackets. Only a string's or an integer's repr is sure to run no user code."""
    return repr(key) if type(key) in (str, int) else "..."


def named_globals(function: types.FunctionType) -> list[tuple[str, Any]]:
    """The name and value of each global whose name a function mentions, even if only as an attribute."""
    namespace = function.__globals__
    return [(name, namespace[name]) for name in function.__code__.co_names if name in namespace]


def pickled_children(value: Any) -> Iterator[tuple[str, Any]]:
    """What pickling the object would go on to, each with its step of a path, such as ``.name`` or ``[0]``.

    This calls the user's ``__getstate__`` and the like. If that raises, the listing just ends.
    """
    with contextlib.suppress(Exception):
        if isinstance(value, dict):
            for key, item in value.items():
                yield f"[{key!r}]", item
        elif isinstance(value, list | tuple):
            for position, item in enumerate(value):
                yield f"[{position}]", item
        elif isinstance(value, functools.partial):
            for name in ("func", "args", "keywords"):
                yield f".{name}", getattr(value, name)
        elif isinstance(value, types.MethodType):
            yield ".__self__", value.__self__
        elif isinstance(value, types.FunctionType):
            for name, captured in _captured_by(value):
                yield f" -> {name}", captured
        elif not isinstance(value, type | types.ModuleType):
            for name, attribute in _pickled_attributes(value):
                yield f".{name}", attribute


def _first_base(cls: type, candidates: tuple[type, ...]) -> Any:
    """The first of the candidates that the class derives from, or None."""
    for candidate in candidates:
        if issubclass(cls, candidate):
            return candidate
    return None


def _slots_declared_by(cls: type, value: Any) -> list[tuple[str, Any]]:
    slots = []
    for name, member in vars(cls).items():
        if isinstance(member, types.MemberDescriptorType):
            try:
                slots.append((name, member.__get__(value)))
            except AttributeError:  # it is not set
                continue
    return slots


def _captured_by(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """What cloudpickle takes along with a function: the variables of its closure, and then its globals."""
    cells = function.__closure__ or ()
    for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
        yield name, cell.cell_contents
    yield from named_globals(function)


def _pickled_attributes(value: Any) -> Iterator[tuple[str, Any]]:
    state = value.__getstate__() if hasattr(value, "__getstate__") else vars(value)
    if not isinstance(state, tuple):  # an object with slots gives two dicts
        state = (state,)
    for attributes in state:
        if isinstance(attributes, dict):
            yield from attributes.items()
