"""What is not sent to a node, and would change the batches if it differed there. Actors check it as they start."""

import inspect
import os
import sys
import types
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from typing import Any, NamedTuple

import numpy as np
import ray
import torch
import xxhash

from unstall._inspect import code, module_globals

_VALUE_DIGITS = 4  # of a variable's digest: enough to tell two values apart, and too few to give a secret away
_MOST_NAMED = 5


class Expected(NamedTuple):
    versions: str
    functions: dict[tuple[str, str], str | None]  # by module and qualified name
    variables: dict[str, str | None]

    @classmethod
    def of_trainer(cls, reached: list[Any], kept_back: set[str]) -> "Expected":
        """For the user's functions among `reached`, and those of the variables `kept_back` that they read."""
        own = [one for one in reached if type(one) is types.FunctionType and code.is_own(one.__module__)]
        places = {(one.__module__, one.__qualname__) for one in own if _is_comparable(one.__module__)}
        read = kept_back & {name for one in own for name in _variables_read(one)}
        return cls(
            _versions(),
            {place: _function_digest(*place) for place in sorted(places)},
            {name: _variable_digest(name) for name in sorted(read)},
        )

    def warning(self) -> str | None:
        """In the actor, once it has the dataset."""
        texts = []
        if self.versions != (own := _versions()):
            texts.append(f"A Ray worker has {own}, and the trainer has {self.versions}, so its batches may differ.")
        if functions := [
            ".".join(place)
            for place, digest in self.functions.items()
            if digest is not None and place[0] in sys.modules and digest != _function_digest(*place)
        ]:
            texts.append(
                f"A Ray worker has other code for {', '.join(functions[:_MOST_NAMED])} than the trainer, so its "
                "batches may differ. Was the file edited after the trainer started, or is the node's copy out of date?"
            )
        if variables := [f"${name}" for name, digest in self.variables.items() if _lacks(name, digest)]:
            texts.append(
                f"A Ray worker has another value of {', '.join(variables)} than the trainer, or none, and the dataset "
                "reads it. Read it in __init__, or send it with ray_options={'runtime_env': {'env_vars': ...}}."
            )
        return " ".join(texts) or None


def _versions() -> str:
    return f"torch {torch.__version__.partition('+')[0]} and NumPy {np.__version__}"


def _is_comparable(module: str) -> bool:
    """An import hook, such as pytest's, may have rewritten the trainer's code."""
    return (
        module_globals.is_imported_there(module)
        and type(module_globals.look_up(module, ["__loader__"])) is SourceFileLoader
    )


def _function_digest(module: str, name: str) -> str | None:
    found = module_globals.look_up(module, name.split("."))
    function = inspect.unwrap(getattr(found, "__func__", found))
    if type(function) is not types.FunctionType:
        return None
    return xxhash.xxh3_64_hexdigest(ascii(list(_contents(function.__code__))).encode())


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


def _variables_read(function: types.FunctionType) -> list[str]:
    """Any of its strings may be one. What ``__init__`` has read travels in the object."""
    if function.__name__ == "__init__" or {"environ", "getenv"}.isdisjoint(code.names_in(function.__code__).all):
        return []
    return [part for part in _contents(function.__code__) if type(part) is str and part != "_"]  # shells set $_


def _lacks(variable: str, digest: str | None) -> bool:
    """What the actor's ``runtime_env`` sets is the user's choice."""
    chosen = ray.get_runtime_context().runtime_env.get("env_vars", {})
    return variable not in chosen and digest != _variable_digest(variable)


def _variable_digest(name: str) -> str | None:
    value = os.environ.get(name)
    return None if value is None else xxhash.xxh3_64_hexdigest(os.fsencode(value))[:_VALUE_DIGITS]
