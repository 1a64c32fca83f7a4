"""Tells whether loading reads on through an open file, so that a sample depends on those before it."""

import contextlib
import io
import mmap
import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

from unstall._inspect import children, kinds
from unstall._inspect.kinds import Kind, kind_of
from unstall._inspect.ownership import is_core_module, is_user_module
from unstall._inspect.shallow import ShallowFingerprint
from unstall._inspect.visits.containers import MAX_SHORT_LENGTH

_MAX_FILES = 32  # each costs a system call after every task
_MAX_DEPTH = 3  # of a file within a handle that loading has opened


class FilePositions:
    """The positions that the user's files had before loading used them. A worker's change check owns one.

    Moving shows nothing if each sample seeks. To see whether it does, a worker's second sample is traced.
    Where that cannot be done, a library is taken to seek, and so is the user's code if it has the word.
    """

    def __init__(self, fingerprint: ShallowFingerprint) -> None:
        self._positions: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()
        self._may_seek = "seek" in fingerprint.names
        self._does_seek: bool | None = None  # until it has been traced
        for value_id, value in fingerprint.objects.items():
            if self._is_worth_watching(value):
                self._positions[value] = _position_of(value)
                self._may_seek |= _is_library_object(fingerprint.parents[value_id])

    def add_opened(self, handle: Any) -> None:
        """Watch the files of a handle that loading has opened."""
        for value in _parts_of(handle, _MAX_DEPTH):
            if self._is_worth_watching(value):
                self._positions.setdefault(value, 0)
                self._may_seek |= _is_library_object(handle)

    def begin_trace(self) -> None:
        """Look for a seek in one of the files, until `end_trace`."""
        if self._positions and sys.getprofile() is None:
            self._does_seek = False
            sys.setprofile(self._on_profile_event)

    def end_trace(self) -> None:
        if sys.getprofile() == self._on_profile_event:
            sys.setprofile(None)

    def _on_profile_event(self, frame: FrameType, event: str, c_function: Any) -> None:
        if event == "c_call" and c_function.__name__ == "seek":
            file = c_function.__self__
        elif event == "call" and frame.f_code.co_name == "seek":
            file = frame.f_locals.get("self")
        else:
            return
        if any(file is watched for watched in self._positions):
            self._does_seek = True
            self.end_trace()

    def has_any_moved(self) -> bool:
        """Whether a file has moved, though loading does not seek."""
        if self._may_seek if self._does_seek is None else self._does_seek:
            return False
        return any(_is_open(file) and _position_of(file) != start for file, start in self._positions.items())

    def _is_worth_watching(self, value: Any) -> bool:
        cls = type(value)
        if len(self._positions) >= _MAX_FILES or not is_core_module(cls.__module__):
            return False
        if cls is mmap.mmap:
            return _is_open(value)
        if kind_of(cls) is not Kind.EXTENSIBLE or not issubclass(cls, io.IOBase):
            return False
        return _is_open(value) and bool(value.readable() and value.seekable())


def _parts_of(value: Any, levels_left: int) -> Iterator[Any]:
    """A handle, and what its attributes and short containers hold. A file is not entered."""
    yield value
    cls = type(value)
    if not levels_left or children.stored_length(value) > MAX_SHORT_LENGTH or kinds.is_known_handle(value):
        return
    if cls in (list, tuple, dict) or kind_of(cls) is Kind.ATTRIBUTES:
        for member in list(children.child_values(value)):
            yield from _parts_of(member, levels_left - 1)


def _is_library_object(value: Any) -> bool:
    return kind_of(type(value)) is Kind.ATTRIBUTES and not is_user_module(type(value).__module__)


def _is_open(file: Any) -> bool:
    with contextlib.suppress(ValueError):  # it has been detached
        return not file.closed
    return False


def _position_of(file: Any) -> int | None:
    """Return None for a text file that is being iterated over, which refuses to tell."""
    with contextlib.suppress(OSError, ValueError):
        return int(file.tell())
    return None
