"""Names and places of packages: this one, and the one that a module belongs to."""

import os
from typing import TypeVar

_T = TypeVar("_T")

FOLDER = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "")  # ends with a separator


def public(definition: _T) -> _T:
    """Marks a class or a function that ``unstall`` exports. Pickles and tracebacks then name no private module."""
    definition.__module__ = "unstall"
    return definition


def package_of(module: object) -> str:
    """The top-level package of a module's name. It is empty for a ``__module__`` that is no string."""
    return module.partition(".")[0] if isinstance(module, str) else ""
