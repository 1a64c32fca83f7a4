"""Reads from a thread's stack which sample it is loading, and at which line."""

import operator
import reprlib
import traceback
from types import FrameType
from typing import Any

from unstall._doctor.recording.places import is_users, place_of
from unstall._doctor.recording.records import CodeLocation
from unstall._util.user_calls import declaration_of

_TRANSFORM_METHODS = frozenset({"__call__", "forward"})
# Keys may be paths. Cut to reprlib's 30 characters, they name no file, and different ones pass for one slow sample.
_KEYS = reprlib.Repr()
_KEYS.maxstring = _KEYS.maxother = 300


def read_stack(innermost: FrameType) -> tuple[CodeLocation | None, int | str | None]:
    """The location and the dataset index. Neither, unless the thread is in the dataset or in ``collate_fn``."""
    above: list[FrameType] = []
    for frame, _ in traceback.walk_stack(innermost):
        call = declaration_of(frame.f_code)
        if call is not None and call.purpose != "other":
            key = None if call.key_variable is None else frame.f_locals.get(call.key_variable)
            shown = next(filter(is_users, above), innermost)
            line = f"{place_of(shown)} in {shown.f_code.co_name}"
            return CodeLocation(call.purpose == "collating", line, _transform_in(above)), _name_of(key)
        above.append(frame)
    return None, None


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
