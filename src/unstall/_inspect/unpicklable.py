"""Finds the part of an object that cannot be pickled, so that an error message can name it."""

from collections.abc import Callable, Iterable
from typing import Any

from unstall._inspect.children import pickled_children

_MAX_DEPTH = 32

_Dump = Callable[[Any], object]


def path_to_unpicklable(roots: dict[str, Any], dump: _Dump) -> str | None:
    """A path such as ``dataset.dataset.conn``, with the type of what lies there. None if every root can be pickled.

    The path begins with a key of `roots`. `dump` pickles one object, and raises if it cannot.
    """
    children: Iterable[tuple[str, Any]] = roots.items()
    ancestors: set[int] = set()
    path = ""
    unpicklable = None
    for _ in range(_MAX_DEPTH):
        failing = _first_failing(children, dump, ancestors)
        if failing is None:
            break
        step, unpicklable = failing
        path += step
        ancestors.add(id(unpicklable))
        children = pickled_children(unpicklable)
    if not path:
        return None
    cls = type(unpicklable)
    return f"{path} (a {cls.__module__}.{cls.__qualname__})"


def _first_failing(children: Iterable[tuple[str, Any]], dump: _Dump, ancestors: set[int]) -> tuple[str, Any] | None:
    for step, child in children:
        if id(child) not in ancestors and _fails(child, dump, ancestors):
            return step, child
    return None


def _fails(value: Any, dump: _Dump, ancestors: set[int]) -> bool:
    """Whether pickling fails because of this value, or of something below it. `ancestors` holds ids."""
    if type(value) in (str, int, float, bytes):
        return False
    try:
        dump(value)
    except Exception:
        points_back = any(id(child) in ancestors for _, child in pickled_children(value))
        if not points_back:
            return True
        # An object that points back to its owner fails with it, so it counts only if another child fails too.
        return any(
            id(child) not in ancestors and _fails(child, dump, ancestors | {id(value)})
            for _, child in pickled_children(value)
        )
    return False
