"""Tells whether loading reads on through an open file, so that a sample depends on those before it."""

import contextlib
import io
import weakref
from typing import Any

from unstall._inspect.children import child_values
from unstall._inspect.kinds import Kind, kind_of
from unstall._inspect.ownership import is_core_module, is_user_module
from unstall._inspect.shallow import ShallowFingerprint

_MAX_FILES = 32  # each costs a system call after every task


class FilePositions:
    """The positions that the user's files had before loading used them. A worker's change check owns one.

    It watches nothing if the user's code seeks, and no file within a library's object, such as an archive. The position
    then moves all the time, and that shows nothing.
    """

    def __init__(self, fingerprint: ShallowFingerprint) -> None:
        self._positions: weakref.WeakKeyDictionary[io.IOBase, int | None] = weakref.WeakKeyDictionary()
        self._does_code_seek = "seek" in fingerprint.names
        for value_id, value in fingerprint.objects.items():
            if self._is_worth_watching(value) and not _is_library_object(fingerprint.parents[value_id]):
                self._positions[value] = _position_of(value)

    def add_opened(self, handle: Any) -> None:
        """Watch a handle that loading has opened, if it is a file or directly holds some."""
        members = () if _is_library_object(handle) else child_values(handle)
        for value in (handle, *members):
            if self._is_worth_watching(value):
                self._positions.setdefault(value, 0)

    def has_any_moved(self) -> bool:
        return any(not file.closed and _position_of(file) != start for file, start in self._positions.items())

    def _is_worth_watching(self, value: Any) -> bool:
        if self._does_code_seek or len(self._positions) >= _MAX_FILES:
            return False
        cls = type(value)
        if kind_of(cls) is not Kind.EXTENSIBLE or not issubclass(cls, io.IOBase) or not is_core_module(cls.__module__):
            return False
        with contextlib.suppress(OSError, ValueError):  # it is closed
            return bool(value.seekable() and not value.writable())
        return False


def _is_library_object(value: Any) -> bool:
    return kind_of(type(value)) is Kind.ATTRIBUTES and not is_user_module(type(value).__module__)


def _position_of(file: io.IOBase) -> int | None:
    """Return None for a text file that is being iterated over, which refuses to tell."""
    try:
        return file.tell()
    except (OSError, ValueError):
        return None
