"""Asks a loader about itself, in ways that change nothing.

A loader here is torch's ``DataLoader``, unstall's, or the wrapper that ``unstall.prefetch`` returns.
"""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils import data

from unstall._rng.generators import global_generators, restored_if_moved
from unstall._sampling import adapters, samplers
from unstall._system.topology import current_topology
from unstall._util.lengths import length_of

SERVED_LOADER = (
    "_unstall_served"  # under install(), a delegate's weak reference to the loader of torch's that it serves
)


class Leeway(NamedTuple):
    """The ways in which a sound epoch can have fewer batches than ``len()`` says."""

    dropped: int = 0  # short batches, of which each worker may drop its own
    ranks: int = 1  # that may split a stream whose length is that of the whole

    def is_short(self, batches: int, length: int) -> bool:
        """Whether an epoch of so many `batches` falls short of `length` by more than these ways explain."""
        is_one_ranks_share = self.ranks > 1 and abs(batches - length / self.ranks) <= self.dropped + 1
        return batches + self.dropped < length and not is_one_ranks_share


def outer_loader_of(loader: Any) -> Any:
    """Return the loader that the user sees, which under ``install()`` is not the one that runs."""
    served = vars(loader).get(SERVED_LOADER)
    outer = None if served is None else served()
    return loader if outer is None else outer


def is_stream(loader: Any) -> bool:
    """Return whether it is a ``DataLoader`` over an iterable dataset."""
    return isinstance(loader, data.DataLoader) and isinstance(loader.dataset, data.IterableDataset)


def is_split(loader: Any) -> bool:
    """Return whether each rank reads only a share of the data.

    A stream or a prefetched iterable may split itself in ways that cannot be seen, so it counts as split.
    """
    if is_stream(loader) or not isinstance(loader, data.DataLoader):
        return True
    return replicas_of(index_sampler_of(loader)) is not None


def replicas_of(sampler: Any) -> int | None:
    """Return the number of ranks between which a sampler says that it splits the data, if it does."""
    for layer in samplers.layers(sampler):
        for name in ("num_replicas", "num_processes", "world_size"):
            if type(getattr(layer, name, None)) is int:
                return int(getattr(layer, name))
    return None


def sampler_name(layers: list[Any]) -> str:
    """Return the name of the outermost layer of a sampler that is not torch's, or else of the innermost."""
    for layer in layers:
        if not type(layer).__module__.startswith("torch."):
            return name_of(layer)
    return name_of(layers[-1])


def name_of(value: Any) -> str:
    """Return a function's or a generator's own name, or else its class's. No ``__getattr__`` of the user's runs."""
    class_name = type(value).__name__
    if class_name in ("function", "method", "generator"):
        return str(value.__name__)
    return str(class_name)


def source_of(prefetcher: Any) -> Any:
    """Return the iterable that was passed to ``unstall.prefetch``."""
    return prefetcher._iterable


def index_sampler_of(loader: Any) -> Any:
    """Return the sampler that a ``DataLoader`` reads once for each batch."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def certain_length(loader: Any) -> int | None:
    """Return the number of batches in an epoch, if the loader cannot be wrong about it. Otherwise return None."""
    if not isinstance(loader, data.DataLoader):
        return None
    steps = getattr(loader, "steps_per_epoch", None)
    if type(steps) is int:
        return steps
    sampler = index_sampler_of(loader)
    if is_stream(loader) or adapters.adapter_for(sampler, batched=loader.batch_sampler is not None) is None:
        return None
    return length_of(sampler)  # if that raises, the loader will too, in its own time


def claimed_length(loader: Any) -> Callable[[], int | None]:
    """Return a function that gives what ``len(loader)`` would, or None if that is not to be had.

    Calling it does not lead to the warnings that torch gives after ``len()``, and holding it keeps no loader alive.
    """
    if not isinstance(loader, data.DataLoader):
        return _claimed_length_of_prefetcher(loader)
    if is_stream(loader):
        return _claimed_length_of_stream(loader)
    return functools.partial(_ask_length, functools.partial(len, index_sampler_of(loader)))


def _claimed_length_of_prefetcher(prefetcher: Any) -> Callable[[], int | None]:
    weak_prefetcher = weakref.ref(prefetcher)
    source = source_of(prefetcher)
    return functools.partial(_ask_length, lambda: len(weak_prefetcher() or source))


def _claimed_length_of_stream(loader: Any) -> Callable[[], int | None]:
    dataset = loader.dataset
    batch_size = loader.batch_size or 1
    to_whole_batches = math.floor if loader.drop_last else math.ceil
    if isinstance(dataset, data.IterDataPipe) or not hasattr(dataset, "__len__"):  # a pipe's len() may read it whole
        return lambda: None
    return functools.partial(_ask_length, lambda: to_whole_batches(len(dataset) / batch_size))


def _ask_length(get_length: Callable[[], int]) -> int | None:
    try:
        with restored_if_moved(global_generators()):  # some samplers shuffle in order to count their batches
            return get_length()
    except Exception:  # such as the NotImplementedError of a dataset with no length
        return None


def leeway_of(loader: Any) -> Leeway:
    """Return the ways in which a sound epoch of this loader can be shorter than its length. Only a stream has any."""
    if not is_stream(loader):
        return Leeway()
    dropped_batches = 0
    if loader.drop_last:  # each worker drops its own short batch, and the length allows for only one
        dropped_batches = max(0, loader.num_workers - 1)
    return Leeway(dropped_batches, current_topology().world_size)


def endless_epoch_length(loader: Any) -> int | None:
    """Return the length of an epoch, for a loader that takes all its epochs from one endless iterator.

    timm and Ultralytics have such loaders. Their sampler has no length, and their class has a ``__len__`` of its own.
    """
    outer = outer_loader_of(loader)
    if not isinstance(outer, data.DataLoader) or hasattr(index_sampler_of(outer), "__len__") or is_stream(outer):
        return None
    owners = [next(base for base in type(outer).__mro__ if name in vars(base)) for name in ("__len__", "__iter__")]
    if any(owner is data.DataLoader or owner.__module__ == "unstall" for owner in owners):
        return None
    return _ask_length(functools.partial(len, outer)) or None
