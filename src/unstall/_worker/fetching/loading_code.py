"""Finds the user's functions that loading may run, since the first samples need not take every branch."""

from collections import defaultdict
from collections.abc import Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any

from unstall._inspect.children import stored_length
from unstall._inspect.code import names_in
from unstall._inspect.ownership import is_user_module
from unstall._inspect.snapshot import entries_of
from unstall._inspect.visits.containers import MAX_SHORT_LENGTH

_ENTRY_METHODS = ("__getitem__", "__getitems__", "__call__", "forward")


def loading_functions(objects: Iterable[Any]) -> list[FunctionType]:
    """Return those that these objects load with, and those that they may call in turn, judged by name."""
    objects = list(objects)
    methods = _methods_by_name(set(map(type, objects)))
    waiting = [method for name in _ENTRY_METHODS for method in methods[name]]
    waiting += [value.__func__ for value in objects if type(value) is MethodType]
    waiting += [held for value in objects for held in _held_by(value)]
    found: dict[FunctionType, None] = {}
    while waiting:
        function = waiting.pop()
        if type(function) is FunctionType and function not in found and is_user_module(function.__module__):
            found[function] = None
            names = names_in(function.__code__)
            waiting += [method for name in names.all for method in methods[name]]
            waiting += map(function.__globals__.get, names.globals)
    return list(found)


def _methods_by_name(classes: set[type]) -> defaultdict[str, list[Any]]:
    methods = defaultdict(list)
    for base in {base for cls in classes for base in cls.__mro__ if is_user_module(base.__module__)}:
        for name, member in vars(base).items():
            if type(member) in (staticmethod, classmethod):
                member = member.__func__
            elif type(member) is property:
                member = member.fget
            if name != "__init__":
                methods[name].append(member)
    return methods


def _held_by(value: Any) -> Iterable[Any]:
    """What an object or a short container holds, which may be functions that serve as transforms."""
    if issubclass(type(value), type | FunctionType | ModuleType) or stored_length(value) > MAX_SHORT_LENGTH:
        return ()
    return entries_of(value).values()
