"""Turns stack frames into the ``file:line`` locations that a report shows, and picks out the user's."""

import sys
from types import FrameType

from unstall._inspect.ownership import path_in_library
from unstall._util import package


def is_user_frame(frame: FrameType) -> bool:
    """Whether the frame runs the user's code, and not a library's."""
    return path_in_library(frame.f_code.co_filename) is None


def location_of(frame: FrameType) -> str:
    """The frame's ``file:line``. A library's file is given by its short path."""
    path = frame.f_code.co_filename
    return f"{path_in_library(path) or path}:{frame.f_lineno}"


def callers() -> list[FrameType]:
    """The frames that led to this call, innermost first, without unstall's own."""
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not frame.f_code.co_filename.startswith(package.FOLDER):
            frames.append(frame)
        frame = frame.f_back
    return frames


def user_locations() -> tuple[str, ...]:
    """The ``file:line`` of each of the user's frames that led to this call, innermost first."""
    return tuple(location_of(frame) for frame in callers() if is_user_frame(frame))
