"""Lets one call of the dataset at a time use the attributes that loading overwrites.

A call takes the lock when it first uses such an attribute, and keeps it to its end. What it does before that, which is
usually the wait for storage, still runs beside other calls.
"""

import threading
from collections.abc import Callable

# A call that holds the lock for this long may be waiting for one of the user's, which a waiting thread holds.
_MAX_HOLD_SECONDS = 20.0


class AttributeLock:
    """The one lock for all the attributes of a worker's dataset. Its thread guard owns it."""

    def __init__(self) -> None:
        self.used_at_once: LockedAttribute | None = None  # one that two calls may have shared after all
        self.turns = 0  # how often it has been taken
        self.unlocked_reads: dict[int, set[LockedAttribute]] = {}  # by thread, those of its running call
        self._lock = threading.Lock()
        self._holder: int | None = None
        self._is_abandoned = False

    def take(self, attribute: "LockedAttribute") -> None:
        """Wait until the calling thread holds it."""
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
        thread = threading.get_ident()
        self.unlocked_reads.pop(thread, None)
        if self._holder == thread:
            self._holder = None
            self._lock.release()


class LockedAttribute:
    """How calls use one attribute of one object. The descriptor that has taken it over keeps this.

    Writing takes the lock. Reading does so only once the attribute is overwritten, since many are filled just once.
    """

    def __init__(self, lock: AttributeLock, describe: Callable[[], str]) -> None:
        self.describe = describe  # gives its name for a warning
        self.is_overwritten = False
        self.was_assigned = False  # in the usual way, by any thread. A write to ``__dict__`` passes the lock by
        self.is_guarded = False  # by a lock of the user's, so that this one is not needed
        self._lock = lock
        self._first_turn: int | None = None  # in which it was written

    def before_read(self) -> None:
        if self.is_guarded:
            return
        if self.is_overwritten:
            self._lock.take(self)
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
