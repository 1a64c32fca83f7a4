"""The shortest way through a stock in-memory dataset in a default order.

Such a batch takes microseconds, so an order, a feed and a Python object for each index would be most of its cost.
"""

import copy
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler, TensorDataset

from unstall import _torch
from unstall._config.settings import Settings
from unstall._executor.in_process import freeze_if_small, is_small, load_here
from unstall._iterator.passes import Engine
from unstall._sampling.position import Position
from unstall._sampling.shuffle import has_default_order
from unstall._worker.fetching.gather import Gatherer

_Pass = TypeVar("_Pass", "DirectPass", "GatheredPass")


class Direct:
    """Opens a pass that needs no order and no feed, where the loader's arguments allow it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._tiny: _TinyLap | None = None

    def open(self, settings: Settings) -> "DirectPass | GatheredPass | None":
        batching: Any = settings.index_sampler
        if settings.on_error != "raise" or not settings.batched or type(batching) is not BatchSampler:
            return None
        if not has_default_order(batching) or getattr(batching.sampler, "generator", None) is not None:
            return None
        if self._tiny is None or not self._tiny.holds_for(settings):
            gatherer, self._tiny = Gatherer.of(settings.dataset, settings.collate_fn), None
            if gatherer is None or (settings.workers and not is_small(settings, gatherer)):
                return None
            if not _TinyLap.suits(settings):
                return DirectPass(self._engine, settings, gatherer)
            self._tiny = _TinyLap(settings)
        return GatheredPass(self._engine, self._tiny)


def _tensors_of(dataset: Any) -> Any:
    return dataset.tensors if type(dataset) is TensorDataset else dataset


class _TinyLap:
    """A lap that torch's workers would load all at once. Its few calls of torch reuse all that they can."""

    @staticmethod
    def suits(settings: Settings) -> bool:
        dataset, batching = settings.dataset, cast(Any, settings.index_sampler)
        is_tensors = type(dataset) is torch.Tensor or (
            type(dataset) is TensorDataset
            and type(dataset.tensors) is tuple
            and all(type(tensor) is torch.Tensor and len(tensor) == len(dataset) for tensor in dataset.tensors)
        )
        return is_tensors and batching.sampler.data_source is dataset and 0 < len(batching) <= settings.lead

    def __init__(self, settings: Settings) -> None:
        batching = cast(Any, settings.index_sampler)
        self.settings, self._tensors = settings, _tensors_of(settings.dataset)
        self._first = self._tensors[0] if type(self._tensors) is tuple else self._tensors
        self._layout = self._first.shape, batching.batch_size, batching.drop_last, batching.sampler
        self.count = len(self._first)
        self.shuffles = type(batching.sampler) is RandomSampler
        with torch.inference_mode(False):
            self.order = torch.arange(self.count)
        self._indices = self.order.split(batching.batch_size)[: len(batching)]
        self.length = len(self._indices)

    def holds_for(self, settings: Settings) -> bool:
        batching: Any = settings.index_sampler
        return (
            settings is self.settings
            and _tensors_of(settings.dataset) is self._tensors
            and (self._first.shape, batching.batch_size, batching.drop_last, batching.sampler) == self._layout
            and _torch.is_stock_collation(settings.collate_fn)
        )

    def gather(self) -> list[Any]:
        tensors = self._tensors
        if type(tensors) is tuple:
            return [[tensor.index_select(0, index) for tensor in tensors] for index in self._indices]
        return [tensors.index_select(0, index) for index in self._indices]


def _position(count: int, delivered: int, length: int | None, seed: int | None) -> Position:
    return Position(count - 1, delivered, shuffle_seed=seed, read=delivered, ended=delivered == length)


class GatheredPass:
    __slots__ = ("_batches", "_engine", "_generation", "_lap", "_next", "_number", "_seed")

    bookmarks = None

    def __init__(self, engine: Engine, lap: _TinyLap) -> None:
        engine.laps.begin(lap.settings, on_cpu=True)
        if lap.shuffles:
            engine.laps.permutation(lap.count, lap.order)
        self._engine, self._lap, self._generation, self._number = engine, lap, engine.generation, engine.laps.count
        self._batches, self._seed = lap.gather(), engine.laps.shuffle_seed
        self._next = 0

    @property
    def cursor(self) -> "GatheredPass":
        return self

    def position(self) -> Position:
        lap = self._lap
        return _position(self._number, self._next, lap.length, self._seed if lap.shuffles else None)

    def follow_set_epoch(self) -> None:
        """These samplers have no epoch."""

    def take(self) -> Any:
        number = self._next
        if number == self._lap.length:
            self._batches = []
            raise StopIteration
        engine = self._engine
        if self._generation != engine.generation and self._number == engine.laps.count:  # refresh() was called
            self._batches, self._generation = self._lap.gather(), engine.generation
        self._next = number + 1
        return self._batches[number]

    def place(self) -> int:
        return self._next

    def rewind(self, place: int) -> None:
        self._next = place

    def cursor_at(self, place: int) -> "GatheredPass":
        return _rewound(self, place)


class DirectPass:
    """Draws what an `Order` would draw, at the same moments."""

    __slots__ = (
        "_end",
        "_engine",
        "_frozen",
        "_generation",
        "_next",
        "_number",
        "_order",
        "_seed",
        "_settings",
        "_size",
    )

    bookmarks = None

    def __init__(self, engine: Engine, settings: Settings, gatherer: Gatherer) -> None:
        self._engine, self._settings, self._generation = engine, settings, engine.generation
        self._next = 0
        self._order: Any = None
        self._frozen: Gatherer | None = None
        self._seed: int | None = None
        engine.laps.begin(settings)
        self._number = engine.laps.count
        if settings.workers:  # torch then shuffles inside iter(), and later edits do not reach its workers
            self._shuffle()
            self._frozen = gatherer.frozen()

    @property
    def cursor(self) -> "DirectPass":
        return self

    def position(self) -> Position:
        if self._order is None:
            return _position(self._number, 0, None, None)
        return _position(self._number, self._next // self._size, -(-self._end // self._size), self._seed)

    def _shuffle(self) -> None:
        batching: Any = self._settings.index_sampler
        count, self._size = len(batching.sampler.data_source), batching.batch_size
        if type(batching.sampler) is RandomSampler:
            order = self._engine.laps.permutation(count).numpy()
            self._seed = self._engine.laps.shuffle_seed
        else:
            order = np.arange(count)
        self._end = count - self._size + 1 if batching.drop_last else count
        self._order = order  # last, since it marks the shuffle as done

    def follow_set_epoch(self) -> None:
        """These samplers have no epoch."""

    def take(self) -> Any:
        if self._order is None:
            self._shuffle()
        start, settings = self._next, self._settings
        if start >= self._end:
            self._frozen = None
            raise StopIteration
        if self._generation != self._engine.generation and settings.workers:
            self._frozen, self._generation = freeze_if_small(settings), self._engine.generation
        keys = self._order[start : start + self._size]
        gatherer = self._frozen or Gatherer.of(settings.dataset, settings.collate_fn)
        batch = None if gatherer is None else gatherer.gather(keys)
        self._next = start + self._size
        return load_here(settings, self._frozen, keys.tolist(), self._engine.events) if batch is None else batch

    def place(self) -> int:
        return self._next

    def rewind(self, place: int) -> None:
        self._next = place

    def cursor_at(self, place: int) -> "DirectPass":
        return _rewound(self, place)


def _rewound(source: _Pass, place: int) -> _Pass:
    earlier = copy.copy(source)
    earlier.rewind(place)
    return earlier
