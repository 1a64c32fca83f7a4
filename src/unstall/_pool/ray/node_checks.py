"""Checks what is not sent to a node, and would change the batches if it differed there. Actors do so as they start."""

import os
import sys
import types
from typing import Any, NamedTuple

import numpy as np
import ray
import torch
import xxhash

from unstall._inspect import bytecode
from unstall._inspect.ownership import is_user_module

_VALUE_DIGITS = 4  # of a variable's digest: enough to tell two values apart, and too few to give a secret away
_MAX_FUNCTIONS_NAMED = 5


class NodeExpectations(NamedTuple):
    """What the main process has, and each actor should have too. It travels in the dataset's metadata."""

    versions: str
    function_digests: dict[tuple[str, str], str | None]  # by module and qualified name
    variable_digests: dict[str, str | None]

    @classmethod
    def capture(cls, reachable: list[Any], withheld_variables: set[str]) -> "NodeExpectations":
        """In the main process: note the user's functions among `reachable`, and the withheld variables they read."""
        functions = [value for value in reachable if _is_user_function(value)]
        names = {
            (function.__module__, function.__qualname__)
            for function in functions
            if bytecode.is_comparable(function.__module__)
        }
        variables_read = {name for function in functions for name in bytecode.variables_read_by(function)}
        return cls(
            versions=_versions(),
            function_digests={name: bytecode.digest_by_name(*name) for name in sorted(names)},
            variable_digests={name: _variable_digest(name) for name in sorted(withheld_variables & variables_read)},
        )

    def warning(self) -> str | None:
        """In the actor, once it has the dataset: a warning of all that differs here, or None if nothing does."""
        texts = []
        node_versions = _versions()
        if node_versions != self.versions:
            texts.append(
                f"A Ray worker has {node_versions}, and the main process has {self.versions}, "
                "so its batches may differ."
            )
        functions = self._differing_functions()
        if functions:
            texts.append(
                f"A Ray worker has other code for {', '.join(functions[:_MAX_FUNCTIONS_NAMED])} than the main process, "
                "so its batches may differ. Was the file edited after the main process started, or is the node's copy "
                "out of date?"
            )
        variables = [f"${name}" for name, digest in self.variable_digests.items() if _variable_differs(name, digest)]
        if variables:
            texts.append(
                f"A Ray worker has another value of {', '.join(variables)} than the main process, or none, and the "
                "dataset reads it. Read it in __init__, or send it with ray_options={'runtime_env': {'env_vars': ...}}."
            )
        return " ".join(texts) or None

    def _differing_functions(self) -> list[str]:
        differing = []
        for (module, name), digest in self.function_digests.items():
            if digest is None or module not in sys.modules:
                continue
            if digest != bytecode.digest_by_name(module, name):
                differing.append(f"{module}.{name}")
        return differing


def _is_user_function(value: Any) -> bool:
    return type(value) is types.FunctionType and is_user_module(value.__module__)


def _versions() -> str:
    torch_version = torch.__version__.partition("+")[0]  # without the build, such as "+cpu"
    return f"torch {torch_version} and NumPy {np.__version__}"


def _variable_differs(name: str, expected_digest: str | None) -> bool:
    if name in ray.get_runtime_context().runtime_env.get("env_vars", {}):  # the difference is the user's choice
        return False
    return _variable_digest(name) != expected_digest


def _variable_digest(name: str) -> str | None:
    value = os.environ.get(name)
    if value is None:
        return None
    return xxhash.xxh3_64_hexdigest(os.fsencode(value))[:_VALUE_DIGITS]
