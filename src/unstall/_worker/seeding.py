"""Seeds the generators for each sample and each collation.

Seeding them all can take longer than a cheap sample does. So those that a dataset leaves alone during a trial are
parked in a known state, and a task after which a parked one has moved is refused and done again.
"""

import copy
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from unstall import _torch
from unstall._protocol.seeds import Series
from unstall._samples.loading import Purpose
from unstall._state import text as _text
from unstall._state.generators import get_state
from unstall._watch.kinds import global_generators

_TRIAL_CALLS = 64
# Samples that take longer than this are always seeded in full: it adds 1% at most.
_WORTH_PARKING_SECONDS = 5e-3
# With these, code can use a generator's state without moving it.
_TRACELESS = ("initial_seed", "fork_rng", "get_rng_state", "get_state", "getstate", "bit_generator", "spawn")
_MASK32 = (1 << 32) - 1


def seed_as_torch(base_seed: int, worker_id: int) -> None:
    random.seed(base_seed + worker_id)
    torch.manual_seed(base_seed + worker_id)
    np.random.seed(_torch.numpy_worker_seed(base_seed, worker_id))


def _controls(generator: Any) -> tuple[Callable[[int], object], Callable[[], object]]:
    """Functions that seed a generator and draw from it."""
    if isinstance(generator, torch.Generator):
        cell = torch.empty((), dtype=torch.int64, device=generator.device)
        return generator.manual_seed, lambda: cell.random_(generator=generator).item()
    if isinstance(generator, random.Random):
        return generator.seed, generator.random
    if isinstance(generator, np.random.RandomState) and generator.get_state(legacy=False)["bit_generator"] == "MT19937":
        return lambda seed: generator.seed(seed & _MASK32), generator.random_sample
    if isinstance(generator, np.random.RandomState):
        kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
        return lambda seed: generator.set_state(kind(seed).state), generator.random_sample
    bits = getattr(generator, "bit_generator", generator)

    return bits.__init__, bits.random_raw  # unlike setting the state, this also renews what `spawn` draws on


class _Source:
    """A generator, and a twin that shows what it would give next if nothing had drawn from it."""

    def __init__(self, number: int, generator: Any) -> None:
        self.number = number
        self.used = False
        self.seed, self._draw = _controls(generator)
        is_torch = isinstance(generator, torch.Generator)
        twin = torch.Generator(generator.device) if is_torch else copy.deepcopy(generator)
        self.seed_twin, self._draw_twin = _controls(twin)

    def moved(self) -> bool:
        return self._draw() != self._draw_twin()


class Seeder:
    def __init__(self, stored: list[Any], names: set[str]) -> None:
        """`names` are those that the user's code mentions."""
        self._sources = [_Source(number, generator) for number, generator in enumerate(global_generators())]
        numbers: dict[str, int] = {}
        for generator in stored:  # ones that start alike stay alike: users pair them to augment an image and its mask
            self._sources.append(
                _Source(numbers.setdefault(_text.write(get_state(generator)), len(self._sources)), generator)
            )
        for source in self._sources:
            source.used = not names.isdisjoint(_TRACELESS)
        self._seeded, self._parked = self._sources, list[_Source]()
        self._on_trial = [source for source in self._sources if not source.used]
        self._calls = 0
        self.surprises = 0  # how often a parked generator was found to have moved
        self._lap_seed: int | None = None
        self._series: dict[Purpose, list[tuple[_Source, Series]]] = {}

    @property
    def idle(self) -> bool:
        """True if `seed` would do nothing."""
        return not self._seeded

    def begin_task(self, lap_seed: int, seed_all: bool) -> None:
        if seed_all and (self._parked or self._on_trial):
            self.surprises += any(source.moved() for source in self._parked)
            self._seeded, self._parked, self._on_trial = self._sources, [], []
            self._series.clear()
        if lap_seed != self._lap_seed:
            self._lap_seed = lap_seed
            self._series.clear()

    def seed(self, purpose: Purpose, place: int) -> None:
        series = self._series.get(purpose)
        if series is None:
            assert self._lap_seed is not None
            series = [(source, Series(self._lap_seed, source.number, purpose)) for source in self._seeded]
            self._series[purpose] = series
        if not self._on_trial:
            for source, seeds in series:
                source.seed(seeds.at(place))
            return
        self._judge_last_call()
        self._calls += 1
        for source, seeds in series:
            source.seed(seeds.at(place))
            if not source.used:
                source.seed_twin(seeds.at(place))

    def end_task(self, sample_seconds: float) -> None:
        for source in self._parked:
            if source.moved():
                self.surprises += 1
                self.begin_task(self._lap_seed or 0, seed_all=True)
                return
        if self._on_trial and self._calls >= _TRIAL_CALLS:
            self._judge_last_call()
            if sample_seconds < _WORTH_PARKING_SECONDS:
                self._parked = self._on_trial
                self._seeded = [source for source in self._sources if source.used]
                self._series.clear()
            self._on_trial = []

    def _judge_last_call(self) -> None:
        if self._calls:
            for source in self._on_trial:
                source.used = source.moved()
            self._on_trial = [source for source in self._on_trial if not source.used]
