"""Reads from a thread's stack which sample it is loading, and at which line."""

import operator
import reprlib
from types import FrameType
from typing import Any

from unstall._doctor.recording.places import is_users, place_of
from unstall._doctor.recording.records import CodeLocation

# These call the dataset, with the index in a local named `key`, and ``collate_fn``, from a function named for it.
_CALLING_MODULES = frozenset(
    {"unstall._worker.fetching.fetch", "unstall._doctor.command.torch_fetching", "unstall._prefetch.source"}
)
_TRANSFORM_METHODS = frozenset({"__call__", "forward"})
# Keys may be paths. Cut to reprlib's 30 characters, they name no file, and different ones pass for one slow sample.
_KEYS = reprlib.Repr()
_KEYS.maxstring = _KEYS.maxother = 300


def read_stack(innermost: FrameType) -> tuple[CodeLocation | None, int | str | None]:
    """The spot and the index. Neither, unless the thread is in the dataset or in ``collate_fn``."""
    frames = []
    caller: FrameType | None = innermost
    while caller is not None and caller.f_globals.get("__name__") not in _CALLING_MODULES:
        frames.append(caller)
        caller = caller.f_back
    if caller is None:
        return None, None
    collating = any("collat" in frame.f_code.co_name for frame in (caller, *frames[-1:]))
    key = _name_of(caller.f_locals.get("key"))
    frame = next(filter(is_users, frames), innermost)
    return CodeLocation(collating, f"{place_of(frame)} in {frame.f_code.co_name}", _transform_in(frames)), key


def _transform_in(frames: list[FrameType]) -> str | None:
    for frame in frames:
        if frame.f_code.co_name in _TRANSFORM_METHODS and (owner := frame.f_locals.get("self")) is not None:
            return type(owner).__name__
    return None


def _name_of(key: Any) -> int | str | None:
    if key is None:
        return None
    try:
        return operator.index(key)
    except Exception:
        return _KEYS.repr(key)
