"""Copies the globals and class attributes of the user's own modules from the main process to a Ray actor.

An actor imports those modules afresh. Without this, it would not see ``config.SIZE = 256``, which forked workers see.
The main process calls `gather`, and the actor calls `restore`.
"""

import contextlib
import enum
import importlib
import inspect
import os
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from unstall._inspect import code
from unstall._inspect.fingerprint import fingerprint_worker
from unstall._inspect.ownership import is_user_module
from unstall._transport.messages import UserObjects

_WALK_SECONDS = 0.2  # code lies near the top of a dataset, and the walk is breadth first
_MAIN_MODULES = ("__main__", "__mp_main__")

Digester = Callable[[Any], int | None]  # gives None for what cannot be pickled


class _GlobalName(NamedTuple):
    """Where a global or a class attribute is found."""

    module: str
    owner: tuple[str, ...]  # the path to a class; empty for a global
    name: str


class SentGlobal(NamedTuple):
    """Describes a global or a class attribute whose value is sent to the actors."""

    module: str
    file: str  # of the module, in the main process
    owner: tuple[str, ...]  # the path to a class; empty for a global
    name: str
    digest: int

    @property
    def path(self) -> str:
        """Its dotted name, which is the key of its value."""
        return ".".join([self.module, *self.owner, self.name])


class GlobalsManifest(NamedTuple):
    """What `restore` is to do. The values travel apart from it, in the dataset's pickle."""

    entries: list[SentGlobal]
    modules: list[str]  # to be imported first, since functions may import them only as they run


def reachable_objects(user_objects: UserObjects) -> list[Any]:
    """The objects that loading may use, with all the code among them."""
    fingerprint = fingerprint_worker(list(user_objects), _WALK_SECONDS, hashing=False)
    return list(fingerprint.objects.values())


def gather(reachable: list[Any], digest_of: Digester) -> tuple[GlobalsManifest, dict[str, Any]]:
    """Find the globals and class attributes that the reachable code may read. Returns them, and their values by path.

    Definitions are left to the node's own copy of the module, and so is whatever cannot be pickled.
    """
    entries = []
    values = {}
    names = {name for value in reachable for name in _names_used_by(value)}
    for module, owner, name in sorted(names):
        if not is_imported_afresh(module):
            continue
        namespace = vars(look_up(module, owner))
        if name not in namespace:
            continue
        value = namespace[name]
        if not _should_send((module, *owner, name), value):
            continue
        digest = digest_of(value)
        if digest is None:
            continue
        entry = SentGlobal(module, vars(sys.modules[module])["__file__"], owner, name, digest)
        entries.append(entry)
        values[entry.path] = value
    modules = [value.__name__ for value in reachable if type(value) is types.ModuleType]
    return GlobalsManifest(entries, list(filter(is_imported_afresh, modules))), values


def _names_used_by(value: Any) -> Iterator[_GlobalName]:
    """The globals that a function names, all the globals of a module, or all the attributes of a class."""
    if type(value) is types.FunctionType:
        names = code.names_in(value.__code__)
        yield from _globals_among(value.__globals__, names.globals, attributes=names.all, seen=set())
    elif type(value) is types.ModuleType and is_imported_afresh(value.__name__):
        yield from _globals_among(vars(value), list(vars(value)), attributes=(), seen=set())
    elif issubclass(type(value), type):
        yield from _class_attributes(value)


def _globals_among(
    namespace: dict[str, Any], names: Sequence[str], attributes: Sequence[str], seen: set[int]
) -> Iterator[_GlobalName]:
    """Each of `names`, as a global of `namespace`.

    A name for one of the user's modules stands for that module's `attributes`, as ``config`` does in ``config.SIZE``.
    `seen` has the ids of the modules that have been entered.
    """
    for name in names:
        value = namespace.get(name)
        if type(value) is not types.ModuleType:
            yield _GlobalName(str(namespace.get("__name__")), (), name)
        elif id(value) not in seen and is_user_module(value.__name__):
            seen.add(id(value))
            yield from _globals_among(vars(value), attributes, attributes, seen)


def _class_attributes(cls: type) -> Iterator[_GlobalName]:
    if not is_imported_afresh(cls.__module__) or issubclass(cls, enum.Enum):
        return
    path = tuple(cls.__qualname__.split("."))
    if look_up(cls.__module__, path) is not cls:  # it was made in a function, and is pickled by value
        return
    for name in vars(cls):
        yield _GlobalName(cls.__module__, path, name)


def is_imported_afresh(module: Any) -> bool:
    """Whether a module, by name, is one of the user's that an actor imports from its own copy of the file."""
    namespace = getattr(sys.modules.get(module), "__dict__", {})
    has_file = isinstance(namespace.get("__file__"), str)
    return has_file and module not in _MAIN_MODULES and is_user_module(module)


def _should_send(path: tuple[str, ...], value: Any) -> bool:
    """Whether to send the value that lies at `path`.

    Data is sent. So is a function or class under a name that is not its own, since the program may have put it there.
    """
    if type(value) in (staticmethod, classmethod):
        value = value.__func__
    if _is_builtin_function(value):
        return _should_send_definition(path, value, value.__name__)
    if inspect.isfunction(value) or inspect.isclass(value):
        return _should_send_definition(path, value, value.__qualname__)
    is_code = inspect.ismodule(value) or inspect.isroutine(value) or hasattr(type(value), "__get__")
    return not is_code and not path[-1].startswith("__")


def _is_builtin_function(value: Any) -> bool:
    """True for ``math.floor``, but not for a method of an object, such as ``[].append``."""
    if not inspect.isbuiltin(value):
        return False
    return value.__self__ is None or inspect.ismodule(value.__self__)


def _should_send_definition(path: tuple[str, ...], definition: Any, qualified_name: str) -> bool:
    module = str(definition.__module__)
    if module in _MAIN_MODULES:
        return True
    names = qualified_name.split(".")
    if (module, *names) == path:
        return False
    # One that its own name does not lead to would be pickled by value, and be cut off from the globals of its module.
    return look_up(module, names) is definition


def look_up(module: str, path: Sequence[str]) -> Any:
    """Follow a path of attributes from a module.

    Returns None if the module is not imported, or has no such thing, as for what was made in a function.
    """
    value = sys.modules.get(module)
    for name in path:
        value = getattr(value, name, None)
    return value


def restore(manifest: GlobalsManifest, values: dict[str, Any], digest_of: Digester) -> None:
    """In the actor, set the globals and class attributes to the main process's values.

    A value that is equal stays, so that markers which are compared by identity still work. So does a path that follows
    the module to wherever the node keeps it.
    """
    for name in manifest.modules:
        with contextlib.suppress(ImportError):  # if the dataset needs it, it will say so
            importlib.import_module(name)
    for entry in manifest.entries:
        owner = look_up(entry.module, entry.owner)
        if owner is None:  # the code that named it was pickled by value, with its globals
            continue
        node_value = vars(owner).get(entry.name)
        main_value = values[entry.path]
        if entry.name in vars(owner) and digest_of(node_value) == entry.digest:
            continue
        node_file = look_up(entry.module, ["__file__"])
        if not _is_same_relative_path(node_value, node_file, main_value, entry.file):
            setattr(owner, entry.name, main_value)


def _is_same_relative_path(node_value: Any, node_file: Any, main_value: Any, main_file: str) -> bool:
    """Whether both values are the same path from their copies of the module, as when it is made from ``__file__``."""
    try:
        if not os.path.isabs(node_value) or not os.path.isabs(main_value):
            return False
        node_path: str = os.path.relpath(node_value, node_file)
        main_path: str = os.path.relpath(main_value, main_file)
        return node_path == main_path
    except (TypeError, ValueError):  # they are not paths
        return False
