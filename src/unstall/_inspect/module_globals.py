"""Globals and class attributes of the user's own modules, as they are in the trainer.

An actor imports those modules afresh. Without this, it would not see ``config.SIZE = 256``, which forked workers see.
"""

import contextlib
import enum
import functools
import importlib
import inspect
import os
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from unstall._inspect import code
from unstall._inspect.fingerprint import fingerprint_worker
from unstall._transport.messages import UserObjects

_SURVEY_SECONDS = 0.2  # code lies near the top of a dataset, and the walk is breadth first
_MAIN = ("__main__", "__mp_main__")

Digester = Callable[[Any], int | None]  # gives None for what cannot be pickled


class Carried(NamedTuple):
    module: str
    file: str
    owner: tuple[str, ...]  # the path to a class; empty for a global
    name: str
    digest: int

    @property
    def path(self) -> str:
        return ".".join([self.module, *self.owner, self.name])


class Manifest(NamedTuple):
    entries: list[Carried]
    modules: list[str]  # that functions import only as they run


def reach(user_objects: UserObjects) -> list[Any]:
    """Objects that loading may use, with all the code among them."""
    return list(fingerprint_worker(list(user_objects), _SURVEY_SECONDS, False).objects.values())


def gather(reached: list[Any], digest_of: Digester) -> tuple[Manifest, dict[str, Any]]:
    """What the user's functions name. Definitions are left to the node's own copy of the module."""
    entries, values = [], {}
    for module, owner, name in sorted({place for value in reached for place in _places(value)}):
        if is_imported_there(module):
            space = vars(look_up(module, owner))
            is_carried = name in space and _is_carried((module, *owner, name), space[name])
            if is_carried and (digest := digest_of(value := space[name])) is not None:
                entries.append(one := Carried(module, vars(sys.modules[module])["__file__"], owner, name, digest))
                values[one.path] = value
    modules = [value.__name__ for value in reached if type(value) is types.ModuleType]
    return Manifest(entries, list(filter(is_imported_there, modules))), values


def _places(value: Any) -> Iterator[tuple[str, tuple[str, ...], str]]:
    if type(value) is types.FunctionType:
        names = code.names_in(value.__code__)
        yield from _globals(value.__globals__, names.globals, names.all, set())
    elif type(value) is types.ModuleType and is_imported_there(value.__name__):
        yield from _globals(vars(value), list(vars(value)), (), set())
    elif issubclass(type(value), type) and is_imported_there(value.__module__) and not issubclass(value, enum.Enum):
        path = tuple(value.__qualname__.split("."))
        if look_up(value.__module__, path) is value:  # or else it was made in a function, and travels whole
            yield from ((value.__module__, path, name) for name in vars(value))


def _globals(
    space: dict[str, Any], names: Sequence[str], attributes: Sequence[str], seen: set[int]
) -> Iterator[tuple[str, tuple[str, ...], str]]:
    for name in names:
        if type(value := space.get(name)) is not types.ModuleType:
            yield str(space.get("__name__")), (), name
        elif id(value) not in seen and code.is_own(value.__name__):
            seen.add(id(value))
            yield from _globals(vars(value), attributes, attributes, seen)


def is_imported_there(module: Any) -> bool:
    has_file = isinstance(getattr(sys.modules.get(module), "__dict__", {}).get("__file__"), str)
    return has_file and module not in _MAIN and code.is_own(module)


def _is_carried(path: tuple[str, ...], value: Any) -> bool:
    """Data is. So is a function or class under a name that is not its own, since the program may have put it there."""
    if type(value) in (staticmethod, classmethod):
        value = value.__func__
    is_builtin = inspect.isbuiltin(value) and (value.__self__ is None or inspect.ismodule(value.__self__))
    if inspect.isfunction(value) or inspect.isclass(value) or is_builtin:
        module, name = str(value.__module__), (value.__name__ if is_builtin else value.__qualname__).split(".")
        # Any other would travel whole, and be cut off from the globals of its module.
        return module in _MAIN or ((module, *name) != path and look_up(module, name) is value)
    is_code = inspect.ismodule(value) or inspect.isroutine(value) or hasattr(type(value), "__get__")
    return not (is_code or path[-1].startswith("__"))


def look_up(module: str, path: Sequence[str]) -> Any:
    """None if the module is not imported, or has no such thing, as for what was made in a function."""
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path, sys.modules.get(module))


def restore(manifest: Manifest, values: dict[str, Any], digest_of: Digester) -> None:
    """In the actor. A value that is equal stays, so that markers which are compared by identity still work."""
    for name in manifest.modules:
        with contextlib.suppress(ImportError):  # if the dataset needs it, it will say so
            importlib.import_module(name)
    for one in manifest.entries:
        if (owner := look_up(one.module, one.owner)) is None:  # what named it has travelled whole, with its globals
            continue
        own, value = vars(owner).get(one.name), values[one.path]
        is_equal = one.name in vars(owner) and digest_of(own) == one.digest
        if not is_equal and not _follows_module(own, look_up(one.module, ["__file__"]), value, one.file):
            setattr(owner, one.name, value)


def _follows_module(own: Any, own_file: Any, trainers: Any, trainers_file: str) -> bool:
    """Whether both are the same path from their copies of the module, as when it is made from ``__file__``."""
    with contextlib.suppress(TypeError, ValueError):  # they are no paths
        is_absolute = os.path.isabs(own) and os.path.isabs(trainers)
        return is_absolute and os.path.relpath(own, own_file) == os.path.relpath(trainers, trainers_file)
    return False
