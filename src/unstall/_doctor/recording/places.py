"""Names places in the user's code."""

import functools
import os
import sys
import sysconfig
from types import FrameType

from unstall._util import package

_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")
_INSTALL_FOLDERS = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


@functools.lru_cache(maxsize=1024)
def _name_in_library(path: str) -> str | None:
    """The file's path within its library, or None if it is the user's."""
    for folder in _INSTALL_FOLDERS:
        if folder in path:
            return path.rpartition(folder)[2]
    if path.startswith(package.FOLDER):
        return os.path.join("unstall", path.removeprefix(package.FOLDER))
    return path.removeprefix(_STANDARD) if path.startswith((_STANDARD, "<frozen ")) else None


def is_users(frame: FrameType) -> bool:
    return _name_in_library(frame.f_code.co_filename) is None


def place_of(frame: FrameType) -> str:
    path = frame.f_code.co_filename
    return f"{_name_in_library(path) or path}:{frame.f_lineno}"


def callers() -> list[FrameType]:
    """The frames that led to this call, innermost first, without unstall's own."""
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not frame.f_code.co_filename.startswith(package.FOLDER):
            frames.append(frame)
        frame = frame.f_back
    return frames


def users_places() -> tuple[str, ...]:
    """The user's lines that led to this call, innermost first."""
    return tuple(place_of(frame) for frame in callers() if is_users(frame))
