"""Finds out whether loading really holds a lock when it assigns to an attribute or an entry."""

import contextlib
import sys
import threading
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from unstall._inspect import children
from unstall._inspect.snapshot import Change, Place, entries_of
from unstall._inspect.visits.containers import MAX_SHORT_LENGTH
from unstall._inspect.walk import Fingerprint
from unstall._worker.handles import LOCK_TYPES

_MAX_WATCHED = 16  # each is looked up at every line that is traced


def holds_lock(owner: Any) -> bool:
    """Whether an object has a lock or a condition among its own attributes or entries."""
    if children.stored_length(owner) > MAX_SHORT_LENGTH:
        return False
    parts = vars(owner) if issubclass(type(owner), type) else entries_of(owner)
    return any(type(part) in (*LOCK_TYPES, threading.Condition) for part in parts.values())


class LockCheck:
    """Traces single calls of the dataset, line by line. A thread guard owns one, and uses it for its first calls."""

    def __init__(self) -> None:
        self.watched: dict[Place, Change] = {}
        self.unguarded: set[Place] = set()  # assigned to while no lock was held
        self._assigned: set[Place] = set()
        self._has_locks = False

    def guarded(self) -> set[Place]:
        """Return the places that have been assigned to, and only while a lock was held."""
        return self._assigned - self.unguarded

    def watch(self, change: Change) -> None:
        """Watch an attribute or a dict's entry in the calls that follow. Any other change is passed over."""
        if self._has_locks and len(self.watched) < _MAX_WATCHED and change.key in _namespace_of(change.owner):
            self.watched[change.place] = change

    @contextlib.contextmanager
    def tracing(self, fingerprint: Fingerprint) -> Iterator[None]:
        """Trace the call within. Any lock in the fingerprint counts, so no other thread may be loading."""
        locks = [value for value in fingerprint.objects.values() if type(value) in LOCK_TYPES]
        self._has_locks = bool(locks)
        if not self.watched or sys.gettrace() is not None:  # a debugger comes first
            yield
            return
        namespaces = {place: _namespace_of(change.owner) for place, change in self.watched.items()}
        values = {place: namespace.get(place[1]) for place, namespace in namespaces.items()}

        def on_event(_frame: FrameType, _event: str, _argument: Any) -> Any:
            # A line begins before a lock is released, even at the end of a ``with`` block.
            for place, namespace in namespaces.items():
                value = namespace.get(place[1])
                if value is not values[place]:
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
