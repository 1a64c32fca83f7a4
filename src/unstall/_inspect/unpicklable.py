"""Finds the part of an object that cannot be pickled."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

_DEEPEST = 32


def path_to_unpicklable(roots: dict[str, Any], dump: Callable[[Any], object]) -> str | None:
    """A path such as ``dataset.dataset.conn``, and the type of what lies there. `dump` raises if pickling fails."""
    parts: Iterator[tuple[str, Any]] = iter(roots.items())
    path, seen, culprit = "", set[int](), None
    for _ in range(_DEEPEST):
        found = next(((name, part) for name, part in parts if id(part) not in seen and _fails(dump, part, seen)), None)
        if found is None:
            break
        path, culprit = path + found[0], found[1]
        seen.add(id(culprit))
        parts = _parts(culprit)
    return f"{path} (a {type(culprit).__module__}.{type(culprit).__qualname__})" if path else None


def _fails(dump: Callable[[Any], object], value: Any, above: set[int]) -> bool:
    if type(value) in (str, int, float, bytes):
        return False
    try:
        dump(value)
    except Exception:
        # One that only points back to its owner fails too, and is not to blame.
        return not any(id(part) in above for _, part in _parts(value)) or any(
            id(part) not in above and _fails(dump, part, above | {id(value)}) for _, part in _parts(value)
        )
    return False


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    with contextlib.suppress(Exception):
        if isinstance(value, dict):
            yield from ((f"[{key!r}]", part) for key, part in value.items())
        elif isinstance(value, list | tuple):
            yield from ((f"[{place}]", part) for place, part in enumerate(value))
        elif isinstance(value, functools.partial):
            yield from ((f".{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
        elif isinstance(value, types.MethodType):
            yield ".__self__", value.__self__
        elif isinstance(value, types.FunctionType):
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            yield from ((f" -> {name}", cell.cell_contents) for name, cell in cells)
            names = [name for name in value.__code__.co_names if name in value.__globals__]
            yield from ((f" -> {name}", value.__globals__[name]) for name in names)
        elif not isinstance(value, type | types.ModuleType):
            state = value.__getstate__() if hasattr(value, "__getstate__") else vars(value)
            for attributes in state if isinstance(state, tuple) else (state,):
                if isinstance(attributes, dict):
                    yield from ((f".{name}", part) for name, part in attributes.items())
