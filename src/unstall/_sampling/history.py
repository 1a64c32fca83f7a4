"""What a loader remembers from lap to lap, and the seed that each lap gets from it."""

import itertools
from typing import Any, NamedTuple

import torch

from unstall import _torch
from unstall._config.settings import Settings
from unstall._rng.seeds import Groups, PassInfo, mix
from unstall._sampling.stored_seeds import StoredSeeds

_REMEMBERED_LAPS = 4096
_SAVED_LAPS = 32


class SavedHistory(NamedTuple):
    """All of `PassHistory` that bears on later batches. The fields are part of the saved format."""

    passes: int
    first_seed: int | None
    kept_seed: int | None
    seen: tuple[tuple[int, int, tuple[int, ...]], ...]
    # Since version 2:
    own_seeds: tuple[int, ...] = ()
    groups: Groups = ()


class PassHistory:
    """What a loader remembers from lap to lap."""

    def __init__(self) -> None:
        self.count = 0
        self.stored = StoredSeeds()
        self.kept_seed: int | None = None  # persistent_workers=True draws one base seed for all laps
        self.epoch_step = 1  # by how much set_epoch is expected to advance
        self._first_seed: int | None = None
        self._last_epochs: tuple[int, ...] = ()
        self._seen: dict[int, tuple[int, tuple[int, ...]]] = {}  # the number and epochs of the first lap with a mark
        self.shuffle_seed = 0  # of the latest `permutation`
        with torch.inference_mode(False):  # reused, since making them is a large part of a tiny epoch
            self._cell, self._shuffler = torch.empty((), dtype=torch.int64, device="cpu"), torch.Generator()

    def saved_history(self) -> SavedHistory:
        latest = [(mark, *self._seen[mark]) for mark in itertools.islice(reversed(self._seen), _SAVED_LAPS)]
        seen = tuple(reversed(latest))
        return SavedHistory(
            self.count, self._first_seed, self.kept_seed, seen, self.stored.own_seeds, self.stored.groups
        )

    def restore(self, saved_history: SavedHistory, settings: Settings) -> None:
        self.count, self._first_seed, self._last_epochs = saved_history.passes, saved_history.first_seed, ()
        self.kept_seed = saved_history.kept_seed if settings.persistent else None
        self._seen = {mark: (number, epochs) for mark, number, epochs in saved_history.seen}
        self.stored.restore(saved_history.own_seeds, saved_history.groups)

    def draws_for(self, settings: Settings) -> bool:
        """Whether the next lap draws a base seed."""
        return self.kept_seed is None or not settings.workers

    def begin(self, settings: Settings, on_cpu: bool = False) -> int:
        """Count a new lap, and return the base seed for workers that start in it."""
        self.count += 1
        if self.kept_seed is not None and settings.workers:
            return mix(self.kept_seed, self.count) >> 2
        if on_cpu or not _torch.has_default_device():
            seed: Any = self._cell.random_(generator=settings.generator).item()
        else:
            seed = _torch.draw_seed(settings.generator)
        if self._first_seed is None:
            self._first_seed = seed
        if settings.persistent and settings.workers:
            self.kept_seed = seed
        return seed  # type: ignore[no-any-return]

    def permutation(self, count: int, out: torch.Tensor | None = None) -> torch.Tensor:
        """What a default RandomSampler would yield, with no default device in force."""
        seed: Any = self._cell.random_().item()
        self.shuffle_seed = seed
        return torch.randperm(count, generator=self._shuffler.manual_seed(seed), out=out)

    def predict(self, number: int, epochs: tuple[int, ...], ranks: tuple[int, int], by_index: bool) -> PassInfo:
        """The lap with this number, unless the user reseeds for it."""
        assert self._first_seed is not None
        seed = mix(self._first_seed, number, epochs, ranks)
        return PassInfo(number, seed, by_index, seed >> 2 if number else self._first_seed)

    def settle(
        self, number: int, epochs: tuple[int, ...], drawn_seed: int | None, first_keys: Any
    ) -> tuple[int, tuple[int, ...]]:
        """The number and epochs that seed a lap: its own, or those of one with the same base seed and first batch."""
        if epochs and self._last_epochs:
            self.epoch_step = int(epochs != self._last_epochs)
        self._last_epochs = epochs
        if drawn_seed is None:
            return number, epochs
        mark = mix(drawn_seed, first_keys)
        earlier = self._seen.pop(mark, (number, epochs))
        earlier = self._seen[mark] = (number, epochs) if earlier[0] == number else earlier
        if len(self._seen) > _REMEMBERED_LAPS:
            del self._seen[next(iter(self._seen))]
        return earlier
