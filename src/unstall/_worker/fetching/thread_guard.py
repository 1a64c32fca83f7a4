"""Keeps loading threads from overwriting each other's values, such as a crop that is chosen for an image and its label.

The first samples are loaded alone, to see what loading *overwrites*: changes more than once. What it only fills, such
as a cache, the threads can share. In a worker, calls then take turns with an overwritten attribute. With anything else
that is overwritten, the threads load one sample at a time.
"""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from torch.utils.data import Dataset

from unstall._inspect.children import attributes_of
from unstall._inspect.code import assigned_attributes, names_in
from unstall._inspect.kinds import PRIMITIVES, Kind, kind_of
from unstall._inspect.paths import Paths
from unstall._inspect.scratch import scratch_attributes
from unstall._inspect.shallow import FORKED_LIMITS, fingerprint_shallow
from unstall._inspect.snapshot import Change, Place, Snapshot, entries_of
from unstall._worker.fetching.attribute_lock import AttributeLock, LockedAttribute
from unstall._worker.fetching.buffers import Buffers
from unstall._worker.fetching.loading_code import loading_functions
from unstall._worker.fetching.lock_check import LockCheck, uses_lock
from unstall._worker.fetching.reseeding import Reseeding
from unstall._worker.fetching.shared_handles import warning_for_threads
from unstall._worker.fetching.thread_attributes import lock_for_threads, separate_for_threads
from unstall._worker.fetching.tokenizer_lock import lock_tokenizer_calls

_FIRST_CALLS = 3  # the first may store the very value that was there
_MAX_FIRST_CALLS_SECONDS = 1.0  # the other threads wait no longer, since those samples may be waiting for them
# A review that finds a change costs a new snapshot, and a growing cache makes each find one. So after this many, each
# is followed by a pause that is so many times as long as it took.
_REVIEWS_WITHOUT_PAUSE = 16
_PAUSE_FACTOR = 100
_ADVICE = "Keep it in a local variable or a threading.local, or guard it with a lock that the same object holds."


class ThreadGuard:
    """Decides when a loading thread may call the dataset. The threads' owner keeps one while they run."""

    def __init__(self, dataset: Any, threads: int, in_worker: bool) -> None:
        """In a worker it changes classes, so make it before their first fingerprint. The main process's stay as is."""
        self.warning: str | None = None  # for the owner to give to the user
        self._dataset = dataset
        self._threads = threads
        self._in_worker = in_worker
        self._is_serial = False
        self._turn = threading.Lock()  # held for a call that must run alone
        self._attribute_lock = AttributeLock()
        self._locked: dict[Place, LockedAttribute] = {}
        self._times_changed: Counter[Place] = Counter()
        self._lock_check = LockCheck()
        self._reviews = 0  # that have found a change
        self._next_review_at = 0.0
        self._opened_handles: list[Any] = []  # since the last review
        self._look_again()
        objects = [dataset, *self._fingerprint.objects.values()]
        functions = loading_functions(objects)
        self._loading_names = {name for function in functions for name in names_in(function.__code__).all}
        self._reseeding = Reseeding(objects, functions)
        self._had_handle_warning = warning_for_threads(self._fingerprint) is not None
        self._protect_in_advance()
        self._buffers.remember(in_full=True)

        self._first_calls = threading.Condition()  # guards the rest
        self._first_calls_left = _FIRST_CALLS
        self._is_in_first_call = False

    def _look_again(self) -> None:
        self._fingerprint = fingerprint_shallow([self._dataset], FORKED_LIMITS, hashing=False)
        self._take_snapshot()
        self._buffers = Buffers(self._fingerprint, self._dataset)
        self._paths = Paths(self._fingerprint, [("dataset", self._dataset)])

    def _take_snapshot(self) -> None:
        self._snapshot = Snapshot(self._fingerprint, on_handle=self._opened_handles.append)

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Wait until this thread may call the dataset, and hold that right for one call."""
        is_first_call = bool(self._first_calls_left) and self._take_first_call()
        try:
            if is_first_call:
                with self._turn, self._lock_check.tracing(self._fingerprint), self._reseeding.watching():
                    yield
            else:
                with self._turn if self._is_serial else contextlib.nullcontext():
                    yield
        finally:
            self._attribute_lock.end_call()
            used_at_once = self._attribute_lock.used_at_once
            if used_at_once is not None:
                self._attribute_lock.used_at_once = None
                self._is_serial = True
                self._warn_late(used_at_once.describe())
            if is_first_call:
                self._end_first_call()

    @contextlib.contextmanager
    def between_calls(self) -> Iterator[None]:
        """Keep out a call that must run alone, while the owner uses the generators."""
        is_held = False
        if self._is_serial or self._first_calls_left:
            is_held = self._turn.acquire(timeout=-1 if self._is_serial else _MAX_FIRST_CALLS_SECONDS)
        try:
            yield
        finally:
            if is_held:
                self._turn.release()

    # The first calls

    def _take_first_call(self) -> bool:
        """Wait until this thread may load alone. Returns False instead once the first calls are over."""
        with self._first_calls:
            is_free = self._first_calls.wait_for(lambda: not self._is_in_first_call, _MAX_FIRST_CALLS_SECONDS)
            if self._first_calls_left and is_free:
                self._is_in_first_call = True
                return True
            if self._first_calls_left:
                self._end_first_calls()
            return False

    def _end_first_call(self) -> None:
        with self._first_calls:
            try:
                self._check_reseeding()
                if self._first_calls_left:
                    self._examine_first_call()
            finally:
                self._is_in_first_call = False
                self._first_calls.notify_all()

    def _check_reseeding(self) -> None:
        if self._reseeding.found:
            cause = f"{self._reseeding.found[0]} seeds a generator"
            self._load_one_at_a_time(cause, "Draw from a generator that is made for the sample.")

    def _examine_first_call(self) -> None:
        changes = self._snapshot.changes() + self._buffers.changes()
        for place in self._lock_check.guarded() & self._locked.keys():
            self._locked[place].is_guarded = True
        self._times_changed.update(self._lock_check.unguarded)
        for change in self._overwritten(changes, max_fills=1):
            self._protect(change)
        for change in changes:
            self._lock_check.watch(change)
        if changes:
            self._look_again()
            self._buffers.remember(in_full=True)
        # After two calls that have changed nothing, a third would show no more.
        has_changed = bool(self._times_changed or self._lock_check.watched)
        if self._first_calls_left == 1 or (self._first_calls_left == 2 and not has_changed):
            self._end_first_calls()
        else:
            self._first_calls_left -= 1

    def _end_first_calls(self) -> None:
        self._look_again()
        self._check_handles()
        self._check_reseeding()
        self._protect_in_advance()  # what has been made since
        self._buffers.remember(in_full=False)
        self._first_calls_left = 0

    def _check_handles(self) -> None:
        """Warn of a handle that loading has opened. The owner warns of those that were there before."""
        if not self._had_handle_warning and self.warning is None:
            self.warning = warning_for_threads(self._fingerprint, self._opened_handles)
            self._had_handle_warning = self.warning is not None
        self._opened_handles.clear()

    # Later calls

    def review(self) -> None:
        """Deal with what loading has turned out to overwrite after all. The owner calls it between batches."""
        start = perf_counter()
        if self._first_calls_left or self._is_serial or start < self._next_review_at:
            return
        changes = self._snapshot.changes() + self._buffers.changes()
        if not changes and not self._opened_handles:
            return
        self._check_handles()
        # Each thread may find the same entry of a cache missing, and fill it.
        for change in self._overwritten(changes, max_fills=self._threads):
            self._protect(change)
            self._warn_late(self._paths.of_change(change))
        self._take_snapshot()
        self._buffers.remember(in_full=False)
        self._reviews += 1
        if self._reviews > _REVIEWS_WITHOUT_PAUSE:
            self._next_review_at = start + _PAUSE_FACTOR * (perf_counter() - start)

    def _warn_late(self, name: str) -> None:
        self.warning = (
            f"Loading changes {name}, which the threads of threads_per_worker have shared so far. "
            f"Some samples may have got another's value. {_ADVICE}"
        )
        if self._is_serial:
            self.warning += " The threads now load one sample at a time."

    # Telling what is overwritten, and protecting it

    def _overwritten(self, changes: list[Change], max_fills: int) -> list[Change]:
        """Return those of one look's changes that earlier looks have seen too, and that threads cannot share.

        An entry of a dict or a list may get a new object `max_fills` times. Anything else may change once.
        """
        overwritten = []
        for change in {change.place: change for change in changes}.values():
            locked = self._locked.get(change.place)
            if (locked is None or not locked.was_assigned) and not self._can_share(change):
                self._times_changed[change.place] += 1
                may_be_refill = issubclass(type(change.owner), dict | list) and not _holds_plain_value(change)
                if self._times_changed[change.place] > (max_fills if may_be_refill else 1):
                    overwritten.append(change)
        return overwritten

    def _can_share(self, change: Change) -> bool:
        """True for a cache, a table with a place for each sample, and what a lock guards."""
        owner = change.owner
        if change.is_table or kind_of(type(owner)) is Kind.WRAPPER or issubclass(type(owner), threading.local):
            return True
        is_row_unknown = type(change.key) is not int
        if (is_row_unknown and self._buffers.is_table(owner)) or change.place in self._lock_check.guarded():
            return True
        while owner is not None and change.place not in self._lock_check.unguarded:
            if uses_lock(owner, self._loading_names):
                return True
            owner = self._fingerprint.parents.get(id(owner))
        return False

    def _protect_in_advance(self) -> None:
        """Protect what is known or likely to be overwritten, though it has not been seen to be."""
        objects = list(self._fingerprint.objects.values())
        if self._in_worker:
            self._prepare_classes(objects)
        else:
            for value in objects:
                if scratch_attributes(type(value)):
                    cause = f"{self._paths.of(value)} keeps values between its steps"
                    self._load_one_at_a_time(cause, "With num_workers of 1 or more, each thread gets its own.")
                    break
        self._take_snapshot()

    def _prepare_classes(self, objects: list[Any]) -> None:
        """Separate the scratch attributes, and lock the tokenizers and the attributes that methods may assign to."""
        # One that uses a lock is taken to be written for threads, until it is seen not to be.
        unlocked = [
            value for value in filter(_is_dataset_or_transform, objects) if not uses_lock(value, self._loading_names)
        ]
        assigners = [(value, assigned_attributes(type(value))) for value in unlocked]
        for value in objects:
            for name in scratch_attributes(type(value)):
                separate_for_threads(value, name)
            lock_tokenizer_calls(type(value), self._attribute_lock)
        # One transform may assign to an attribute of another.
        assigned_by_any = {name for _, names in assigners for name in names}
        for value, own_names in assigners:
            names = own_names | assigned_by_any.intersection(attributes_of(value))
            for name in names - scratch_attributes(type(value)):
                self._lock_attribute(Change(value, name))

    def _protect(self, change: Change) -> None:
        passes_lock_by = change.place in self._locked
        if not passes_lock_by and self._lock_attribute(change):
            self._locked[change.place].is_overwritten = True
            return
        advice = _ADVICE
        if not self._in_worker:
            advice += " With num_workers of 1 or more, calls only take turns from their first use of an attribute."
        self._load_one_at_a_time(f"loading overwrites {self._paths.of_change(change)}", advice)

    def _lock_attribute(self, change: Change) -> bool:
        is_attribute = type(change.key) is str and kind_of(type(change.owner)) is Kind.ATTRIBUTES
        if self._in_worker and is_attribute and change.place not in self._locked:
            locked = LockedAttribute(self._attribute_lock, functools.partial(self._paths.of_change, change))
            if lock_for_threads(change.owner, change.key, locked):
                self._locked[change.place] = locked
        return change.place in self._locked

    def _load_one_at_a_time(self, cause: str, advice: str) -> None:
        if not self._is_serial:
            self._is_serial = True
            self.warning = f"threads_per_worker is off from here on: {cause}, which the threads share. {advice}"


def _holds_plain_value(change: Change) -> bool:
    """A number or a string is compared by value, so filling its entry again would not have been a change."""
    value = entries_of(change.owner).get(change.key)
    parts = value if type(value) is tuple else (value,)
    return value is not None and all(type(part) in PRIMITIVES for part in parts)


def _is_dataset_or_transform(value: Any) -> bool:
    is_either = callable(value) or Dataset in type(value).__mro__
    return is_either and kind_of(type(value)) is Kind.ATTRIBUTES
