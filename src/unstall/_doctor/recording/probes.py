"""Asks a loader about itself, in ways that change nothing.

A loader here is torch's ``DataLoader``, unstall's, or the wrapper that ``unstall.prefetch`` returns.
"""

import functools
import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from torch.utils import data

from unstall._doctor.recording.audit import Leeway
from unstall._rng.generators import global_generators, restored_if_moved
from unstall._sampling import adapters, samplers
from unstall._system.topology import current_topology
from unstall._util.lengths import length_of


def is_stream(loader: Any) -> bool:
    """Return whether it is a ``DataLoader`` over an iterable dataset."""
    return isinstance(loader, data.DataLoader) and isinstance(loader.dataset, data.IterableDataset)


def is_split(loader: Any) -> bool:
    """Return whether each rank reads only a share of the data.

    A stream or a prefetched iterable may split itself in ways that cannot be seen, so it counts as split.
    """
    if is_stream(loader) or not isinstance(loader, data.DataLoader):
        return True
    layers = samplers.layers(index_sampler_of(loader))
    return any(hasattr(layer, "num_replicas") or hasattr(layer, "num_processes") for layer in layers)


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


def reshuffler_of(loader: Any) -> Any | None:
    """Return the layer of the sampler that gives a new order only if the user calls ``set_epoch``, if there is one."""
    if not isinstance(loader, data.DataLoader):
        return None
    if getattr(loader, "steps_per_epoch", None) is not None:  # the loader then calls it itself
        return None
    for layer in samplers.layers(index_sampler_of(loader)):
        if hasattr(layer, "set_epoch") and getattr(layer, "shuffle", True) is not False:
            return layer
    return None


def order_of(sampler: Any) -> Hashable | None:
    """Return a value that is equal for two epochs with the same order, or None if that cannot be told in advance."""
    return adapters.order_key_of(sampler)
