"""Notices that a cached dataset has changed, although nothing tells a dataset where one epoch ends and the next begins.

Assignments to the dataset's nearer attributes are cheap to see, so every read looks for them. A *check* fingerprints
all the data, so it needs a reason: an assignment, a sign of a new epoch, or a long time since the last one.
"""

import inspect
import math
import weakref
from time import monotonic
from typing import Any, NamedTuple

from unstall._inspect.fields import FieldFingerprint, fingerprint_fields
from unstall._inspect.fingerprint import fingerprint_worker

# At the walk's fixed prices, this covers about 2 GB of arrays, 60,000 objects or 25 MB of plain lists.
_BUDGET_SECONDS = 0.2
# A check that is this cheap is made at the least sign of a new epoch.
_CHEAP_SECONDS = 2e-3
# Checks that nothing prompts take one part in so many of the time.
_INTERVAL_FACTOR = 50
# What seemed a new pass may be only a peek at a few samples, with the real epoch still to come. So its first reads are
# checked too. They are paid for from an allowance, which grows as time passes, up to a limit.
_CHECKED_FIRST_READS = 8
_MAX_ALLOWANCE_SECONDS = 0.1
# Draws with replacement repeat within this many times the root of their range, all but once in 3,000 times. So a longer
# run of reads without a repeat was surely a pass.
_PASS_LENGTH_FACTOR = 4
# Each slot takes a byte, to tell whether its sample has been read in this pass.
_MAX_SLOTS = 1 << 24
# The first loads show nearly all that loading changes. Later ones are learnt from ever more rarely, if that is cheap.
_ALWAYS_LEARNT_LOADS = 2
_ABSENT = object()


class _AssignedField(NamedTuple):
    """A field that refers to another object than it did at the last check."""

    field: str
    old: Any
    new: Any


class DatasetMonitor:
    """Decides when to check one cached dataset for changes, and checks it.

    What loading a sample changes, such as a counter or a handle, is learnt from a few loads, and then ignored.

    A `Keeper` owns it for the rest of its life, and holds its lock during each call. It is not pickled.
    """

    def __init__(self, dataset: Any, length: int) -> None:
        self.learning_loads = 0  # the loads that are under way and will be learnt from; the keeper counts them
        self._load_count = 0
        self._changed_by_loading: set[str] = set()
        self._assigned_by_loading: set[str] = set()  # though perhaps with an equal value
        self._slot_count = max(1, min(length, _MAX_SLOTS))
        self._check_seconds = math.inf
        self._allowance_seconds = _MAX_ALLOWANCE_SECONDS
        self._checked_at = monotonic()
        self._worker_started_at = self._checked_at
        self._last_starter: weakref.ref[Any] | None = None
        self._take_fingerprint(dataset, earlier=None)
        self._begin_pass()

    def check(self, dataset: Any) -> list[str]:
        """The fields that have changed since the last check. The next check compares with the dataset as it is."""
        earlier = self._fingerprint
        assignments = self._assignments()
        self._take_fingerprint(dataset, earlier)
        changed = self._fingerprint.changed_since(earlier)
        if changed:
            return changed
        return [
            field
            for field, old, new in assignments
            if field not in self._assigned_by_loading and not _are_surely_equal(old, new)
        ]

    def is_due_at_read(self, sample_number: int) -> bool:
        """Note that a sample is being read, and tell whether to check first.

        A sample that is read a second time is the sign of a new epoch.
        """
        slot = sample_number % self._slot_count
        is_cheap = self._check_seconds < _CHEAP_SECONDS
        is_new_epoch = False
        if self._was_read[slot]:
            is_new_epoch = is_cheap or self._reads_in_pass >= _PASS_LENGTH_FACTOR * math.sqrt(self._slot_count)
            self._begin_pass()
        self._was_read[slot] = True
        self._reads_in_pass += 1
        if is_new_epoch:
            return True
        if is_cheap and self._reads_in_pass <= _CHECKED_FIRST_READS and self._allowance_seconds > self._check_seconds:
            return True
        is_overdue = monotonic() - self._checked_at > _INTERVAL_FACTOR * self._check_seconds
        return is_overdue or bool(self._assignments())

    def is_due_at_worker_start(self) -> bool:
        """Note that the dataset is about to be forked or pickled, and tell whether to check first.

        An epoch's workers start one after another, and one check does for them all.
        """
        if self._check_seconds < _CHEAP_SECONDS:
            return True
        previous_start = self._worker_started_at
        self._worker_started_at = monotonic()
        starter = _object_starting_workers()
        is_same_group = starter is not None and starter is self._last_starter
        self._last_starter = starter
        if not is_same_group:
            return True
        has_paused = self._worker_started_at - previous_start > self._check_seconds
        return has_paused or bool(self._assignments())

    def should_learn_from_load(self) -> bool:
        """Count the load that is about to begin, and tell whether `learn` should follow it."""
        self._load_count += 1
        if self._load_count <= _ALWAYS_LEARNT_LOADS:
            return True
        is_power_of_two = self._load_count.bit_count() == 1
        return is_power_of_two and self._check_seconds < _CHEAP_SECONDS

    def learn(self, dataset: Any) -> None:
        """Take whatever has changed since the last check as the work of loading, and ignore it from here on."""
        self._assigned_by_loading.update(assignment.field for assignment in self._assignments())
        changed = self.check(dataset)
        if changed:
            self._changed_by_loading.update(changed)
            self.check(dataset)  # for a fingerprint without those fields

    def _take_fingerprint(self, dataset: Any, earlier: FieldFingerprint | None) -> None:
        start = monotonic()
        self._fingerprint = fingerprint_fields(dataset, _BUDGET_SECONDS, self._changed_by_loading, earlier)
        self._bindings = [
            binding for binding in self._fingerprint.bindings if binding.field not in self._assigned_by_loading
        ]
        end = monotonic()
        self._check_seconds = min(self._check_seconds, end - start)  # any more than that was the machine being busy
        unspent = max(0.0, self._allowance_seconds - self._check_seconds)
        earned = (start - self._checked_at) / _INTERVAL_FACTOR
        self._allowance_seconds = min(_MAX_ALLOWANCE_SECONDS, unspent + earned)
        self._checked_at = end
        self._worker_started_at = end  # so that the check itself does not count as a pause between two workers

    def _assignments(self) -> list[_AssignedField]:
        """The fields that have been assigned to since the last check. This runs at every read."""
        assignments = []
        for field, namespace, name, old in self._bindings:
            new = namespace.get(name, _ABSENT)
            if new is not old:
                assignments.append(_AssignedField(field, old, new))
        return assignments

    def _begin_pass(self) -> None:
        self._was_read = bytearray(self._slot_count)
        self._reads_in_pass = 0


def _are_surely_equal(old: Any, new: Any) -> bool:
    """Equal digests are not enough: they prove nothing of values that are opaque, or too large to read."""
    before = fingerprint_worker([old], _BUDGET_SECONDS, hashing=True)
    after = fingerprint_worker([new], _BUDGET_SECONDS, hashing=True)
    return before.digest == after.digest and before.unverifiable_reason is None and after.unverifiable_reason is None


def _object_starting_workers() -> "weakref.ref[Any] | None":
    """The object whose constructor is starting a process. Loaders make a new one whenever they start workers.

    It is the nearest ``__init__`` on the stack, other than that of multiprocessing's ``Popen``.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__" and ".popen_" not in frame.f_globals.get("__name__", ""):
            try:
                return weakref.ref(frame.f_locals.get("self"))  # the same reference for as long as it is kept
            except TypeError:
                return None
        frame = frame.f_back
    return None
