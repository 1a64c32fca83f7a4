"""Keeps loading threads from overwriting each other's values, such as a crop that is chosen for an image and its label.

The first two samples are loaded alone. Each thread then gets its own copy of what they changed, and of the objects
that are known to keep scratch values. If one of those cannot be copied, the threads load one sample at a time.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from unstall._inspect.children import stored_length
from unstall._inspect.kinds import Kind, kind_of
from unstall._inspect.partial_copies import CopyPlan
from unstall._inspect.paths import Paths
from unstall._inspect.scratch import scratch_attributes
from unstall._inspect.shallow import FORKED_LIMITS, ShallowFingerprint, fingerprint_shallow
from unstall._inspect.snapshot import Change, Snapshot, entries_of
from unstall._inspect.visits.containers import MAX_SHORT_LENGTH
from unstall._worker.handles import LOCK_TYPES

_MAX_COPIED_TENSOR_BYTES = 16 << 20  # a larger one is a table, of which each sample has its own rows
_FIRST_CALLS = 2  # one alone may store the very value that was there
_MAX_FIRST_CALL_SECONDS = 1.0  # the other threads wait no longer, since those samples may be waiting for them
_GUARD_TYPES = (*LOCK_TYPES, threading.Condition)
_MAX_REVIEWS = 16  # of those that find a change. Each costs a new snapshot


class ThreadCopies:
    """Gives each loading thread the dataset that it is to use. The threads' owner keeps one while they run."""

    def __init__(self, dataset: Any, threads: int, in_worker: bool) -> None:
        """In a worker all transforms are copied, in case they store something only now and then.

        In the main process as little as possible is, since the user may look at the dataset or edit it.
        """
        self.warning: str | None = None  # for the owner to give to the user
        self._dataset = dataset
        self._threads = threads
        self._in_worker = in_worker
        self._datasets: list[Any] = []  # by thread, once the first samples have been loaded
        self._is_serial = True
        self._lock = threading.Lock()  # held to load, where there can be no copies
        self._has_copies = threading.Event()

        self._first_calls = threading.Condition()  # guards these three
        self._first_calls_left = _FIRST_CALLS
        self._is_in_first_call = False
        self._first_changes: list[Change] = []

        self._copied_ids: set[int] = set()
        self._overwritten: set[tuple[int, Any]] = set()  # the owner's id and the name of each, if threads share it
        self._reviews_left = _MAX_REVIEWS
        self._snapshot_of_copies: tuple[Snapshot, Paths] | None = None
        self._take_snapshot()

    def _take_snapshot(self) -> None:
        self._fingerprint = _fingerprint_of([self._dataset])
        self._snapshot = Snapshot(self._fingerprint)
        self._paths = Paths(self._fingerprint, [("dataset", self._dataset)])

    @contextlib.contextmanager
    def dataset_for(self, thread: int) -> Iterator[Any]:
        """Give a thread its dataset for one call."""
        if not self._has_copies.is_set() and self._take_first_call():
            try:
                yield self._dataset
            finally:
                self._end_first_call()
            return
        with self._lock if self._is_serial else contextlib.nullcontext():
            yield self._datasets[thread]

    def _take_first_call(self) -> bool:
        """Wait until this thread may load alone. Returns False instead once there are copies."""
        with self._first_calls:
            is_free = self._first_calls.wait_for(lambda: not self._is_in_first_call, _MAX_FIRST_CALL_SECONDS)
            if is_free and not self._has_copies.is_set():
                self._is_in_first_call = True
                return True
            self._make_first_copies()
            return False

    def _end_first_call(self) -> None:
        with self._first_calls:
            self._first_calls_left -= 1
            self._first_changes += self._snapshot.changes()
            if not self._first_calls_left:
                self._make_first_copies()
            self._is_in_first_call = False
            self._first_calls.notify_all()

    def _make_first_copies(self) -> None:
        if not self._has_copies.is_set():
            self._make_copies(self._first_changes + self._snapshot.changes())
            self._has_copies.set()

    def _make_copies(self, changes: list[Change]) -> None:
        changes = list(filter(self._can_be_overwritten, changes))
        names = {id(change.owner): self._paths.of_change(change) for change in changes}
        self._take_snapshot()
        objects = self._fingerprint.objects.values()
        plan = CopyPlan(self._fingerprint)
        # What had no value may have been filled once and for all. If not, `review` will see it change again.
        needed = [change.owner for change in changes if not plan.add(change.owner) and not change.was_empty]
        needed += [value for value in objects if scratch_attributes(type(value)) and not plan.add(value)]
        for value in objects:
            is_transform = callable(value) and kind_of(type(value)) is Kind.ATTRIBUTES and not _holds_lock(value)
            if id(value) in self._copied_ids or (is_transform and self._in_worker):
                plan.add(value)

        if needed:
            self.warning = (
                f"threads_per_worker is off: loading changes {names.get(id(needed[0])) or self._paths.of(needed[0])}, "
                "and the threads cannot each have a copy of that. Keep it in an attribute of the dataset or in a "
                "threading.local, or guard it with a lock that the same object holds."
            )
            self._is_serial = True
            self._datasets = [self._dataset] * self._threads
            return
        self._copied_ids = plan.ids
        self._datasets = [plan.copy(self._dataset) for _ in range(self._threads)]
        if self._in_worker and plan.ids:
            fingerprint = _fingerprint_of(self._datasets)
            self._snapshot_of_copies = (
                Snapshot(fingerprint),
                Paths(fingerprint, [("dataset", copy) for copy in self._datasets]),
            )
        self._is_serial = False

    def review(self) -> None:
        """Follow the user's edits of what was copied, and warn of a shared value that loading keeps overwriting.

        The owner calls it between batches.
        """
        if self._is_serial or not self._reviews_left:
            return
        changes = self._snapshot.changes()
        if not self._in_worker and any(id(change.owner) in self._copied_ids for change in changes):
            self._make_copies([])
            return
        for change in filter(self._can_be_overwritten, changes):
            place = (id(change.owner), change.key)
            if place in self._overwritten:
                self._reviews_left = 0
                self.warning = (
                    f"Loading changes {self._paths.of_change(change)}, which the threads of threads_per_worker share. "
                    "One sample may get another's value. Keep it in a local variable or a threading.local."
                )
                return
            self._overwritten.add(place)
        if changes:
            if self._in_worker:
                self._reviews_left -= 1
            self._snapshot = Snapshot(self._fingerprint)

    def _can_be_overwritten(self, change: Change) -> bool:
        """False for what threads can share: a cache, a table with a place for each sample, or what a lock guards."""
        owner = change.owner
        kind = kind_of(type(owner))
        if change.is_table or kind is Kind.WRAPPER or issubclass(type(owner), threading.local):
            return False
        if kind is Kind.TENSOR and owner.numel() * owner.element_size() > _MAX_COPIED_TENSOR_BYTES:
            return False
        while owner is not None:
            if _holds_lock(owner):
                return False
            owner = self._fingerprint.parents.get(id(owner))
        return True

    def changed_in_copies(self) -> str | None:
        """Return the name of something that loading has changed in a worker's copies, if there is any."""
        if self._snapshot_of_copies is None:
            return None
        snapshot, paths = self._snapshot_of_copies
        changes = snapshot.changes()
        if not changes:
            return None
        self._snapshot_of_copies = None
        return paths.of_change(changes[0])


def _fingerprint_of(roots: list[Any]) -> ShallowFingerprint:
    return fingerprint_shallow(roots, FORKED_LIMITS, hashing=False)


def _holds_lock(owner: Any) -> bool:
    if stored_length(owner) > MAX_SHORT_LENGTH:
        return False
    parts = vars(owner) if isinstance(owner, type) else entries_of(owner)
    return any(type(part) in _GUARD_TYPES for part in parts.values())
