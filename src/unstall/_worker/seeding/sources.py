"""One generator as the seeder sees it: how to seed it, and how to tell whether anything has drawn from it."""

import copy
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from unstall._rng.seeds import SeedSeries

_MASK32 = (1 << 32) - 1
_MASK63 = (1 << 63) - 1  # so that ``torch.initial_seed()`` fits a tensor. torch's draws depend on 32 bits alone


class SeededGenerator:
    """Lives as long as its worker. Sources with equal names get equal seeds."""

    def __init__(self, name: object, generator: Any) -> None:
        self.name = name
        self.generator = generator
        self.seed, self.draw = _controls(generator)
        self._series: dict[str, SeedSeries] = {}
        self._made_for: tuple[int, object] | None = None

    def series(self, pass_seed: int, purpose: str) -> SeedSeries:
        if self._made_for != (pass_seed, self.name):
            self._made_for = pass_seed, self.name
            self._series = {}
        if purpose not in self._series:
            self._series[purpose] = SeedSeries(pass_seed, self.name, purpose)
        return self._series[purpose]


class Twin:
    """A second generator that is seeded as a source is, and so shows what that would give if nothing drew from it."""

    def __init__(self, source: SeededGenerator) -> None:
        self.source = source
        generator = source.generator
        is_torch = isinstance(generator, torch.Generator)
        self.seed, self._draw = _controls(torch.Generator(generator.device) if is_torch else copy.deepcopy(generator))

    def source_moved(self) -> bool:
        """It draws from both."""
        return self.source.draw() != self._draw()


def _controls(generator: Any) -> tuple[Callable[[int], object], Callable[[], object]]:
    """Functions that seed a generator and draw from it."""
    if isinstance(generator, torch.Generator):
        cell = torch.empty((), dtype=torch.int64, device=generator.device)
        return lambda seed: generator.manual_seed(seed & _MASK63), lambda: cell.random_(generator=generator).item()
    if isinstance(generator, random.Random):
        return generator.seed, generator.random
    if isinstance(generator, np.random.RandomState) and generator.get_state(legacy=False)["bit_generator"] == "MT19937":
        return lambda seed: generator.seed(seed & _MASK32), generator.random_sample
    if isinstance(generator, np.random.RandomState):
        kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
        return lambda seed: generator.set_state(kind(seed).state), generator.random_sample
    bits = getattr(generator, "bit_generator", generator)
    return bits.__init__, bits.random_raw  # unlike setting the state, this also renews what `spawn` draws on
