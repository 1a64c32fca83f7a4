"""Notes which generators a worker draws from, and from which states, so that repeated draws can be found."""

import random
import types
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import IterableDataset

from unstall._doctor.recording.digests import digests_of_fields
from unstall._doctor.recording.records import DrawNotes, UsedGenerator
from unstall._inspect.draws import GLOBAL_NAMES
from unstall._inspect.paths import Paths
from unstall._inspect.scratch import draws_in_vain
from unstall._inspect.shallow import FORKED_LIMITS, ShallowFingerprint, fingerprint_shallow
from unstall._rng.generators import comparable_state, get_state, global_generators

_WATCHED_BATCHES = 4
_MIN_USES = 2  # in different batches. One use may only fill a table, or shuffle the shards
_MAX_GENERATORS = 64
_MAX_TWISTS = 64  # a Mersenne Twister is followed for so many refills of its state
_TWIST_BITS = 624 * 32


class _WatchedGenerator:
    """One generator, as the worker got it and as its latest batch left it."""

    def __init__(self, generator: Any) -> None:
        self.generator = generator
        self.first_state = get_state(generator)
        self.first_mark = comparable_state(generator)
        self.marks = [self.first_mark]  # and one after each batch that used it
        self.was_reseeded = False
        self._first_seed = generator.initial_seed() if isinstance(generator, torch.Generator) else None

    def after_batch(self) -> None:
        mark = comparable_state(self.generator)
        if mark == self.marks[-1]:
            return
        self.marks.append(mark)
        if len(self.marks) == 2:
            self.was_reseeded = not self._has_only_advanced()

    def states(self) -> tuple[int, ...]:
        """Digests of the states that it has had. Generators that share one give the same numbers."""
        marks: list[object] = [self.marks[1 : 1 + _MIN_USES]]  # one alone is equal if a sample seeds it by its index
        if not self.was_reseeded:
            marks.append(self.first_mark)
        return tuple(xxhash.xxh3_64_intdigest(repr(mark).encode()) for mark in marks)

    def _has_only_advanced(self) -> bool:
        """Returns False if it may have been seeded since its first state, as some datasets do for each sample."""
        if self._first_seed is not None:
            return bool(self.generator.initial_seed() == self._first_seed)
        first_words = _twister_words(self.first_state)
        if first_words is None:  # NumPy's newer generators have no method for seeding
            return True
        words = _twister_words(get_state(self.generator))
        twister = random.Random(0)
        twister.setstate((3, (*first_words, len(first_words)), None))
        for _ in range(_MAX_TWISTS):
            if twister.getstate()[1][:-1] == words:
                return True
            twister.getrandbits(_TWIST_BITS)
        return False


def _twister_words(state: Any) -> tuple[int, ...] | None:
    if type(state) is tuple:
        return tuple(state[1][:-1])
    if state["bit_generator"] == "MT19937":
        return tuple(np.asarray(state["state"]["key"]).tolist())
    return None


class DrawWatch:
    """Watches a worker's first batches. Its `Profiler` owns it until then.

    It serves workers that are seeded as torch's are. Make it after ``worker_init_fn`` has run.
    """

    def __init__(self, dataset: Any, collate_fn: Any, stored_generators: list[Any]) -> None:
        self.is_done = False
        self._roots = [("dataset", dataset), ("collate_fn", collate_fn)]
        self._is_stream = isinstance(dataset, IterableDataset)
        self._watched = list(map(_WatchedGenerator, [*global_generators(), *stored_generators[:_MAX_GENERATORS]]))
        self._batches = 0
        self._fields: list[list[int | None]] = []  # of a stream's first batches
        self._reported = 0

    def see(self, batch: Any) -> None:
        """Takes a stream's collated batch."""
        if len(self._fields) < _MIN_USES:
            has_drawn = any(comparable_state(one.generator) != one.first_mark for one in self._watched)
            self._fields.append(digests_of_fields(batch) if has_drawn else [])

    def after_batch(self) -> DrawNotes | None:
        """Returns notes if more generators have proved to be in use."""
        self._batches += 1
        self.is_done = self._batches == _WATCHED_BATCHES
        for watched in self._watched:
            watched.after_batch()
        used = [watched for watched in self._watched if len(watched.marks) > _MIN_USES]
        if len(used) == self._reported:
            return None
        self._reported = len(used)
        fields = []
        if len(self._fields) == _MIN_USES:
            pairs = zip(*self._fields, strict=False)
            fields = [hash((first, second)) for first, second in pairs if first and second and first != second]
        return DrawNotes(self._describe(used), fields)

    def _describe(self, used: list[_WatchedGenerator]) -> list[UsedGenerator]:
        described = []
        fingerprint = None
        for watched in used:
            position = self._watched.index(watched)
            if position < len(GLOBAL_NAMES):
                is_for_samples = not (self._is_stream and watched.was_reseeded)
                described.append(UsedGenerator(GLOBAL_NAMES[position], watched.states(), True, is_for_samples))
                continue
            if fingerprint is None:
                roots = [root for _, root in self._roots]
                fingerprint = fingerprint_shallow(roots, FORKED_LIMITS, hashing=False, reads_installed_code=False)
            holders = _holders_of(watched.generator, fingerprint)
            if not draws_in_vain(holders, fingerprint.objects.values()):
                name = Paths(fingerprint, self._roots).of(watched.generator)
                is_for_samples = not self._is_stream or _has_transform(holders)
                described.append(UsedGenerator(name, watched.states(), False, is_for_samples))
        return described


def _holders_of(value: Any, fingerprint: ShallowFingerprint) -> list[Any]:
    """The objects through which a value is reached, the nearest first."""
    holders = []
    while (value := fingerprint.parents.get(id(value))) is not None:
        holders.append(value)
    return holders


def _has_transform(holders: list[Any]) -> bool:
    """Whether a stream reaches a generator through something that it calls, and not through its own methods."""
    for holder in reversed(holders):
        if isinstance(holder, type | types.MethodType):
            return False
        if callable(holder) and not isinstance(holder, IterableDataset):
            return True
    return False
