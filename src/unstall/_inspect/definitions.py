"""How functions, classes and modules enter the digest: by the values that their code can reach."""

import builtins
import contextlib
import gc
import importlib
import inspect
import marshal
import pkgutil
import sys
import types
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard

import numpy as np
import torch

from unstall._inspect import code, kinds
from unstall._inspect.kinds import PRIMITIVES, Kind
from unstall._inspect.walk import Walk
from unstall._rng.generators import GENERATORS
from unstall._util.package import package_of

_DATA = (*PRIMITIVES, list, tuple, dict, set, np.ndarray, torch.Tensor, *GENERATORS)
# Python and some libraries fill these in as a class is used, or as it is defined.
_BOOKKEEPING = ("_abc_impl", "__slotnames__", "__annotat", "__dataclass_", "__pydantic_", "__attrs_", "__orig_bases__")
_LONGEST_SETTING = 64  # a library's longer lists and dicts are tables
# Through these, code can reach any global of any module.
_LOOKUPS: tuple[Any, ...] = (
    *(globals, eval, exec, __import__, importlib.import_module, pkgutil.resolve_name, sys.modules),
    *(sys._getframe, inspect.currentframe, inspect.stack, inspect.getmodule, sys, importlib, builtins),
)
_LOOKUP_IDS = frozenset(map(id, _LOOKUPS))
_LOOKUP_ATTRIBUTES = frozenset({"__globals__", "__subclasses__", "f_globals"})
_BY_NAME = "looks things up by name"
_ABSENT = object()


def is_lookup(walk: Walk, value: Any) -> bool:
    """Whether a value is a means to look things up by name. If so, the walk can prove nothing."""
    if id(value) in _LOOKUP_IDS:
        walk.unverifiable(_BY_NAME)
        return True
    return False


def visit_function(walk: Walk, function: types.FunctionType) -> None:
    walk.constant(function.__code__)
    if is_lookup(walk, function):
        return
    cells = function.__closure__ or ()
    walk.entries(function, [(number, _contents(cell)) for number, cell in enumerate(cells)])
    space = function.__globals__
    if not walk.is_own(module := space.get("__name__", "__main__")):
        _library_settings(walk, module)
        walk.entries(function, added_attributes(walk, function))  # it may be the user's, with a library's decorator
        return
    defaults = [("defaults", function.__defaults__), ("keywords", function.__kwdefaults__)]
    walk.entries(function, [*defaults, *vars(function).items()])
    names = code.names_in(function.__code__)
    walk.charge_for_code(module, names.instructions)
    walk.found.names.update(names.all)
    if not _LOOKUP_ATTRIBUTES.isdisjoint(names.all):
        walk.unverifiable(_BY_NAME)
    for path in names.paths:
        if path[0] in space:
            _follow(walk, space, path)
        else:
            _builtin(walk, path[0])
    for imported, member in code.imported_modules(names, space.get("__package__")):
        if walk.baseline is None or id(imported) in walk.baseline.objects:  # or else the worker has imported it
            walk.found.objects[id(imported)] = imported
            _local_import(walk, imported, member, names)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def added_attributes(walk: Walk, value: Any) -> list[tuple[str, Any]]:
    """Those of a library's object that the user may have set: the public ones that hold data or the user's objects."""
    return [
        (name, member)
        for name, member in list(kinds.attributes_of(value).items())
        if not name.startswith("_") and (issubclass(type(member), _DATA) or _is_users(walk, member))
    ]


def _builtin(walk: Walk, name: str) -> None:
    """Programs put their own values there too."""
    value = vars(builtins).get(name, _ABSENT)
    if value is not _ABSENT and not is_lookup(walk, value) and type(value) not in (type, types.BuiltinFunctionType):
        walk.entries(vars(builtins), [(name, value)])


def _local_import(walk: Walk, module: types.ModuleType, member: str, names: code.Names) -> None:
    value = vars(module).get(member) if member else module
    if not _is_module(value):
        _follow_module(walk, module, (member,))
    elif _is_own(walk, value):
        walk.add(value)
    else:  # the function may take any attribute that it names
        for name in names.all:
            if not _is_module(vars(value).get(name)):
                _follow_module(walk, value, (name,))


def _follow(walk: Walk, space: Mapping[str, Any], path: tuple[str, ...]) -> None:
    """Visit what a path such as ``project.config.SIZE`` leads to, from a namespace of the user's."""
    value = space[path[0]]
    if _is_module(value):
        _follow_module(walk, value, path[1:])
    else:
        walk.entries(space, [(path[0], value)])


def _follow_module(walk: Walk, module: types.ModuleType, path: tuple[str, ...]) -> None:
    space, is_own = vars(module), _is_own(walk, module)
    if not path or (is_own and path[0] not in space):  # passed whole, or served by its `__getattr__` or `__dict__`
        walk.add(module)
    elif is_own:
        _follow(walk, space, path)
    elif _is_module(value := space.get(path[0], _ABSENT)):
        _follow_module(walk, value, path[1:])
    elif value is not _ABSENT and not is_lookup(walk, value) and walk.reads_library_settings:
        _library_value(walk, space, path[0])


def _library_value(walk: Walk, space: Mapping[str, Any], name: str) -> None:
    """A library's global that the user's code names: data counts by its contents, and the rest by its identity."""
    value, module = space[name], space.get("__name__")
    kind = kinds.kind_of(type(value))
    is_configuration = kind is Kind.ATTRIBUTES and not code.is_foundation(module)
    if is_configuration or kind is Kind.CLASS or issubclass(type(value), _DATA) or _is_users(walk, value):
        walk.entries(space, [(name, value)])
    else:
        walk.constant(value)
        _library_settings(walk, module)


def _library_settings(walk: Walk, name: Any) -> None:
    """A library's code is not read. But its module's plain globals count, and those of the siblings that it imports.

    Their functions count by identity, since programs replace them.
    """
    if not walk.reads_library_settings or name in walk.library_modules or code.is_foundation(name):
        return
    walk.library_modules.add(name)
    space = getattr(sys.modules.get(name), "__dict__", {})
    package = package_of(name)
    imported = [vars(value) for value in list(space.values()) if _is_module(value)]
    for one in (space, *imported):
        if package_of(one.get("__name__")) == package:
            walk.tokens.append(_plain_globals(one))
            functions = [value for value in list(one.values()) if type(value) is types.FunctionType]
            walk.tokens.append(list(map(id, functions)))
            walk.found.pinned += functions


def _plain_globals(space: Mapping[str, Any]) -> list[Any]:
    found = []
    for name, value in list(space.items()):
        if type(value) in PRIMITIVES:
            if not name.startswith("__"):
                found.append((name, value))
        elif type(value) in (list, dict) and len(value) <= _LONGEST_SETTING and not name.startswith("_"):
            with contextlib.suppress(ValueError):  # it holds more than built-in data
                found.append((name, marshal.dumps(value, 2)))
    return found


def visit_wrapper(walk: Walk, value: Any) -> None:
    if isinstance(value, weakref.ref):
        walk.add(value())
        return
    if is_lookup(walk, value):
        return
    if hasattr(value, "cache_info"):
        walk.add(value.cache_info().currsize)
        for remembered in _remembered_by(value):
            walk.add(remembered)
        walk.entries(value, added_attributes(walk, value))
    for name in ("__name__", "__func__", "__self__", "__wrapped__", "fget"):
        part = getattr(value, name, None)
        walk.add(None if _is_module(part) else part)  # a compiled function's `__self__` is its module


def _remembered_by(cache: Any) -> list[Any]:
    """What an ``lru_cache`` holds, which callers can edit. Only the garbage collector can see it."""
    found = []
    for part in gc.get_referents(cache):
        if part is vars(cache):
            continue
        # A bounded cache's table holds only links. Their keys and results are referents themselves.
        is_links = type(part) is dict and any(type(value).__name__ == "_lru_list_elem" for value in part.values())
        if not is_links:
            found.append(part)
    return sorted(found, key=id)  # since each hit changes their order


def visit_class(walk: Walk, cls: type) -> None:
    walk.constant(cls)
    if code.is_foundation(cls.__module__) and "<locals>" not in cls.__qualname__:
        return
    own = walk.is_own(cls.__module__)
    if own:
        walk.found.classes.append(cls)
    else:
        _library_settings(walk, cls.__module__)
    entries = []
    for name, member in list(vars(cls).items()):
        if name.startswith(_BOOKKEEPING):
            continue
        is_special = name.startswith("__") and name.endswith("__")
        is_data = issubclass(type(member), _DATA)
        if own:
            is_code = kinds.kind_of(type(member)) in (Kind.FUNCTION, Kind.WRAPPER)
            counts = not is_special or is_code or is_data or _is_users(walk, member)
        else:
            counts = (is_data and not is_special) or _is_users(walk, member)
        if counts:
            entries.append((name, member))
        elif type(member) is types.FunctionType:
            walk.constant(member)
    walk.entries(cls, entries)
    for other in (*cls.__bases__, type(cls)):
        walk.add(other)


def visit_module(walk: Walk, module: types.ModuleType) -> None:
    walk.constant(module)
    space = vars(module)
    if is_lookup(walk, module):
        return
    if _is_own(walk, module):
        walk.entries(space, list(_whole_namespace(walk, space)))
    else:
        _library_settings(walk, space.get("__name__"))


def _whole_namespace(walk: Walk, space: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
    for name, value in list(space.items()):
        is_library = _is_module(value) and not _is_own(walk, value)
        if not is_library and (not name.startswith("__") or name == "__getattr__"):
            yield name, value


def _is_module(value: Any) -> TypeGuard[types.ModuleType]:
    return issubclass(type(value), types.ModuleType)


def _is_own(walk: Walk, module: types.ModuleType) -> bool:
    return walk.is_own(vars(module).get("__name__"))


def _is_users(walk: Walk, value: Any) -> bool:
    """Whether a function, or the class of another value, is the user's. Programs put such values into libraries."""
    if type(value) in (staticmethod, classmethod):
        value = value.__func__
    is_function = type(value) is types.FunctionType
    return walk.is_own(value.__globals__.get("__name__") if is_function else type(value).__module__)
