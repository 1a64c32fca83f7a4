"""Reads the compiled code of the user's functions, so that a Ray actor can be compared with the main process."""

import inspect
import types
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from typing import Any

import xxhash

from unstall._inspect import code, module_globals


def is_comparable(module: str) -> bool:
    """Whether a module's functions should have the same digests in an actor as they have here.

    They need not if an import hook, such as pytest's, may have rewritten the code.
    """
    if not module_globals.is_imported_afresh(module):
        return False
    return type(module_globals.look_up(module, ["__loader__"])) is SourceFileLoader


def digest_by_name(module: str, qualified_name: str) -> str | None:
    """A digest of a function's code that is the same in any process. None if no Python function has that name."""
    value = module_globals.look_up(module, qualified_name.split("."))
    function = inspect.unwrap(getattr(value, "__func__", value))
    if type(function) is not types.FunctionType:
        return None
    contents = list(_contents(function.__code__))
    return xxhash.xxh3_64_hexdigest(ascii(contents).encode())


def variables_read_by(function: types.FunctionType) -> list[str]:
    """The environment variables that a function may read in a worker: all its strings, if it reads any variable."""
    if function.__name__ == "__init__":  # what it has read travels in the object
        return []
    if {"environ", "getenv"}.isdisjoint(code.names_in(function.__code__).all):
        return []
    return [part for part in _contents(function.__code__) if type(part) is str and part != "_"]  # shells set $_


def _contents(value: Any) -> Iterator[Any]:
    """The instructions, names and constants of some code, without its file and its lines."""
    if type(value) is types.CodeType:
        yield value.co_code, value.co_names
        for constant in value.co_consts:
            yield from _contents(constant)
    elif type(value) is frozenset:  # its order differs between processes
        yield sorted(map(ascii, value))
    else:
        yield value
