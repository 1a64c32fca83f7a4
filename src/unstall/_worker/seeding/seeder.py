"""Seeds the generators for each call of the user's code: each sample, and each collation.

Seeding them all can take longer than a cheap sample does, so there are two ways to leave one out.

- Most stored generators are *lazy*: they are seeded only when a call first uses them.
- The other stored ones, and the global ones, are *eager*: they are seeded before each call. A worker's first calls are
  a *trial*, and the eager generators that no call of the trial used are then *parked*: left unseeded, in a known
  state. It is a *surprise* if a parked one has moved by the end of a task. The task is then refused and done again,
  and nothing is parked from then on.
"""

import functools
import random
import sys
from collections.abc import Callable, Container, Iterable, Mapping
from time import perf_counter
from typing import Any

import numpy as np
import torch

from unstall import _torch
from unstall._inspect.first_use import Trigger, deferrable, trigger_for
from unstall._inspect.walk import Fingerprint
from unstall._rng.generators import comparable_state, digest_of, global_generators
from unstall._rng.seeds import Groups, SeedSeries, TieUse
from unstall._transport.messages import FirstDraws, TaskHeader
from unstall._worker.fetching.fetcher import Purpose
from unstall._worker.seeding.seeded_generator import ReferenceGenerator, SeededGenerator
from unstall._worker.seeding.ties import StoredGenerator, Ties

_TRIAL_CALLS = 64
# Samples that take longer than this are always seeded in full: it adds 1% at most.
_WORTH_PARKING_SECONDS = 5e-3
# With these, code can use a generator's state without moving it. Nothing is parked if the user's code mentions one.
_STATE_READERS = ("initial_seed", "fork_rng", "get_rng_state", "get_state", "getstate", "bit_generator", "spawn")

Outcome = tuple[int, int]  # the id of a task, and the position of a batch or a sample in its reply
# By the position of each stored generator that was used, its state at the end of the first call that used it.
GeneratorUse = dict[int, object]


def seed_as_torch(base_seed: int, worker_id: int) -> None:
    """Seed the three global generators as one of torch's workers does when it starts."""
    random.seed(base_seed + worker_id)
    # torch formats the stack for each accelerator that it will seed later, which takes 6 ms unless there is no stack.
    users_limit = getattr(sys, "tracebacklimit", None)
    sys.tracebacklimit = 0
    torch.manual_seed(base_seed + worker_id)
    del sys.tracebacklimit
    if users_limit is not None:
        sys.tracebacklimit = users_limit
    np.random.seed(_torch.numpy_worker_seed(base_seed, worker_id))


class Seeder:
    """Makes each call's draws depend on its pass, purpose and position, and not on the worker that runs it.

    The runner of each worker that shares batches has one, for the worker's life. For each task it calls `adopt` if the
    header is new, `seed` before each call of the user's code, and `end_task`.
    """

    def __init__(
        self,
        fingerprint: Fingerprint,
        own_seeds: Mapping[int, int],
        untouched: Container[int] | None,
        threaded: bool,
        first_draws: FirstDraws = FirstDraws(),  # noqa: B008
        has_dataset_changed: Callable[[], bool] = bool,
    ) -> None:
        """
        Args:
            fingerprint: Of this worker's dataset and ``collate_fn``, after ``worker_init_fn`` has run.
            own_seeds: From the main process: the own seed of each stored generator, by the digest of its state.
            untouched: The ids of the generators that ``worker_init_fn`` left alone, or None if there is none.
            threaded: Whether threads load the samples. They use the generators at any moment, so none is then lazy or
                parked, and ties are not checked.
            first_draws: Says which stored generators to leave as they are, and for how long. Of those that
                it has not examined, the seeder notes the first use by a task that is in turn, for `take_used`.
            has_dataset_changed: Nothing is parked once this is true, since a task could then not be done again.
        """
        self.surprises = 0  # how often a parked generator was found to have moved
        stored = _stored_generators(fingerprint.generators, own_seeds, untouched)
        self._threaded = threaded
        self._pass_seed = 0
        self._call: tuple[Purpose, int] | None = None  # the purpose and the position of the latest call
        self._outcome: Outcome | None = None  # which that call serves, until `_end_call` has looked at it

        self._eager = [SeededGenerator(index, generator) for index, generator in enumerate(global_generators())]
        self._triggers: dict[SeededGenerator, Trigger] = {}  # of the lazy generators
        self._triggered: list[SeededGenerator] = []  # those that the latest call has used
        lazy_ids: set[int] = set()
        if not threaded:
            lazy_ids = deferrable(fingerprint.generators, fingerprint.objects.values())
        self._unseeded: dict[SeededGenerator, object] = {}  # the state of each that has yet to be first used
        for position, entry in enumerate(stored):
            if position in first_draws.never_seeded:
                continue
            if position in first_draws.seeded_late:
                self._unseeded[entry.seeded] = comparable_state(entry.seeded.generator)
            elif id(entry.seeded.generator) in lazy_ids:
                self._make_lazy(entry.seeded)
            else:
                self._eager.append(entry.seeded)

        self._stored = [entry.seeded for entry in stored]
        # The position of each whose next use is to be noted.
        self._unused = {seeded: at for at, seeded in enumerate(self._stored) if at not in first_draws.examined}
        self._used: GeneratorUse = {}
        self._notes_use = False
        self._noted: list[SeededGenerator] = []  # the eager ones whose use is being noted
        self._eager_states: dict[SeededGenerator, object] = {}  # of those, as they were last seeded
        self._has_dataset_changed = has_dataset_changed

        self._ties = Ties(stored, lazy=self._triggers)
        self._groups: Groups = ()
        self._tie_uses: dict[Outcome, set[TieUse]] = {}
        self._tied_eager: list[SeededGenerator] = []
        if not threaded:
            self._tied_eager = list(filter(self._ties.is_tied, self._eager))

        self._active = self._eager  # the eager generators that are not parked
        self._active_series: dict[Purpose, list[tuple[SeededGenerator, SeedSeries]]] = {}  # a cache
        self._parked: list[ReferenceGenerator] = []
        self._on_trial: list[ReferenceGenerator] = []  # for those that no call has used so far
        if not threaded and fingerprint.names.isdisjoint(_STATE_READERS):
            self._on_trial = [ReferenceGenerator(seeded) for seeded in self._eager if seeded not in self._tied_eager]
        self._trial_calls = 0
        self._trial_seconds = 0.0
        self._call_began = 0.0

    @property
    def idle(self) -> bool:
        """True if `seed` would do nothing, because every generator is parked."""
        return not self._active and not self._triggers and not self._unseeded

    def adopt(self, header: TaskHeader) -> None:
        """Take the pass and the ties for the calls that follow from a task's header."""
        self._end_call()
        self._notes_use = header.in_turn
        self._list_noted()
        if header.seed_all and (self._parked or self._on_trial):
            if any(reference.original_has_moved() for reference in self._parked):
                self.surprises += 1
            self._stop_parking()
        if header.groups != self._groups:
            self._groups = header.groups
            self._ties.regroup(header.groups)
            self._active_series.clear()
        if header.pass_info.seed != self._pass_seed:
            self._pass_seed = header.pass_info.seed
            self._active_series.clear()

    def seed(self, purpose: Purpose, position: int, outcome: Outcome) -> None:
        """Seed the generators for the next call of the user's code, whose result goes into `outcome`.

        `position` is the call's position among those with its purpose in the pass. Both go into the seeds, so the words
        of `Purpose` are a stored format.
        """
        # This runs for each sample, so it makes no call that it can do without.
        if self._on_trial or self._triggered or self._tied_eager or self._noted or self._unseeded:
            self._end_call()
        self._call = (purpose, position)
        self._outcome = outcome
        active_series = self._active_series.get(purpose)
        if active_series is None:
            active_series = [(seeded, seeded.series(self._pass_seed, purpose)) for seeded in self._active]
            self._active_series[purpose] = active_series
        if self._eager_states:  # nothing has drawn from these since they were seeded, but a thread may be about to
            active_series = [(seeded, series) for seeded, series in active_series if seeded not in self._eager_states]
        for seeded, series in active_series:
            seeded.seed(series.at(position))
        for seeded in self._noted:
            if seeded not in self._eager_states:
                self._eager_states[seeded] = comparable_state(seeded.generator)
        if self._on_trial:
            for reference in self._on_trial:
                reference.seed(reference.original.series(self._pass_seed, purpose).at(position))
            self._call_began = perf_counter()

    def torch_seeds(self, purpose: Purpose, positions: Any) -> Any:
        """Return the seeds that `seed` would give torch's global generator, for an array of positions."""
        return self._eager[0].series(self._pass_seed, purpose).at_each(positions)

    def end_task(self, task: int) -> dict[int, set[TieUse]] | None:
        """Check the parked generators, and return what each of the task's outcomes did with tied ones, by position.

        If `surprises` has grown during the task, a call drew from an unseeded generator and the results must not be
        used.
        """
        self._end_call()
        if any(reference.original_has_moved() for reference in self._parked):
            self.surprises += 1
            self._stop_parking()
        if not self._tie_uses:
            return None
        positions = [position for task_id, position in self._tie_uses if task_id == task]
        return {position: self._tie_uses.pop((task, position)) for position in positions}

    def take_used(self) -> GeneratorUse:
        """Return the stored generators that calls have first used since this was last asked."""
        used = self._used
        self._used = {}
        return used

    def note_use_again(self, positions: Iterable[int]) -> None:
        """Note the next use of these stored generators, and of no other."""
        self._unused = {self._stored[position]: position for position in positions}
        self._list_noted()

    def _list_noted(self) -> None:
        self._noted = [seeded for seeded in self._eager if self._notes_use and seeded in self._unused]
        self._eager_states = {seeded: self._eager_states[seeded] for seeded in self._eager_states.keys() & self._noted}

    def _note_use(self) -> None:
        """Note which stored generators the latest call was the first to use."""
        moved = [seeded for seeded, state in self._eager_states.items() if comparable_state(seeded.generator) != state]
        if not self._threaded:  # threads go on loading for other tasks, and may draw at any moment
            self._eager_states = {}
        for seeded in (*self._triggered, *moved):
            if seeded in self._unused:
                self._used[self._unused.pop(seeded)] = comparable_state(seeded.generator)
        if moved:
            self._list_noted()

    def _begin_seeding_used(self) -> None:
        for seeded, state in list(self._unseeded.items()):
            if comparable_state(seeded.generator) != state:
                del self._unseeded[seeded]
                self._active = [*self._active, seeded]
                self._eager = [*self._eager, seeded]
                self._active_series.clear()

    def _make_lazy(self, seeded: SeededGenerator) -> None:
        trigger = trigger_for(seeded.generator, functools.partial(self._on_first_use, seeded))
        self._triggers[seeded] = trigger
        trigger.arm()

    def _on_first_use(self, seeded: SeededGenerator) -> None:
        self._triggered.append(seeded)
        self._ties.note_use(seeded)
        self._seed_for_call(seeded)

    def _seed_for_call(self, seeded: SeededGenerator) -> None:
        if self._call is not None:
            purpose, position = self._call
            seeded.seed(seeded.series(self._pass_seed, purpose).at(position))

    def _end_call(self) -> None:
        """Record what the latest call did with the generators, and arm again the lazy ones that it used."""
        outcome = self._outcome
        self._outcome = None
        if self._notes_use and self._unused:
            self._note_use()
        if self._unseeded:
            self._begin_seeding_used()
        if outcome is not None and self._on_trial:
            self._end_trial_call()
        if outcome is not None and (self._triggered or self._tied_eager):
            uses = self._ties.uses_in_call([*self._triggered, *self._tied_eager], self._seed_for_call)
            if uses:
                self._tie_uses.setdefault(outcome, set()).update(uses)
        self._ties.begin_call()
        while self._triggered:
            self._triggers[self._triggered.pop()].arm()

    def _end_trial_call(self) -> None:
        """Take the generators that the call used off trial. After the last call, park the rest if that pays."""
        self._trial_seconds += perf_counter() - self._call_began
        self._trial_calls += 1
        self._on_trial = [reference for reference in self._on_trial if not reference.original_has_moved()]
        if self._trial_calls < _TRIAL_CALLS:
            return
        if self._trial_seconds < _WORTH_PARKING_SECONDS * self._trial_calls and not self._has_dataset_changed():
            self._park(self._on_trial)
        self._on_trial = []

    def _park(self, references: list[ReferenceGenerator]) -> None:
        self._parked = references
        unused = {reference.original for reference in references}
        self._active = [seeded for seeded in self._eager if seeded not in unused]
        self._active_series.clear()

    def _stop_parking(self) -> None:
        """Seed every eager generator for each call, for the rest of the worker's life."""
        self._active = self._eager
        self._parked = []
        self._on_trial = []
        self._active_series.clear()


def _stored_generators(
    generators: list[Any], own_seeds: Mapping[int, int], untouched: Container[int] | None
) -> list[StoredGenerator]:
    """Give each generator its own seed: the main process's, if the generator is as that process left it.

    One that the worker made or seeded for itself has another state in each worker. It goes by a position: that of the
    first such generator in the same state.
    """
    stored = []
    first_positions: dict[int, int] = {}  # by digest
    for position, generator in enumerate(generators):
        digest = digest_of(generator)
        is_untouched = untouched is None or id(generator) in untouched
        if digest in own_seeds and is_untouched:
            own_seed = own_seeds[digest]
        else:
            own_seed = first_positions.setdefault(digest, position)
        stored.append(StoredGenerator(SeededGenerator(own_seed, generator), own_seed, digest))
    return stored
