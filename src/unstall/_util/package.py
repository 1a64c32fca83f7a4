"""Where this package lies and how it shows its public names, and which package a module belongs to."""

import os
from typing import TypeVar

_T = TypeVar("_T")

FOLDER = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "")  # ends with a separator


def public(definition: _T) -> _T:
    """Mark a class or a function that ``unstall`` exports. Pickles and tracebacks then name no private module."""
    definition.__module__ = "unstall"
    return definition


def package_of(module: object) -> str:
    """Return the top-level package in a module's name, or "" for a ``__module__`` that is not a string."""
    if not isinstance(module, str):
        return ""
    return module.partition(".")[0]
