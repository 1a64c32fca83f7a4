"""Finds out whether what ``worker_init_fn`` did may outlast the epoch, and which generators it used.

torch runs the function again for each epoch, with a new seed. So a worker may stay only if all that the function
stored is known to be the same next time. That holds for generators, which are seeded for each sample; and for handles,
unless chance may have chosen them.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from unstall._inspect import kinds
from unstall._inspect.call_trace import CallTrace
from unstall._inspect.children import attributes_of
from unstall._inspect.shallow import WalkLimits, fingerprint_shallow
from unstall._inspect.walk import Fingerprint
from unstall._rng.generators import digest_of, global_generators

# Names that suggest a source of chance that leaves the global generators as they were. A false match only ever costs
# a restart of the workers.
_NAMES_OF_CHANCE = re.compile("seed|rand|rng|uuid|^time|^now$|getpid")


class InitEffects(NamedTuple):
    """What one call of ``worker_init_fn`` did. The worker reads it once, while it sets itself up."""

    may_differ: bool = False  # it stored something that could be different in another worker, or in the next epoch
    unused_generators: set[int] | None = None  # the ids of the stored generators that it left alone; None for all


class InitCheck:
    """Compares the user's objects before and after one call of ``worker_init_fn``.

    Make it just before the call, make the call within ``with check.trace``, and then ask `effects_of`. The caller owns
    it and then drops it, since it refers to all that the objects held before.
    """

    def __init__(self, roots: list[Any], limits: WalkLimits, generators: list[Any]) -> None:
        """`generators` are those that the roots store."""
        self._roots = roots
        self._limits = limits
        self._before = self._fingerprint_data(baseline=None)
        self._global_digests = _digests_of_global_generators()
        self.trace = CallTrace(generators)

    def effects_of(self, worker_init_fn: Callable[[int], None]) -> InitEffects:
        """Return what the function did, once the traced call has ended."""
        return InitEffects(self._may_differ(worker_init_fn, self._before), self.trace.unused_generators)

    def _fingerprint_data(self, baseline: Fingerprint | None) -> Fingerprint:
        return fingerprint_shallow(self._roots, self._limits, hashing=True, baseline=baseline, skips_generators=True)

    def _may_differ(self, worker_init_fn: Callable[[int], None], before: Fingerprint) -> bool:
        used_chance = self._may_have_used_chance(worker_init_fn)
        # With a baseline, newly opened handles are passed over. They must count if chance may have chosen them.
        baseline = None if used_chance else before
        after = self._fingerprint_data(baseline)
        # What it stored may happen to equal what was there, as an epoch's number does at first.
        if _assigned_data(self.trace, before, after):
            return True
        if self.trace.stores_items and (used_chance or before.has_shared_memory):
            return True
        return after.digest != before.digest or not self.trace.is_complete

    def _may_have_used_chance(self, worker_init_fn: Callable[[int], None]) -> bool:
        """The worker's id counts as chance, since a sample may go to any worker."""
        names = fingerprint_shallow([worker_init_fn], self._limits, hashing=False).names
        if self._global_digests != _digests_of_global_generators() or "id" in names or self.trace.reads_arguments:
            return True
        return any(map(_NAMES_OF_CHANCE.search, names))


def _digests_of_global_generators() -> list[int]:
    return list(map(digest_of, global_generators()))


def _assigned_data(trace: CallTrace, before: Fingerprint, after: Fingerprint) -> bool:
    """Whether the traced call could assign to a global or an attribute that the dataset reaches and that holds data."""
    values = [namespace.get(name) for namespace, name in trace.assigned_globals if name in after.names]
    if trace.assigned_attributes:
        for owner in after.objects.values():
            attributes = attributes_of(owner)
            values += [attributes[name] for name in trace.assigned_attributes if name in attributes]
    return any(_is_data(value, before) for value in values)


def _is_data(value: Any, before: Fingerprint) -> bool:
    """Whether a value is anything but None, a generator, or a handle that was opened during the call."""
    if value is None or kinds.kind_of(type(value)) is kinds.Kind.GENERATOR:
        return False
    return id(value) in before.objects or not kinds.looks_like_handle(value, before.objects)
