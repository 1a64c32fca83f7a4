"""Every use of a private name of Lightning, which this module does not import. ``tests/test_lightning.py`` pins it."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torch.utils import data

_Class = TypeVar("_Class", bound=type[Any])


class _Assignments:
    """The assignments that Lightning repeats on a loader that it has rebuilt. It appends its own to a copy."""

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def __get__(self, loader: Any, kind: type | None = None) -> list[tuple[tuple[str, Any], Callable[..., None]]]:
        given = {} if loader is None else vars(loader)
        return [((name, given[name]), object.__setattr__) for name in self._names if name in given]


def survives_lightning(kind: _Class) -> _Class:
    """Keeps the options of a subclass that takes ``**kwargs``, which Lightning reads by torch's names and defaults."""
    stock = inspect.signature(data.DataLoader.__init__).parameters
    ours = inspect.signature(kind.__init__).parameters
    names = [name for name in ours if name not in stock or stock[name].default != ours[name].default]
    setattr(kind, "__pl_attrs_record", _Assignments(names))
    return kind
