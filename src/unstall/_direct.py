"""The shortest way through a stock in-memory dataset in a default order.

Such a batch takes microseconds, so an order, a feed and a Python object for each index would be most of its cost.
"""

from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from unstall import _torch
from unstall._engine import Engine
from unstall._feeds.inline import freeze_if_small, is_small, load_here
from unstall._gather import Gatherer
from unstall._settings import Settings


class DirectPass:
    """Draws what an `Order` would draw, at the same moments."""

    __slots__ = ("_end", "_engine", "_frozen", "_generation", "_next", "_order", "_ready", "_settings", "_size")

    @staticmethod
    def open(engine: Engine, settings: Settings) -> "DirectPass | None":
        batching: Any = settings.index_sampler
        if not settings.batched or type(batching) is not BatchSampler or _torch.has_default_device():
            return None
        core: Any = batching.sampler
        if type(core) is RandomSampler:
            if core.generator is not None or core.replacement or _torch.has_own_length(core):
                return None
        elif type(core) is not SequentialSampler:
            return None
        gatherer = Gatherer.of(settings.dataset, settings.collate_fn)
        if gatherer is None or (settings.workers and not is_small(settings, gatherer)):
            return None
        return DirectPass(engine, settings, gatherer)

    def __init__(self, engine: Engine, settings: Settings, gatherer: Gatherer) -> None:
        self._engine, self._settings, self._generation = engine, settings, engine.generation
        self._next = 0
        self._order: Any = None
        self._frozen: Gatherer | None = None
        self._ready: list[Any] = []  # in reverse order
        engine.laps.begin(settings)
        if settings.workers:
            self._start_early(gatherer)

    def _start_early(self, gatherer: Gatherer) -> None:
        """With workers, torch shuffles inside ``iter()``, and later edits do not reach them."""
        self._shuffle()
        starts = range(0, self._end, self._size)
        if len(starts) > self._settings.lead:
            self._frozen = gatherer.frozen()
        else:  # torch's workers would load it all at once too, and no copy is needed
            for start in reversed(starts):
                self._ready.append(gatherer.gather(self._order[start : start + self._size]))

    def _shuffle(self) -> None:
        batching: Any = self._settings.index_sampler
        count, self._size = len(batching.sampler.data_source), batching.batch_size
        if type(batching.sampler) is RandomSampler:
            self._order = self._engine.laps.permutation(count)
        else:
            self._order = np.arange(count)
        self._end = count - self._size + 1 if batching.drop_last else count

    def follow_set_epoch(self) -> None:
        """These samplers have no epoch."""

    def take(self) -> Any:
        if self._order is None:
            self._shuffle()
        start, settings = self._next, self._settings
        if start >= self._end:
            self._frozen = None
            raise StopIteration
        self._next = start + self._size
        if self._generation != self._engine.generation and settings.workers:
            self._frozen, self._generation, self._ready = freeze_if_small(settings), self._engine.generation, []
        if self._ready and (batch := self._ready.pop()) is not None:
            return batch
        keys = self._order[start : self._next]
        gatherer = self._frozen or Gatherer.of(settings.dataset, settings.collate_fn)
        batch = None if gatherer is None else gatherer.gather(keys)
        return load_here(settings, self._frozen, keys.tolist()) if batch is None else batch
