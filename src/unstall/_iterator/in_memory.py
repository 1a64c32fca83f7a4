"""Shortcuts for a dataset that is a few tensors or arrays in memory, read in turn or in torch's default shuffle.

Such a batch takes microseconds, so a cursor, an executor and a Python object for each index would be most of its cost.
The passes here do without them, and make the same random draws at the same moments as a `Pass` would. For the same
reason they have ``__slots__``, and make as few calls as they can.
"""

import copy
import math
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler, TensorDataset

from unstall import _torch
from unstall._config.settings import Settings
from unstall._executor.in_process import freeze_if_small, is_small, load_in_process
from unstall._iterator.loader_state import LoaderState
from unstall._sampling.position import Position
from unstall._sampling.shuffle import has_default_order
from unstall._worker.fetching.fast import FastFetcher, fast_fetcher_for

_Shortcut = TypeVar("_Shortcut", "IndexedPass", "PreloadedPass")


class InMemoryPasses:
    """Opens the passes of this module. The `IteratorFactory` owns one, for as long as it lives."""

    def __init__(self, state: LoaderState) -> None:
        self._state = state
        self._small_dataset: _SmallDataset | None = None

    def open(self, settings: Settings) -> "IndexedPass | PreloadedPass | None":
        """Begin a pass by a shortcut. Returns None, and draws nothing, if the loader's arguments allow none."""
        batch_sampler: Any = settings.index_sampler
        if settings.on_error != "raise" or not settings.batched or type(batch_sampler) is not BatchSampler:
            return None
        if not has_default_order(batch_sampler) or getattr(batch_sampler.sampler, "generator", None) is not None:
            return None
        if self._small_dataset is not None and self._small_dataset.is_valid_for(settings):
            return PreloadedPass(self._state, self._small_dataset)
        fast_fetcher = fast_fetcher_for(settings.dataset, settings.collate_fn)
        self._small_dataset = None
        if fast_fetcher is None:
            return None
        if settings.workers and not is_small(settings, fast_fetcher):
            return None
        if not _can_preload(settings):
            return IndexedPass(self._state, settings, fast_fetcher)
        self._small_dataset = _SmallDataset(settings)
        return PreloadedPass(self._state, self._small_dataset)


def _can_preload(settings: Settings) -> bool:
    """Whether the dataset is plain tensors, in so few batches that torch's workers would load them all at once."""
    batch_sampler: Any = settings.index_sampler
    if not _is_plain_tensors(settings.dataset) or batch_sampler.sampler.data_source is not settings.dataset:
        return False
    return 0 < len(batch_sampler) <= settings.read_ahead


def _is_plain_tensors(dataset: Any) -> bool:
    """Whether a dataset is one tensor, or a ``TensorDataset`` of equally long ones, with no subclass anywhere."""
    if type(dataset) is torch.Tensor:
        return True
    if type(dataset) is not TensorDataset or type(dataset.tensors) is not tuple:
        return False
    return all(type(tensor) is torch.Tensor and len(tensor) == len(dataset) for tensor in dataset.tensors)


def _tensors_of(dataset: Any) -> Any:
    """A tuple of tensors for a ``TensorDataset``, and otherwise the dataset itself."""
    return dataset.tensors if type(dataset) is TensorDataset else dataset


class _SmallDataset:
    """All that a `PreloadedPass` can reuse from one pass to the next, so that each makes few calls of torch.

    `InMemoryPasses` keeps it until the loader's arguments or the dataset's shape change.
    """

    def __init__(self, settings: Settings) -> None:
        batch_sampler: Any = settings.index_sampler
        self.settings = settings
        self._tensors = _tensors_of(settings.dataset)
        self._first_tensor = self._tensors[0] if type(self._tensors) is tuple else self._tensors
        self._layout = (
            self._first_tensor.shape,
            batch_sampler.batch_size,
            batch_sampler.drop_last,
            batch_sampler.sampler,
        )
        self.sample_count = len(self._first_tensor)
        self.shuffles = type(batch_sampler.sampler) is RandomSampler
        # Each pass shuffles `indices` in place, which an inference tensor would refuse outside inference mode.
        with torch.inference_mode(False):
            self.indices = torch.arange(self.sample_count)
        # These are views, so they follow each shuffle.
        self.batch_indices = self.indices.split(batch_sampler.batch_size)[: len(batch_sampler)]
        self.batch_count = len(self.batch_indices)

    def is_valid_for(self, settings: Settings) -> bool:
        """Whether all that this was made from is still the same."""
        if settings is not self.settings or _tensors_of(settings.dataset) is not self._tensors:
            return False
        batch_sampler: Any = settings.index_sampler
        layout = self._first_tensor.shape, batch_sampler.batch_size, batch_sampler.drop_last, batch_sampler.sampler
        return layout == self._layout and _torch.is_default_collation(settings.collate_fn)

    def gather(self) -> list[Any]:
        """Copy out all batches of a pass, in the order of `indices`."""
        tensors = self._tensors
        if type(tensors) is tuple:
            return [[tensor.index_select(0, indices) for tensor in tensors] for indices in self.batch_indices]
        return [tensors.index_select(0, indices) for indices in self.batch_indices]


class PreloadedPass:
    """A pass whose few batches are all made inside ``iter()``.

    It is a `BatchSource`, which an iterator owns for one epoch, and its own `PassProgress`.
    """

    __slots__ = ("_batches", "_delivered", "_generation", "_passes_begun", "_shuffle_seed", "_small_dataset", "_state")

    worker_states = None

    def __init__(self, state: LoaderState, small_dataset: _SmallDataset) -> None:
        state.history.begin(small_dataset.settings, on_cpu=True)
        if small_dataset.shuffles:
            state.history.permutation(small_dataset.sample_count, small_dataset.indices)
        self._state = state
        self._small_dataset = small_dataset
        self._generation = state.generation
        self._passes_begun = state.history.count  # this one included
        self._batches = small_dataset.gather()
        self._shuffle_seed = state.history.shuffle_seed
        self._delivered = 0

    @property
    def progress(self) -> "PreloadedPass":
        return self

    def position(self) -> Position:
        small_dataset = self._small_dataset
        shuffle_seed = self._shuffle_seed if small_dataset.shuffles else None
        return _position(self._passes_begun, self._delivered, small_dataset.batch_count, shuffle_seed)

    def follow_set_epoch(self) -> None:
        """Do nothing, since these samplers have no epoch."""

    def take(self) -> Any:
        number = self._delivered
        if number == self._small_dataset.batch_count:
            self._batches = []
            raise StopIteration
        state = self._state
        # After refresh() the batches are made again, unless a later pass has begun and may have reshuffled the indices.
        if self._generation != state.generation and self._passes_begun == state.history.count:
            self._batches = self._small_dataset.gather()
            self._generation = state.generation
        if state.events.wants_indices:
            state.events.note_indices(self._small_dataset.batch_indices[number])
        self._delivered = number + 1
        return self._batches[number]

    def undo_point(self) -> int:
        return self._delivered

    def rewind(self, delivered: int) -> None:
        self._delivered = delivered

    def progress_at(self, delivered: int) -> "PreloadedPass":
        return _rewound_copy(self, delivered)


class IndexedPass:
    """A pass that makes each batch when it is asked for, by indexing the dataset with a slice of one array of indices.

    It is a `BatchSource`, which an iterator owns for one epoch, and its own `PassProgress`.
    """

    __slots__ = (
        "_batch_size",
        "_end",
        "_frozen",
        "_generation",
        "_indices",
        "_offset",
        "_passes_begun",
        "_settings",
        "_shuffle_seed",
        "_state",
    )

    worker_states = None

    def __init__(self, state: LoaderState, settings: Settings, fast_fetcher: FastFetcher) -> None:
        self._state = state
        self._settings = settings
        self._generation = state.generation
        self._offset = 0  # where the next batch starts in `_indices`
        self._indices: Any = None  # until the order has been drawn
        self._frozen: FastFetcher | None = None  # a copy of the data, which stands for the workers' copies
        self._shuffle_seed: int | None = None
        state.history.begin(settings)
        self._passes_begun = state.history.count  # this one included
        if settings.workers:  # torch then shuffles inside iter(), and later edits do not reach its workers
            self._draw_indices()
            self._frozen = fast_fetcher.frozen()

    @property
    def progress(self) -> "IndexedPass":
        return self

    def position(self) -> Position:
        if self._indices is None:
            return _position(self._passes_begun, delivered=0, batch_count=None, shuffle_seed=None)
        delivered = self._offset // self._batch_size
        batch_count = math.ceil(self._end / self._batch_size)
        return _position(self._passes_begun, delivered, batch_count, self._shuffle_seed)

    def _draw_indices(self) -> None:
        batch_sampler: Any = self._settings.index_sampler
        sample_count = len(batch_sampler.sampler.data_source)
        self._batch_size = batch_sampler.batch_size
        if type(batch_sampler.sampler) is RandomSampler:
            indices = self._state.history.permutation(sample_count).numpy()
            self._shuffle_seed = self._state.history.shuffle_seed
        else:
            indices = np.arange(sample_count)
        # No batch starts at this offset or after it.
        if batch_sampler.drop_last:
            self._end = sample_count - self._batch_size + 1
        else:
            self._end = sample_count
        self._indices = indices  # last, since it shows that all of the above is done

    def follow_set_epoch(self) -> None:
        """Do nothing, since these samplers have no epoch."""

    def take(self) -> Any:
        if self._indices is None:
            self._draw_indices()
        start = self._offset
        settings = self._settings
        if start >= self._end:
            self._frozen = None
            raise StopIteration
        if self._generation != self._state.generation and settings.workers:  # refresh() asks for a new copy
            self._frozen = freeze_if_small(settings)
            self._generation = self._state.generation
        keys = self._indices[start : start + self._batch_size]
        if self._state.events.wants_indices:
            self._state.events.note_indices(keys)
        fast_fetcher = self._frozen or fast_fetcher_for(settings.dataset, settings.collate_fn)
        batch = None if fast_fetcher is None else fast_fetcher.fetch(keys)
        self._offset = start + self._batch_size
        if batch is None:  # the shortcut has stopped applying, or has declined this batch
            return load_in_process(settings, self._frozen, keys.tolist(), self._state.events)
        return batch

    def undo_point(self) -> int:
        return self._offset

    def rewind(self, offset: int) -> None:
        self._offset = offset

    def progress_at(self, offset: int) -> "IndexedPass":
        return _rewound_copy(self, offset)


def _position(passes_begun: int, delivered: int, batch_count: int | None, shuffle_seed: int | None) -> Position:
    """The position of a shortcut, in the form from which a `Pass` can resume."""
    return Position(
        number=passes_begun - 1,
        delivered=delivered,
        shuffle_seed=shuffle_seed,
        read=delivered,
        ended=delivered == batch_count,
    )


def _rewound_copy(source: _Shortcut, undo_point: int) -> _Shortcut:
    earlier = copy.copy(source)
    earlier.rewind(undo_point)
    return earlier
