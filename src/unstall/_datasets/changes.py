"""Notices that a cached dataset has been changed, though nothing says where one epoch ends and the next begins.

A *glance*, at every read, sees assignments to attributes. A *look* reads all the data, and so needs a reason.
"""

import inspect
import math
import weakref
from time import monotonic
from typing import Any

from unstall._inspect.fields import fingerprint_fields
from unstall._inspect.fingerprint import fingerprint_worker

# In the watch's fixed prices: about 2 GB of arrays, 60,000 objects or 25 MB of plain lists.
_BUDGET_SECONDS = 0.2
# A look that is this cheap is taken at the least sign of a new epoch.
_CHEAP_SECONDS = 2e-3
# Looks that nothing prompts take one part in so many of the time.
_RARITY = 50
# What seemed a new epoch may be a peek at a few samples. So its first reads look too, from savings of limited size.
_PEEK_READS, _MOST_SAVED_SECONDS = 8, 0.1
# Draws with replacement repeat within this many times the root of their range, all but once in 3,000 times.
_SURELY_A_PASS = 4
_MOST_SLOTS = 1 << 24
# The first loads show nearly all that loading changes. Later ones are watched ever more rarely, if that is cheap.
_ALWAYS_PROBED = 2
_ABSENT = object()


class Changes:
    """What loading a sample changes, such as a counter or a handle, is learnt from a few loads and then let pass."""

    def __init__(self, dataset: Any, length: int) -> None:
        self._ignored: set[str] = set()
        self._rebound: set[str] = set()  # by loading, though perhaps to an equal value
        self._slots = max(1, min(length, _MOST_SLOTS))
        self._loads = 0
        self.probes = 0  # the loads that are under way and will be learnt from
        self._cost, self._saved, self._looked = math.inf, _MOST_SAVED_SECONDS, monotonic()
        self._starter: weakref.ref[Any] | None = None
        self._fingerprint(dataset, None)
        self._begin_pass()

    def _fingerprint(self, dataset: Any, earlier: Any) -> None:
        start = monotonic()
        self._fields = fingerprint_fields(dataset, _BUDGET_SECONDS, self._ignored, earlier)
        self._bindings = [binding for binding in self._fields.bindings if binding.field not in self._rebound]
        now = monotonic()
        self._cost = min(self._cost, now - start)  # any more than that was the machine being busy
        self._saved = min(_MOST_SAVED_SECONDS, max(0.0, self._saved - self._cost) + (start - self._looked) / _RARITY)
        self._looked = self._started_worker = now

    def look(self, dataset: Any) -> list[str]:
        """The fields that have changed since the last look."""
        earlier, assigned = self._fields, self._glance()
        self._fingerprint(dataset, earlier)
        return self._fields.changed_since(earlier) or [
            field for field, old, new in assigned if field not in self._rebound and not _are_surely_equal(old, new)
        ]

    def _glance(self) -> list[tuple[str, Any, Any]]:
        """Each field that has been assigned to, with its old value and its new one."""
        return [
            (field, old, new)
            for field, space, name, old in self._bindings
            if (new := space.get(name, _ABSENT)) is not old
        ]

    def _begin_pass(self) -> None:
        self._visited, self._visits = bytearray(self._slots), 0

    def is_due_at_read(self, slot: int) -> bool:
        """A sample that is read again is the sign of a new epoch."""
        slot, is_cheap, is_due = slot % self._slots, self._cost < _CHEAP_SECONDS, False
        if self._visited[slot]:
            is_due = is_cheap or self._visits >= _SURELY_A_PASS * math.sqrt(self._slots)
            self._begin_pass()
        self._visited[slot] = True
        self._visits += 1
        if is_cheap and self._visits <= _PEEK_READS and self._saved > self._cost:
            return True
        return is_due or monotonic() - self._looked > _RARITY * self._cost or bool(self._glance())

    def is_due_at_start(self) -> bool:
        """An epoch's workers start one after another, and one look does for them all."""
        if self._cost < _CHEAP_SECONDS:
            return True
        previous, self._started_worker = self._started_worker, monotonic()
        earlier, self._starter = self._starter, _starter()
        is_same_start = self._starter is not None and self._starter is earlier
        return not is_same_start or self._started_worker - previous > self._cost or bool(self._glance())

    def wants_probe(self) -> bool:
        """Whether to learn from the load that is about to begin."""
        self._loads += 1
        return self._loads <= _ALWAYS_PROBED or (self._loads.bit_count() == 1 and self._cost < _CHEAP_SECONDS)

    def learn(self, dataset: Any) -> None:
        """Take whatever has changed since the last look as the work of loading."""
        self._rebound.update(field for field, _, _ in self._glance())
        if changed := self.look(dataset):
            self._ignored.update(changed)
            self.look(dataset)


def _are_surely_equal(old: Any, new: Any) -> bool:
    """Equal digests prove nothing of values that are opaque, or too large to read."""
    one, other = (fingerprint_worker([value], _BUDGET_SECONDS, hashing=True) for value in (old, new))
    return one.digest == other.digest and one.doubt is None and other.doubt is None


def _starter() -> "weakref.ref[Any] | None":
    """The object whose constructor is starting this process. Loaders make a new one whenever they start workers."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__" and ".popen_" not in frame.f_globals.get("__name__", ""):
            try:
                return weakref.ref(frame.f_locals.get("self"))  # the same reference for as long as it is kept
            except TypeError:
                return None
        frame = frame.f_back
    return None
