"""Finds out whether loading really holds a lock when it writes to an attribute, an entry or a buffer."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Container, Iterator, Mapping
from types import FrameType
from typing import Any

from unstall._inspect import children
from unstall._inspect.ownership import is_user_module
from unstall._inspect.snapshot import Change, Place, entries_of
from unstall._inspect.visits.containers import MAX_SHORT_LENGTH
from unstall._inspect.walk import Fingerprint
from unstall._worker.fetching.buffers import digest_of_buffer, is_buffer
from unstall._worker.handles import LOCK_TYPES

_MAX_WATCHED = 16  # each is looked up at every line that is traced


def uses_lock(owner: Any, loading_names: Container[str]) -> bool:
    """Whether an object holds a lock or a condition. One of the user's must be among the names that loading uses."""
    if children.stored_length(owner) > MAX_SHORT_LENGTH:
        return False
    parts = vars(owner) if issubclass(type(owner), type) else entries_of(owner)
    names = [name for name, part in parts.items() if type(part) in (*LOCK_TYPES, threading.Condition)]
    if is_user_module(type(owner).__module__):
        return any(name in loading_names for name in names)
    return bool(names)


class LockCheck:
    """Traces single calls of the dataset, line by line. A thread guard owns one, and uses it for its first calls."""

    def __init__(self) -> None:
        self.watched: dict[Place, Callable[[], Any]] = {}  # for each, what reads its value or its digest
        self.unguarded: set[Place] = set()  # assigned to while no lock was held
        self._assigned: set[Place] = set()
        self._has_locks = False

    def guarded(self) -> set[Place]:
        """Return the places that have been assigned to, and only while a lock was held."""
        return self._assigned - self.unguarded

    def watch(self, change: Change) -> None:
        """Watch an attribute, a dict's entry or a buffer in the calls that follow. Any other change is passed over."""
        if not self._has_locks or len(self.watched) >= _MAX_WATCHED:
            return
        if is_buffer(change.owner):
            self.watched[change.place] = functools.partial(digest_of_buffer, change.owner)
        elif change.key in _namespace_of(change.owner):
            self.watched[change.place] = functools.partial(_namespace_of(change.owner).get, change.key)

    @contextlib.contextmanager
    def tracing(self, fingerprint: Fingerprint) -> Iterator[None]:
        """Trace the call within. Any lock in the fingerprint counts, so no other thread may be loading."""
        locks = [value for value in fingerprint.objects.values() if type(value) in LOCK_TYPES]
        self._has_locks = bool(locks)
        if not self.watched or sys.gettrace() is not None:  # a debugger comes first
            yield
            return
        values = {place: read() for place, read in self.watched.items()}

        def on_event(_frame: FrameType, _event: str, _argument: Any) -> Any:
            # A line begins before a lock is released, even at the end of a ``with`` block.
            for place, read in self.watched.items():
                value = read()
                is_same_number = type(value) is int and type(values[place]) is int and value == values[place]
                if value is not values[place] and not is_same_number:
                    values[place] = value
                    self._assigned.add(place)
                    if not any(map(_is_held, locks)):
                        self.unguarded.add(place)
            return sys.gettrace()  # this function. Naming it would make a cycle, which would keep the dataset

        sys.settrace(on_event)
        try:
            yield
        finally:
            sys.settrace(None)


def _namespace_of(owner: Any) -> Mapping[Any, Any]:
    namespace: Mapping[Any, Any] = owner if type(owner) is dict else children.attributes_of(owner)
    return namespace


def _is_held(lock: Any) -> bool:
    """A reentrant lock has no ``locked`` before Python 3.14, but its repr tells."""
    return repr(lock).startswith("<locked")
