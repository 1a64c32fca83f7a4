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
from unstall._iterator.passes import LoaderState
from unstall._sampling.position import Position
from unstall._sampling.shuffle import has_default_order
from unstall._worker.fetching.fast import FastFetcher, fast_fetcher_for

_Pass = TypeVar("_Pass", "IndexedPass", "PreloadedPass")


class InMemoryPasses:
    """Opens a pass that needs no order and no feed, where the loader's arguments allow it."""

    def __init__(self, state: LoaderState) -> None:
        self._state = state
        self._small_dataset: _SmallDataset | None = None

    def open(self, settings: Settings) -> "IndexedPass | PreloadedPass | None":
        batching: Any = settings.index_sampler
        if settings.on_error != "raise" or not settings.batched or type(batching) is not BatchSampler:
            return None
        if not has_default_order(batching) or getattr(batching.sampler, "generator", None) is not None:
            return None
        if self._small_dataset is None or not self._small_dataset.holds_for(settings):
            fast_fetcher, self._small_dataset = fast_fetcher_for(settings.dataset, settings.collate_fn), None
            if fast_fetcher is None or (settings.workers and not is_small(settings, fast_fetcher)):
                return None
            if not _SmallDataset.suits(settings):
                return IndexedPass(self._state, settings, fast_fetcher)
            self._small_dataset = _SmallDataset(settings)
        return PreloadedPass(self._state, self._small_dataset)


def _tensors_of(dataset: Any) -> Any:
    return dataset.tensors if type(dataset) is TensorDataset else dataset


class _SmallDataset:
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
            and _torch.is_default_collation(settings.collate_fn)
        )

    def gather(self) -> list[Any]:
        tensors = self._tensors
        if type(tensors) is tuple:
            return [[tensor.index_select(0, index) for tensor in tensors] for index in self._indices]
        return [tensors.index_select(0, index) for index in self._indices]


def _position(count: int, delivered: int, length: int | None, seed: int | None) -> Position:
    return Position(count - 1, delivered, shuffle_seed=seed, read=delivered, ended=delivered == length)


class PreloadedPass:
    __slots__ = ("_batches", "_generation", "_next", "_number", "_seed", "_small_dataset", "_state")

    worker_states = None

    def __init__(self, state: LoaderState, small_dataset: _SmallDataset) -> None:
        state.history.begin(small_dataset.settings, on_cpu=True)
        if small_dataset.shuffles:
            state.history.permutation(small_dataset.count, small_dataset.order)
        self._state, self._small_dataset, self._generation, self._number = (
            state,
            small_dataset,
            state.generation,
            state.history.count,
        )
        self._batches, self._seed = small_dataset.gather(), state.history.shuffle_seed
        self._next = 0

    @property
    def cursor(self) -> "PreloadedPass":
        return self

    def position(self) -> Position:
        small_dataset = self._small_dataset
        return _position(self._number, self._next, small_dataset.length, self._seed if small_dataset.shuffles else None)

    def follow_set_epoch(self) -> None:
        """These samplers have no epoch."""

    def take(self) -> Any:
        number = self._next
        if number == self._small_dataset.length:
            self._batches = []
            raise StopIteration
        state = self._state
        if self._generation != state.generation and self._number == state.history.count:  # refresh() was called
            self._batches, self._generation = self._small_dataset.gather(), state.generation
        self._next = number + 1
        return self._batches[number]

    def place(self) -> int:
        return self._next

    def rewind(self, place: int) -> None:
        self._next = place

    def cursor_at(self, place: int) -> "PreloadedPass":
        return _rewound(self, place)


class IndexedPass:
    """Draws what an `Order` would draw, at the same moments."""

    __slots__ = (
        "_end",
        "_frozen",
        "_generation",
        "_next",
        "_number",
        "_order",
        "_seed",
        "_settings",
        "_size",
        "_state",
    )

    worker_states = None

    def __init__(self, state: LoaderState, settings: Settings, fast_fetcher: FastFetcher) -> None:
        self._state, self._settings, self._generation = state, settings, state.generation
        self._next = 0
        self._order: Any = None
        self._frozen: FastFetcher | None = None
        self._seed: int | None = None
        state.history.begin(settings)
        self._number = state.history.count
        if settings.workers:  # torch then shuffles inside iter(), and later edits do not reach its workers
            self._shuffle()
            self._frozen = fast_fetcher.frozen()

    @property
    def cursor(self) -> "IndexedPass":
        return self

    def position(self) -> Position:
        if self._order is None:
            return _position(self._number, 0, None, None)
        return _position(self._number, self._next // self._size, -(-self._end // self._size), self._seed)

    def _shuffle(self) -> None:
        batching: Any = self._settings.index_sampler
        count, self._size = len(batching.sampler.data_source), batching.batch_size
        if type(batching.sampler) is RandomSampler:
            order = self._state.history.permutation(count).numpy()
            self._seed = self._state.history.shuffle_seed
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
        if self._generation != self._state.generation and settings.workers:
            self._frozen, self._generation = freeze_if_small(settings), self._state.generation
        keys = self._order[start : start + self._size]
        fast_fetcher = self._frozen or fast_fetcher_for(settings.dataset, settings.collate_fn)
        batch = None if fast_fetcher is None else fast_fetcher.fetch(keys)
        self._next = start + self._size
        return load_here(settings, self._frozen, keys.tolist(), self._state.events) if batch is None else batch

    def place(self) -> int:
        return self._next

    def rewind(self, place: int) -> None:
        self._next = place

    def cursor_at(self, place: int) -> "IndexedPass":
        return _rewound(self, place)


def _rewound(source: _Pass, place: int) -> _Pass:
    earlier = copy.copy(source)
    earlier.rewind(place)
    return earlier
