"""Keeps loading threads from overwriting each other's values, such as a crop that is chosen for an image and its label.

The first samples are loaded alone, to see what loading *overwrites*: changes more than once. What it only fills, such
as a cache, the threads can share. In a worker, each thread then gets its own value of an overwritten attribute. Where
that cannot be done, the threads load one sample at a time.
"""

import contextlib
import dis
import functools
import threading
import types
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import numpy as np
import torch
import xxhash

from unstall._inspect import kinds
from unstall._inspect.kinds import Kind, kind_of
from unstall._inspect.ownership import is_core_module
from unstall._inspect.paths import Paths
from unstall._inspect.scratch import scratch_attributes
from unstall._inspect.shallow import FORKED_LIMITS, fingerprint_shallow
from unstall._inspect.snapshot import Change, Snapshot
from unstall._util.lengths import length_or_zero
from unstall._worker.fetching.lock_check import LockCheck, holds_lock
from unstall._worker.fetching.thread_attributes import separate_for_threads
from unstall._worker.handles import warning_for_threads

_FIRST_CALLS = 3  # the first may store the very value that was there
_MAX_FIRST_CALLS_SECONDS = 1.0  # the other threads wait no longer, since those samples may be waiting for them
_MAX_BUFFER_BYTES = 16 << 20  # of the arrays whose contents the first calls compare, together
# A review that finds a change costs a new snapshot, and a growing cache makes each find one. So after this many, each
# is followed by a pause that is so many times as long as it took.
_REVIEWS_WITHOUT_PAUSE = 16
_PAUSE_FACTOR = 100
_ADVICE = "Keep it in a local variable or a threading.local, or guard it with a lock that the same object holds."


class ThreadGuard:
    """Decides when a loading thread may call the dataset. The threads' owner keeps one while they run."""

    def __init__(self, dataset: Any, on_change: Callable[[str], None] | None) -> None:
        """A worker gives `on_change`, which is told the name of an attribute that a thread has given its own value.

        The main process gives None. Its classes are the user's, so it separates no attribute. A worker's classes are
        changed, so make this before their first fingerprint.
        """
        self.warning: str | None = None  # for the owner to give to the user
        self._dataset = dataset
        self._on_change = on_change
        self._is_serial = False
        self._turn = threading.Lock()  # held to load, if they must load one at a time
        self._changed_once: set[tuple[int, Any]] = set()  # the owner's id and the key of each place
        self._lock_check = LockCheck()
        self._reviews = 0  # that have found a change
        self._next_review_at = 0.0
        self._look_again()
        self._had_file_warning = warning_for_threads(self._fingerprint) is not None
        self._protect_transforms()

        self._first_calls = threading.Condition()  # guards these three
        self._first_calls_left = _FIRST_CALLS
        self._is_in_first_call = False
        self._buffers = self._digest_buffers()

    def _look_again(self) -> None:
        self._fingerprint = fingerprint_shallow([self._dataset], FORKED_LIMITS, hashing=False)
        self._snapshot = Snapshot(self._fingerprint)
        self._paths = Paths(self._fingerprint, [("dataset", self._dataset)])

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Wait until this thread may call the dataset, and hold that right for one call."""
        if self._first_calls_left and self._take_first_call():
            try:
                with self._lock_check.tracing(self._fingerprint.objects.values()):
                    yield
            finally:
                self._end_first_call()
            return
        with self._turn if self._is_serial else contextlib.nullcontext():
            yield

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
                if self._first_calls_left:
                    self._examine_first_call()
            finally:
                self._is_in_first_call = False
                self._first_calls.notify_all()

    def _examine_first_call(self) -> None:
        buffers = self._digest_buffers()
        changes = self._snapshot.changes()
        for buffer_id, digest in buffers.items():
            if digest != self._buffers.get(buffer_id, digest):
                changes.append(Change(self._fingerprint.objects[buffer_id]))
        self._changed_once |= self._lock_check.unguarded
        for change in self._overwritten(changes):
            self._protect(change)
        for change in filter(self._lies_beside_lock, changes):
            self._lock_check.watch(change)
        if changes:
            self._look_again()
            buffers = self._digest_buffers()
        self._buffers = buffers
        # After two calls that have changed nothing, a third would show no more.
        has_changed = bool(self._changed_once or self._lock_check.watched)
        is_last = self._first_calls_left == 1 or (self._first_calls_left == 2 and not has_changed)
        if is_last:
            self._end_first_calls()
        else:
            self._first_calls_left -= 1

    def _end_first_calls(self) -> None:
        self._look_again()
        if not self._had_file_warning:  # the file may have been opened since
            self.warning = self.warning or warning_for_threads(self._fingerprint)
        self._protect_transforms()  # those that have been made since
        self._first_calls_left = 0

    def _digest_buffers(self) -> dict[int, int]:
        """Hash the arrays that loading could use as scratch space, by id."""
        digests = {}
        bytes_left = _MAX_BUFFER_BYTES
        for array_id, array in self._fingerprint.objects.items():
            is_plain = type(array) is np.ndarray and not array.dtype.hasobject and kinds.sharing_of(array) is None
            if is_plain and array.nbytes <= bytes_left and not self._has_a_row_for_each_sample(array):
                bytes_left -= array.nbytes
                digests[array_id] = xxhash.xxh3_64_intdigest(array.tobytes())
        return digests

    # Later calls

    def review(self) -> None:
        """Deal with what loading has turned out to overwrite after all. The owner calls it between batches."""
        start = perf_counter()
        if self._first_calls_left or self._is_serial or start < self._next_review_at:
            return
        changes = self._snapshot.changes()
        if not changes:
            return
        for change in self._overwritten(changes):
            self._protect(change)
            self.warning = (
                f"Loading changes {self._paths.of_change(change)}, which the threads of threads_per_worker have shared "
                f"so far. Some samples may have got another's value. {_ADVICE}"
            )
            if self._is_serial:
                self.warning += " The threads now load one sample at a time."
        self._snapshot = Snapshot(self._fingerprint)
        self._reviews += 1
        if self._reviews > _REVIEWS_WITHOUT_PAUSE:
            self._next_review_at = start + _PAUSE_FACTOR * (perf_counter() - start)

    # Telling what is overwritten, and protecting it

    def _overwritten(self, changes: list[Change]) -> list[Change]:
        """Return those of one look's changes that an earlier look has seen too, and that threads cannot share."""
        by_place = {change.place: change for change in changes if not self._can_share(change)}
        repeated = [change for place, change in by_place.items() if place in self._changed_once]
        self._changed_once |= by_place.keys()
        return repeated

    def _can_share(self, change: Change) -> bool:
        """True for a cache, a table with a place for each sample, and what a lock guards."""
        owner = change.owner
        if change.is_table or kind_of(type(owner)) is Kind.WRAPPER or issubclass(type(owner), threading.local):
            return True
        if issubclass(type(owner), np.ndarray | torch.Tensor) and self._has_a_row_for_each_sample(owner):
            return True
        return self._lies_beside_lock(change) and change.place not in self._lock_check.unguarded

    def _lies_beside_lock(self, change: Change) -> bool:
        owner = change.owner
        while owner is not None:
            if holds_lock(owner):
                return True
            owner = self._fingerprint.parents.get(id(owner))
        return False

    def _has_a_row_for_each_sample(self, array: Any) -> bool:
        return array.ndim > 0 and len(array) in self._dataset_lengths

    @functools.cached_property
    def _dataset_lengths(self) -> set[int]:
        """Those of the dataset and of the ones that it wraps."""
        objects = self._fingerprint.objects.values()
        wrapped = [value for value in objects if issubclass(type(value), torch.utils.data.Dataset)]
        return set(map(length_or_zero, [self._dataset, *wrapped]))

    def _protect_transforms(self) -> None:
        """Protect what is known or likely to be overwritten, though it has not been seen to be."""
        for value in list(self._fingerprint.objects.values()):
            for name in scratch_attributes(type(value)):
                if self._on_change is None:
                    self._load_one_at_a_time(Change(value, name))
                else:
                    separate_for_threads(value, name, on_write=None)
            if self._on_change is not None and _is_transform(value):
                for name in _assigned_attributes(type(value)) - scratch_attributes(type(value)):
                    self._separate(Change(value, name))
        self._snapshot = Snapshot(self._fingerprint)

    def _protect(self, change: Change) -> None:
        if not self._separate(change):
            self._load_one_at_a_time(change)

    def _separate(self, change: Change) -> bool:
        is_attribute = type(change.key) is str and kind_of(type(change.owner)) is Kind.ATTRIBUTES
        if self._on_change is None or not is_attribute:
            return False
        on_write = functools.partial(self._report, self._paths, change)
        return separate_for_threads(change.owner, change.key, on_write)

    def _report(self, paths: Paths, change: Change) -> None:
        assert self._on_change is not None
        self._on_change(paths.of_change(change))

    def _load_one_at_a_time(self, change: Change) -> None:
        if self._is_serial:
            return
        self._is_serial = True
        self.warning = (
            f"threads_per_worker is off from here on: loading overwrites {self._paths.of_change(change)}, which the "
            f"threads share. {_ADVICE}"
        )
        if self._on_change is None:
            self.warning += " With num_workers of 1 or more, each thread gets its own value of an attribute."


def _is_transform(value: Any) -> bool:
    return kind_of(type(value)) is Kind.ATTRIBUTES and callable(value) and not holds_lock(value)


def _assigned_attributes(cls: type) -> set[str]:
    """The attributes that a class's methods may assign to after its constructor. It may do so only now and then."""
    names: set[str] = set()
    for base in cls.__mro__:
        if is_core_module(base.__module__):
            continue
        for name, method in vars(base).items():
            if type(method) is types.FunctionType and name not in ("__init__", "__setstate__"):
                names |= _assigned_by(method.__code__)
    return names


@functools.cache
def _assigned_by(code: types.CodeType) -> frozenset[str]:
    return frozenset(step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR")
