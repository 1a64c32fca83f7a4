"""Replaces functions of Pillow's and torchvision's in this process, and can put them back."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

_undo: list[Callable[[], None]] = []
_replaced_by: dict[Any, Any] = {}  # the original, by its replacement


def replace(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Replace a function of a class or a module. The replacement takes its name, so that it pickles as before."""
    _replace(functools.partial(setattr, owner, name), vars(owner)[name], replacement)


def replace_item(table: dict[Any, Any], key: Any, replacement: Callable[..., Any]) -> None:
    _replace(functools.partial(table.__setitem__, key), table[key], replacement)


def _replace(assign: Callable[[Any], None], original: Any, replacement: Callable[..., Any]) -> None:
    functools.update_wrapper(replacement, original)
    _replaced_by[replacement] = original
    _undo.append(functools.partial(assign, original))
    assign(replacement)


def restore_all() -> None:
    while _undo:
        _undo.pop()()
    _replaced_by.clear()


def is_written_in(function: Any, *packages: str) -> bool:
    """Whether a function is a package's own, or our replacement of one. If not, the user has patched the package."""
    if type(function) is not FunctionType:
        return False
    # A wrapper may have copied ``__module__``, but its globals are those of the module that it was written in.
    module: str = _replaced_by.get(function, function).__globals__.get("__name__", "")
    return module.partition(".")[0] in packages
