"""Lets one call of the dataset at a time use the attributes that loading overwrites.

A call takes the lock when it first uses such an attribute, and keeps it to its end. What it does before that, which is
usually the wait for storage, still runs beside other calls.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

# A call that holds the lock for this long may be waiting for one of the user's, which a waiting thread holds.
_MAX_HOLD_SECONDS = 20.0
# An attribute that so many calls have found empty, and left so, is not one that loading fills on first use.
_MAX_EMPTY_READS = 2


class AttributeLock:
    """The one lock for all the attributes of a worker's dataset. Its thread guard owns it."""

    def __init__(self) -> None:
        self.used_at_once: LockedAttribute | None = None  # one that two calls may have shared after all
        self.turns = 0  # how often it has been taken
        self.unlocked_reads: dict[int, set[LockedAttribute]] = {}  # by thread, those of its running call
        self._lock = threading.Lock()
        self._holder: int | None = None
        self._is_kept = False  # until the holder's call ends
        self._is_abandoned = False

    def take(self, attribute: "LockedAttribute") -> None:
        """Wait until the calling thread holds it. It keeps it to the end of its call."""
        self._acquire(attribute)
        if self._holder == threading.get_ident():
            self._is_kept = True

    @contextlib.contextmanager
    def borrowed(self, attribute: "LockedAttribute") -> Iterator[None]:
        """Hold it for a part of a call. A second lock for that could be taken in either order, and would deadlock."""
        was_held = self._holder == threading.get_ident()
        self._acquire(attribute)
        try:
            yield
        finally:
            if not was_held and not self._is_kept:
                self._release()

    def _acquire(self, attribute: "LockedAttribute") -> None:
        thread = threading.get_ident()
        while self._holder != thread and not self._is_abandoned:
            turns = self.turns
            if self._lock.acquire(timeout=_MAX_HOLD_SECONDS):
                self._holder = thread
                self.turns += 1
            elif self.turns == turns:
                self._is_abandoned = True
                self.used_at_once = attribute

    def end_call(self) -> None:
        self.unlocked_reads.pop(threading.get_ident(), None)
        self._release()

    def _release(self) -> None:
        if self._holder == threading.get_ident():
            self._holder = None
            self._is_kept = False
            self._lock.release()


class LockedAttribute:
    """How calls use one attribute of one object. The descriptor that has taken it over keeps this.

    Writing takes the lock. Reading does so only once the attribute is overwritten, since many are filled just once.
    Finding it empty takes the lock too, so that only one call fills it.
    """

    def __init__(self, lock: AttributeLock, describe: Callable[[], str]) -> None:
        self.describe = describe  # gives its name for a warning
        self.is_overwritten = False
        self.was_assigned = False  # under the lock, which a write to ``__dict__`` or by a helper thread passes by
        self.is_guarded = False  # by a lock of the user's, so that this one is not needed
        self._lock = lock
        self._first_turn: int | None = None  # in which it was written
        self._empty_turns: set[int] = set()  # in which it was found empty

    def before_read(self, is_empty: bool) -> None:
        if self.is_guarded:
            return
        if self.is_overwritten:
            self._lock.take(self)
        elif is_empty and len(self._empty_turns) < _MAX_EMPTY_READS:
            self._lock.take(self)
            self._empty_turns.add(self._lock.turns)
        else:
            self._lock.unlocked_reads.setdefault(threading.get_ident(), set()).add(self)

    def before_write(self, is_replacing: bool) -> None:
        """`is_replacing` says that it holds a value other than None, on which another call may be relying."""
        if self.is_guarded:
            return
        lock = self._lock
        lock.take(self)
        if self._first_turn is None:
            self._first_turn = lock.turns
        self.is_overwritten |= self._first_turn != lock.turns
        thread = threading.get_ident()
        if is_replacing and any(
            self in reads for other, reads in lock.unlocked_reads.copy().items() if other != thread
        ):
            self.is_overwritten = True
            lock.used_at_once = self
