"""Reads from a thread's stack which sample it is loading, and at which line."""

import operator
import reprlib
from types import FrameType
from typing import Any

from unstall._doctor.recording.frames import is_user_frame, location_of
from unstall._doctor.recording.records import CodeLocation
from unstall._util.live_frames import LocalsReader
from unstall._util.user_calls import declaration_of, is_step

_TRANSFORM_METHODS = frozenset({"__call__", "forward"})

# Keys may be paths. Cut to reprlib's 30 characters, they name no file, and different ones pass for one slow sample.
_MAX_KEY_LENGTH = 300
_KEY_REPR = reprlib.Repr()
_KEY_REPR.maxstring = _MAX_KEY_LENGTH
_KEY_REPR.maxother = _MAX_KEY_LENGTH


def read_stack(stack: list[FrameType], variables: LocalsReader) -> tuple[CodeLocation | None, int | str | None]:
    """Returns where a thread is, and the dataset index that it is loading, if that is on the stack.

    Both are None unless the thread is in the dataset or in ``collate_fn``. The line is the innermost that the user
    wrote, or else the innermost of all.
    """
    inner_frames: list[FrameType] = []
    for frame in stack:
        call = declaration_of(frame.f_code)
        if call is None or call.purpose == "other":
            inner_frames.append(frame)
            continue
        key = None
        if call.key_variable is not None:
            key = variables.read(frame, call.key_variable)
        shown = next(filter(is_user_frame, inner_frames), None)
        # A fused step runs when its pixels are needed, and not within the transform that asked for it.
        step = _fused_step(inner_frames, variables)
        line = step
        if shown is not None or line is None:
            shown = shown or stack[0]
            line = f"{location_of(shown)} in {shown.f_code.co_name}"
        location = CodeLocation(
            collating=call.purpose == "collating",
            line=line,
            transform=step or _innermost_transform(inner_frames, variables),
        )
        return location, _plain_key(key)
    return None, None


def _fused_step(frames: list[FrameType], variables: LocalsReader) -> str | None:
    for frame in frames:
        step = getattr(variables.read(frame, "self"), "step", None) if is_step(frame.f_code) else None
        if step is not None:
            return f"fused {step}"
    return None


def _innermost_transform(frames: list[FrameType], variables: LocalsReader) -> str | None:
    for frame in frames:
        if frame.f_code.co_name not in _TRANSFORM_METHODS:
            continue
        transform = variables.read(frame, "self")
        if transform is not None:
            return type(transform).__name__
    return None


def _plain_key(key: Any) -> int | str | None:
    """The key as an int, or else as text, so that none of the user's objects is kept."""
    if key is None:
        return None
    try:
        return operator.index(key)
    except Exception:
        return _KEY_REPR.repr(key)
