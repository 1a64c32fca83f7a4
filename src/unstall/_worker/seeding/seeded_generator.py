"""One generator as the seeder sees it: which seeds it gets, and how to tell whether anything has drawn from it."""

from typing import Any

from unstall._rng.generators import controls_of, new_like
from unstall._rng.seeds import SeedSeries


class SeededGenerator:
    """A global or stored generator, with its seeds. It belongs to the seeder, and lives as long as the worker.

    Generators with equal names get equal seeds. A global generator's name is its index in `global_generators`, and
    `Ties` names the stored ones. A name's ``repr`` goes into the seeds, so it is a stored format.
    """

    def __init__(self, name: object, generator: Any) -> None:
        self.name = name
        self.generator = generator
        # Attributes, and not methods, so that seeding a sample makes no extra call.
        self.seed, self.draw = controls_of(generator)
        self._series: dict[str, SeedSeries] = {}  # by purpose
        self._series_key: tuple[int, object] | None = None  # the pass seed and the name that those were made for

    def series(self, pass_seed: int, purpose: str) -> SeedSeries:
        """Return this generator's seeds for one purpose in one pass, under the name that it has now."""
        if self._series_key != (pass_seed, self.name):
            self._series_key = (pass_seed, self.name)
            self._series = {}
        if purpose not in self._series:
            self._series[purpose] = SeedSeries(pass_seed, self.name, purpose)
        return self._series[purpose]


class ReferenceGenerator:
    """A private generator that gets the same seeds as `original`, and so shows its state if nothing drew from it.

    Comparing one draw from each is much cheaper than comparing their states. The seeder keeps a reference while the
    original is on trial or parked.
    """

    def __init__(self, original: SeededGenerator) -> None:
        self.original = original
        self.seed, self._draw = controls_of(new_like(original.generator))

    def original_has_moved(self) -> bool:
        """Return whether the original has been used. This draws once from both, which keeps them in step."""
        return self.original.draw() != self._draw()
