"""Calls the ``state_dict`` and ``load_state_dict`` of the user's datasets, samplers and iterators.

A state is kept as the text of `typed_json`, so it cannot change when its object does.
"""

import functools
import inspect
from typing import Any

from unstall._util import typed_json
from unstall._util.user_calls import calls_user_code


class NoStateError(Exception):
    """Raised by a ``state_dict`` of ours that has nothing to resume from. It is no fault, and is never shown."""


def has_state(value: Any) -> bool:
    """Whether an object has both methods. litdata's ``state_dict`` needs arguments, and so does not count."""
    save = getattr(value, "state_dict", None)
    if not callable(save) or not callable(getattr(value, "load_state_dict", None)):
        return False
    return not inspect.ismethod(save) or _needs_only_self(save.__func__)


@functools.lru_cache(maxsize=64)
def _needs_only_self(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    return True


@calls_user_code("other")
def save_state(value: Any) -> str:
    """Return an object's state. It raises what ``state_dict`` does, or TypeError if that cannot be written."""
    return typed_json.write(value.state_dict())


@calls_user_code("other")
def load_state(value: Any, state: str) -> None:
    """Give an object a state that `save_state` returned."""
    value.load_state_dict(typed_json.read(state))


def state_or_none(value: Any) -> str | None:
    """Return an object's state, or None if it has none or cannot give one now, as before its file is open."""
    if not has_state(value):
        return None
    try:
        return save_state(value)
    except Exception:
        return None


def load_between_passes(iterable: Any, state: str) -> None:
    """Put a stream or a sampler back as it was between two passes.

    Some keep a loaded state aside, and go to its position at their next ``iter()``. The object that saved the state
    would have begun a whole pass there. So if the state does not show once it is loaded, one ``iter()`` uses it up.
    """
    load_state(iterable, state)
    if state_or_none(iterable) != state:
        next(iter(iterable), None)
