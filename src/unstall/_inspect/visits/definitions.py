"""How functions, classes and modules enter the digest: by the values that their code can reach.

The user's code is read, to find the globals that it names. For a library's code, see ``libraries``.
"""

import builtins
import gc
import types
import weakref
from collections.abc import Mapping
from typing import Any

from unstall._inspect import code
from unstall._inspect.kinds import Kind, kind_of
from unstall._inspect.ownership import is_core_module
from unstall._inspect.visits import libraries
from unstall._inspect.visits.libraries import DATA_TYPES, is_module, is_user_value, note_if_lookup
from unstall._inspect.walk import Walk

# Python and some libraries fill in class attributes that begin like this, as a class is defined or used.
_BOOKKEEPING_PREFIXES = (
    "_abc_impl",
    "__slotnames__",
    "__annotat",
    "__dataclass_",
    "__pydantic_",
    "__attrs_",
    "__orig_bases__",
)
# What a method, a property or a decorator may wrap, and what tells it from others.
_WRAPPER_ATTRIBUTES = ("__name__", "__func__", "__self__", "__wrapped__", "fget")
_ABSENT = object()


def visit_function(walk: Walk, function: types.FunctionType) -> None:
    """Add a function's closure and attributes and, if it is the user's, its defaults and all that its code names."""
    walk.add_by_identity(function.__code__)
    if note_if_lookup(walk, function):
        return
    cells = function.__closure__ or ()
    walk.add_entries(function, [(position, _cell_contents(cell)) for position, cell in enumerate(cells)])
    module_name = function.__globals__.get("__name__", "__main__")
    if walk.user_code.includes(module_name):
        defaults = [("defaults", function.__defaults__), ("keywords", function.__kwdefaults__)]
        walk.add_entries(function, [*defaults, *vars(function).items()])
        _add_named_values(walk, function, module_name)
    else:
        libraries.add_library_settings(walk, module_name)
        # It may be the user's function all the same, inside a library's decorator.
        walk.add_entries(function, libraries.added_attributes(walk, function))


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


def _add_named_values(walk: Walk, function: types.FunctionType, module_name: Any) -> None:
    """Add the globals, built-ins and local imports that a function of the user's names."""
    namespace = function.__globals__
    names = code.names_in(function.__code__)
    walk.charge_for_code(module_name, names.instructions)
    walk.fingerprint.names.update(names.all)
    if not libraries.LOOKUP_ATTRIBUTES.isdisjoint(names.all):
        walk.note_unverifiable_code(libraries.LOOKS_UP_BY_NAME)
    for path in names.paths:
        if path[0] in namespace:
            _follow_global(walk, namespace, path)
        else:
            _add_builtin(walk, path[0])
    for module, member in code.imported_modules(names, namespace.get("__package__")):
        was_imported_by_worker = walk.baseline is not None and id(module) not in walk.baseline.objects
        if not was_imported_by_worker:
            walk.fingerprint.objects[id(module)] = module
            _add_local_import(walk, module, member, names)


def _add_builtin(walk: Walk, name: str) -> None:
    """Add a name from ``builtins``, unless it is a plain class or a compiled function: programs put values there."""
    value = vars(builtins).get(name, _ABSENT)
    if value is _ABSENT or note_if_lookup(walk, value):
        return
    if type(value) not in (type, types.BuiltinFunctionType):
        walk.add_entries(vars(builtins), [(name, value)])


def _add_local_import(walk: Walk, module: types.ModuleType, member: str, names: code.CodeNames) -> None:
    """Add what a function with these `names` imports: one member of the module or, without one, the module."""
    imported = vars(module).get(member) if member else module
    if not is_module(imported):
        _follow_module(walk, module, (member,))
    elif _is_in_user_code(walk, imported):
        walk.add(imported)
    else:  # the function may take any attribute that it names
        for name in names.all:
            if not is_module(vars(imported).get(name)):
                _follow_module(walk, imported, (name,))


def _follow_global(walk: Walk, namespace: Mapping[str, Any], path: tuple[str, ...]) -> None:
    """Add what a path such as ``project.config.SIZE`` leads to, from a namespace of the user's."""
    name = path[0]
    value = namespace[name]
    if is_module(value):
        _follow_module(walk, value, path[1:])
    else:
        walk.add_entries(namespace, [(name, value)])


def _follow_module(walk: Walk, module: types.ModuleType, path: tuple[str, ...]) -> None:
    """Add what the rest of a path leads to, from the user's module or a library's."""
    namespace = vars(module)
    is_user_code = _is_in_user_code(walk, module)
    if not path:  # the code passes the module on whole
        walk.add(module)
        return
    name = path[0]
    if is_user_code:
        if name in namespace:
            _follow_global(walk, namespace, path)
        else:  # the module's `__getattr__` serves it, or it is `__dict__`
            walk.add(module)
        return

    value = namespace.get(name, _ABSENT)
    if is_module(value):
        _follow_module(walk, value, path[1:])
        return
    if value is _ABSENT or note_if_lookup(walk, value):
        return
    if walk.reads_library_settings:
        libraries.add_library_global(walk, namespace, name)


def visit_wrapper(walk: Walk, wrapper: Any) -> None:
    """Add what a method, a property, a weak reference or an ``lru_cache`` wraps."""
    if isinstance(wrapper, weakref.ref):
        walk.add(wrapper())
        return
    if note_if_lookup(walk, wrapper):
        return
    if hasattr(wrapper, "cache_info"):
        walk.add(wrapper.cache_info().currsize)
        for cached in _lru_cache_contents(wrapper):
            walk.add(cached)
        walk.add_entries(wrapper, libraries.added_attributes(walk, wrapper))
    for name in _WRAPPER_ATTRIBUTES:
        wrapped = getattr(wrapper, name, None)
        if is_module(wrapped):  # a compiled function's `__self__` is its module
            wrapped = None
        walk.add(wrapped)


def _lru_cache_contents(cache: Any) -> list[Any]:
    """What an ``lru_cache`` holds, which callers can edit. Only the garbage collector can see it."""
    contents = []
    for referent in gc.get_referents(cache):
        if referent is not vars(cache) and not _is_table_of_links(referent):
            contents.append(referent)
    return sorted(contents, key=id)  # since each hit changes their order


def _is_table_of_links(referent: Any) -> bool:
    """A bounded cache's table holds only links. Their keys and results are referents of the cache themselves."""
    return type(referent) is dict and any(type(value).__name__ == "_lru_list_elem" for value in referent.values())


def visit_class(walk: Walk, cls: type) -> None:
    """Add a class by its identity and, unless it is a core library's, by its members, its bases and its metaclass."""
    walk.add_by_identity(cls)
    if is_core_module(cls.__module__) and "<locals>" not in cls.__qualname__:
        return
    is_user_code = walk.user_code.includes(cls.__module__)
    if is_user_code:
        walk.fingerprint.classes.append(cls)
        member_counts = _counts_in_user_class
    else:
        libraries.add_library_settings(walk, cls.__module__)
        member_counts = _counts_in_library_class

    entries = []
    for name, member in list(vars(cls).items()):
        if name.startswith(_BOOKKEEPING_PREFIXES):
            continue
        is_dunder = name.startswith("__") and name.endswith("__")
        if member_counts(member, is_dunder) or is_user_value(walk, member):
            entries.append((name, member))
        elif type(member) is types.FunctionType:  # programs replace a library's methods
            walk.add_by_identity(member)
    walk.add_entries(cls, entries)
    for base in cls.__bases__:
        walk.add(base)
    walk.add(type(cls))


def _counts_in_user_class(member: Any, is_dunder: bool) -> bool:
    """Every member counts, except special ones that are neither code nor data, such as ``__weakref__``."""
    if not is_dunder:
        return True
    return issubclass(type(member), DATA_TYPES) or kind_of(type(member)) in (Kind.FUNCTION, Kind.WRAPPER)


def _counts_in_library_class(member: Any, is_dunder: bool) -> bool:
    """Only data counts, which the user may have set."""
    return not is_dunder and issubclass(type(member), DATA_TYPES)


def visit_module(walk: Walk, module: types.ModuleType) -> None:
    """Add a module that code uses whole: all the globals of the user's, or the settings of a library's."""
    walk.add_by_identity(module)
    namespace = vars(module)
    if note_if_lookup(walk, module):
        return
    if _is_in_user_code(walk, module):
        walk.add_entries(namespace, _user_globals(walk, namespace))
    else:
        libraries.add_library_settings(walk, namespace.get("__name__"))


def _user_globals(walk: Walk, namespace: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The globals of a module, without the libraries that it imports and the names that Python sets."""
    entries = []
    for name, value in list(namespace.items()):
        if is_module(value) and not _is_in_user_code(walk, value):
            continue
        if name == "__getattr__" or not name.startswith("__"):
            entries.append((name, value))
    return entries


def _is_in_user_code(walk: Walk, module: types.ModuleType) -> bool:
    return walk.user_code.includes(vars(module).get("__name__"))
