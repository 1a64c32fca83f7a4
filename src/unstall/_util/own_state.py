"""Calls the ``state_dict`` and ``load_state_dict`` of the user's datasets, samplers and iterators.

A state is kept as the text of `typed_json`, so it cannot change when its object does.
"""

import contextlib
import functools
import inspect
from typing import Any

from unstall._util import typed_json
from unstall._util.user_calls import calls_user_code


class NoStateError(Exception):
    """Raised by a ``state_dict`` of ours that has nothing to resume from. It is no fault, and is never shown."""


class LargeStateError(Exception):
    """A state is larger than the caller allows."""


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
def save_state(value: Any, max_bytes: int | None = None) -> str:
    """Return an object's state. It raises what ``state_dict`` does, or TypeError if that cannot be written."""
    state = value.state_dict()
    if max_bytes is not None and typed_json.estimate_bytes(state) > max_bytes:
        raise LargeStateError(
            f"it holds over {max_bytes >> 20} MB, and so is taken only after the loader's first state_dict(), or with "
            "snapshot_every_n_steps"
        )
    return typed_json.write(state)


@calls_user_code("other")
def load_state(value: Any, state: str) -> None:
    """Give an object a state that `save_state` returned."""
    value.load_state_dict(typed_json.read(state))


def state_or_none(value: Any, max_bytes: int | None = None) -> str | None:
    """Return an object's state, or None if it has none or cannot give one now, as before its file is open."""
    if not has_state(value):
        return None
    try:
        return save_state(value, max_bytes)
    except Exception:
        return None


def load_between_passes(iterable: Any, state: str) -> None:
    """Put a stream or a sampler back as it was between two passes.

    Many note that they have been given a state, and go to its position at their next ``iter()``. The object that saved
    the state would have begun a whole pass there. So that note is taken back.
    """
    attributes = getattr(iterable, "__dict__", {})
    was_true = {name for name, value in attributes.items() if value is True}
    load_state(iterable, state)
    if state_or_none(iterable) != state:  # it is kept aside, and one iter() uses it up
        next(iter(iterable), None)
        return
    flags = {name for name, value in attributes.items() if value is True} - was_true
    if not flags:
        return
    with contextlib.suppress(Exception):  # it may be unable to go on from a state that is from before its first pass
        next(iter(iterable), None)
        flags = {name for name in flags if attributes.get(name) is False}
    load_state(iterable, state)
    for name in flags:
        attributes[name] = False
        if state_or_none(iterable) != state:  # the flag is part of the state
            attributes[name] = True
