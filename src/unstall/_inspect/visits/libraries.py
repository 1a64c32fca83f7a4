"""How libraries enter the digest. Their code is not read, so only what a program is likely to set in them counts.

That is their plain globals, the identity of their functions, and any data or objects of the user's that have been
set as attributes of the library's objects.
"""

import builtins
import contextlib
import importlib
import inspect
import marshal
import pkgutil
import sys
import types
from collections.abc import Mapping
from typing import Any, TypeGuard

import numpy as np
import torch

from unstall._inspect.children import attributes_of
from unstall._inspect.kinds import PRIMITIVES, Kind, kind_of
from unstall._inspect.ownership import is_core_module
from unstall._inspect.walk import MARSHAL_VERSION, Walk
from unstall._rng.generators import GENERATORS
from unstall._util.package import package_of

DATA_TYPES = (*PRIMITIVES, list, tuple, dict, set, np.ndarray, torch.Tensor, *GENERATORS)
# A library's longer lists and dicts are tables, and not settings.
_MAX_SETTING_LENGTH = 64

# Through these parts of the standard library, code can reach any global of any module, and no walk can tell which.
_LOOKUPS: tuple[Any, ...] = (
    globals,
    eval,
    exec,
    __import__,
    importlib.import_module,
    pkgutil.resolve_name,
    sys.modules,
    sys._getframe,
    inspect.currentframe,
    inspect.stack,
    inspect.getmodule,
    sys,
    importlib,
    builtins,
)
_LOOKUP_IDS = frozenset(map(id, _LOOKUPS))
LOOKUP_ATTRIBUTES = frozenset({"__globals__", "__subclasses__", "f_globals"})
LOOKS_UP_BY_NAME = "looks things up by name"


def note_if_lookup(walk: Walk, value: Any) -> bool:
    """Whether a value is a means to look things up by name, such as ``eval``. If so, the digest proves nothing."""
    if id(value) in _LOOKUP_IDS:
        walk.note_unverifiable_code(LOOKS_UP_BY_NAME)
        return True
    return False


def is_module(value: Any) -> TypeGuard[types.ModuleType]:
    """Unlike ``isinstance``, this does not ask the value for its ``__class__``, which could run its code."""
    return issubclass(type(value), types.ModuleType)


def is_user_value(walk: Walk, value: Any) -> bool:
    """Whether a function, or the class of another value, is the user's. Programs put such values into libraries."""
    if type(value) in (staticmethod, classmethod):
        value = value.__func__
    if type(value) is types.FunctionType:
        return walk.user_code.includes(value.__globals__.get("__name__"))
    return walk.user_code.includes(type(value).__module__)


def added_attributes(walk: Walk, value: Any) -> list[tuple[str, Any]]:
    """The attributes of a library's object that the user may have set: public ones with data or the user's objects."""
    added = []
    for name, member in list(attributes_of(value).items()):
        if name.startswith("_"):
            continue
        if issubclass(type(member), DATA_TYPES) or is_user_value(walk, member):
            added.append((name, member))
    return added


def add_library_global(walk: Walk, namespace: Mapping[str, Any], name: str) -> None:
    """Add a library's global that the user's code names. Data counts by its contents, and the rest by its identity."""
    value = namespace[name]
    module_name = namespace.get("__name__")
    kind = kind_of(type(value))
    is_configuration = kind is Kind.ATTRIBUTES and not is_core_module(module_name)
    if is_configuration or kind is Kind.CLASS or issubclass(type(value), DATA_TYPES) or is_user_value(walk, value):
        walk.add_entries(namespace, [(name, value)])
    else:
        walk.add_by_identity(value)
        add_library_settings(walk, module_name)


def add_library_settings(walk: Walk, module_name: Any) -> None:
    """Add the plain globals of a library's module, and of the modules of the same package that it imports.

    Their functions count by identity, since programs replace them. Each module is read once in a walk, if at all.
    """
    if not walk.reads_library_settings or module_name in walk.read_library_modules or is_core_module(module_name):
        return
    walk.read_library_modules.add(module_name)
    module_namespace = getattr(sys.modules.get(module_name), "__dict__", {})
    imported_namespaces = [vars(value) for value in list(module_namespace.values()) if is_module(value)]
    package = package_of(module_name)
    for namespace in (module_namespace, *imported_namespaces):
        if package_of(namespace.get("__name__")) != package:
            continue
        walk.tokens.append(_plain_globals(namespace))
        functions = [value for value in list(namespace.values()) if type(value) is types.FunctionType]
        walk.tokens.append(list(map(id, functions)))
        walk.fingerprint.pinned += functions


def _plain_globals(namespace: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The primitives in a namespace, and its short public lists and dicts of built-in data, as tokens."""
    settings = []
    for name, value in list(namespace.items()):
        if type(value) in PRIMITIVES:
            if not name.startswith("__"):
                settings.append((name, value))
        elif type(value) in (list, dict) and len(value) <= _MAX_SETTING_LENGTH and not name.startswith("_"):
            with contextlib.suppress(ValueError):  # it holds more than built-in data
                settings.append((name, marshal.dumps(value, MARSHAL_VERSION)))
    return settings
