"""Seeds the generators for each call of the user's code: each sample, and each collation.

Seeding them all can take longer than a cheap sample does, so there are two ways to leave one out. Most stored
generators are seeded only when a call first uses them. The others, and the global ones, have a trial: those that
it leaves alone are parked in a known state, and a task after which a parked one has moved is refused and done again.
"""

import functools
import random
from collections.abc import Container, Mapping
from time import perf_counter
from typing import Any

import numpy as np
import torch

from unstall import _torch
from unstall._inspect.first_use import Trigger, deferrable, trigger_for
from unstall._inspect.walk import Fingerprint
from unstall._rng.generators import digest_of, global_generators
from unstall._rng.seeds import Groups, SeedSeries, TieUse
from unstall._transport.messages import TaskHeader
from unstall._worker.fetching.fetcher import Purpose
from unstall._worker.seeding.sources import SeededGenerator, Twin
from unstall._worker.seeding.ties import Stored, Ties

_TRIAL_CALLS = 64
# Samples that take longer than this are always seeded in full: it adds 1% at most.
_WORTH_PARKING_SECONDS = 5e-3
# With these, code can use a generator's state without moving it.
_TRACELESS = ("initial_seed", "fork_rng", "get_rng_state", "get_state", "getstate", "bit_generator", "spawn")

Outcome = tuple[int, int]  # the id of a task, and the position of a batch or a sample in its reply


def seed_as_torch(base_seed: int, worker_id: int) -> None:
    random.seed(base_seed + worker_id)
    torch.manual_seed(base_seed + worker_id)
    np.random.seed(_torch.numpy_worker_seed(base_seed, worker_id))


class Seeder:
    """One for each worker that shares batches."""

    def __init__(
        self, fingerprint: Fingerprint, own_seeds: Mapping[int, int], untouched: Container[int] | None, threaded: bool
    ) -> None:
        """`own_seeds` are the trainer's, by the digest of a state. `untouched` has the ids of the generators that
        ``worker_init_fn`` left alone, if there is one. Threads use the generators at any moment.
        """
        self.surprises = 0  # how often a parked generator was found to have moved
        stored = _stored_sources(fingerprint.generators, own_seeds, untouched)
        self._groups: Groups = ()
        self._tie_uses: dict[Outcome, set[TieUse]] = {}
        self._pass_seed = 0
        self._call: tuple[Purpose, int] | None = None
        self._outcome: Outcome | None = None  # which that call serves, until it has been judged

        lazy = set() if threaded else deferrable(fingerprint.generators, fingerprint.objects.values())
        self._triggers: dict[SeededGenerator, Trigger] = {}
        self._triggered: list[SeededGenerator] = []
        self._eager = [SeededGenerator(number, generator) for number, generator in enumerate(global_generators())]
        for source, _, _ in stored:
            if id(source.generator) in lazy:
                self._triggers[source] = trigger_for(source.generator, functools.partial(self._on_use, source))
                self._triggers[source].arm()
            else:
                self._eager.append(source)
        self._ties = Ties(stored, self._triggers)
        self._tied_eager = [] if threaded else list(filter(self._ties.is_tied, self._eager))

        self._seeded = self._eager
        self._series: dict[Purpose, list[tuple[SeededGenerator, SeedSeries]]] = {}
        may_park = not threaded and fingerprint.names.isdisjoint(_TRACELESS)
        self._on_trial = [Twin(source) for source in self._eager if may_park and source not in self._tied_eager]
        self._parked: list[Twin] = []
        self._trial_calls = 0
        self._trial_seconds = 0.0
        self._call_began = 0.0

    @property
    def idle(self) -> bool:
        """True if `seed` would do nothing."""
        return not (self._seeded or self._triggers)

    def adopt(self, header: TaskHeader) -> None:
        """The calls that follow are for a task with this stamp."""
        self._end_call()
        if header.seed_all and (self._parked or self._on_trial):
            self.surprises += any(twin.source_moved() for twin in self._parked)
            self._seed_all()
        if header.groups != self._groups:
            self._groups = header.groups
            self._ties.regroup(header.groups)
            self._series.clear()
        if header.pass_info.seed != self._pass_seed:
            self._pass_seed = header.pass_info.seed
            self._series.clear()

    def seed(self, purpose: Purpose, place: int, outcome: Outcome) -> None:
        """Begin a call."""
        if self._on_trial or self._triggered or self._tied_eager:
            self._end_call()
        self._call = purpose, place
        self._outcome = outcome
        series = self._series.get(purpose)
        if series is None:
            series = [(source, source.series(self._pass_seed, purpose)) for source in self._seeded]
            self._series[purpose] = series
        for source, seeds in series:
            source.seed(seeds.at(place))
        if self._on_trial:
            for twin in self._on_trial:
                twin.seed(twin.source.series(self._pass_seed, purpose).at(place))
            self._call_began = perf_counter()

    def end_task(self, task: int) -> dict[int, set[TieUse]] | None:
        """What each of the task's outcomes did with tied generators, by its position."""
        self._end_call()
        if any(twin.source_moved() for twin in self._parked):
            self.surprises += 1
            self._seed_all()
        if not self._tie_uses:
            return None
        positions = [position for one, position in self._tie_uses if one == task]
        return {position: self._tie_uses.pop((task, position)) for position in positions}

    def _on_use(self, source: SeededGenerator) -> None:
        self._triggered.append(source)
        self._ties.note_use(source)
        self._seed_for_call(source)

    def _seed_for_call(self, source: SeededGenerator) -> None:
        if self._call is not None:
            purpose, place = self._call
            source.seed(source.series(self._pass_seed, purpose).at(place))

    def _end_call(self) -> None:
        outcome, self._outcome = self._outcome, None
        if outcome is not None and self._on_trial:
            self._judge_trial()
        if outcome is not None and (self._triggered or self._tied_eager):
            uses = self._ties.judge([*self._triggered, *self._tied_eager], self._seed_for_call)
            if uses:
                self._tie_uses.setdefault(outcome, set()).update(uses)
        self._ties.begin_call()
        while self._triggered:
            self._triggers[self._triggered.pop()].arm()

    def _judge_trial(self) -> None:
        self._trial_seconds += perf_counter() - self._call_began
        self._trial_calls += 1
        self._on_trial = [twin for twin in self._on_trial if not twin.source_moved()]
        if self._trial_calls < _TRIAL_CALLS:
            return
        if self._trial_seconds < _WORTH_PARKING_SECONDS * self._trial_calls:
            self._parked = self._on_trial
            unused = {twin.source for twin in self._parked}
            self._seeded = [source for source in self._eager if source not in unused]
            self._series.clear()
        self._on_trial = []

    def _seed_all(self) -> None:
        self._seeded = self._eager
        self._parked = []
        self._on_trial = []
        self._series.clear()


def _stored_sources(
    generators: list[Any], own_seeds: Mapping[int, int], untouched: Container[int] | None
) -> list[Stored]:
    """One that the worker made or seeded for itself goes by its position, since its state differs in each worker."""
    stored = []
    positions: dict[int, int] = {}
    for position, generator in enumerate(generators):
        digest = digest_of(generator)
        is_trainers = digest in own_seeds and (untouched is None or id(generator) in untouched)
        own_seed = own_seeds[digest] if is_trainers else positions.setdefault(digest, position)
        stored.append(Stored(SeededGenerator(own_seed, generator), own_seed, digest))
    return stored
