"""Asks a loader about itself, in ways that change nothing."""

import contextlib
import functools
import math
import random
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from unstall._doctor.recording.audit import Leeway
from unstall._sampling import samplers
from unstall._system.topology import current_topology


def is_stream(loader: Any) -> bool:
    return isinstance(loader, data.DataLoader) and isinstance(loader.dataset, data.IterableDataset)


def is_split(loader: Any) -> bool:
    """Whether every rank reads a share of it, as far as can be seen. A stream may split itself."""
    if is_stream(loader) or not isinstance(loader, data.DataLoader):
        return True
    layers = samplers.layers(index_sampler_of(loader))
    return any(hasattr(layer, name) for layer in layers for name in ("num_replicas", "num_processes"))


def source_of(prefetcher: Any) -> Any:
    return prefetcher._iterable


def index_sampler_of(loader: Any) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def certain_length(loader: Any) -> int | None:
    """The batches in an epoch, if the loader cannot be wrong about them."""
    if not isinstance(loader, data.DataLoader):
        return None
    if (steps := getattr(loader, "steps_per_epoch", None)) is not None and type(steps) is int:
        return steps
    sampler = index_sampler_of(loader)
    if is_stream(loader) or samplers.known_core(sampler, loader.batch_sampler is not None) is None:
        return None
    try:
        return len(sampler)
    except Exception:  # the loader raises it in its own time
        return None


def claimed_length(loader: Any) -> Callable[[], int | None]:
    """What ``len(loader)`` would say, without the warnings that torch then gives. It keeps no loader alive."""
    if not isinstance(loader, data.DataLoader):
        wrapper, source = weakref.ref(loader), source_of(loader)
        return functools.partial(_ask, lambda: len(wrapper() or source))
    if not is_stream(loader):
        return functools.partial(_ask, functools.partial(len, index_sampler_of(loader)))
    dataset: Any = loader.dataset
    size, rounded = loader.batch_size or 1, math.floor if loader.drop_last else math.ceil
    if isinstance(dataset, data.IterDataPipe) or not hasattr(dataset, "__len__"):  # a pipe's len() may read it whole
        return lambda: None
    return functools.partial(_ask, lambda: rounded(len(dataset) / size))


def leeway_of(loader: Any) -> Leeway:
    if not is_stream(loader):
        return Leeway()
    return Leeway(max(0, loader.num_workers - 1) if loader.drop_last else 0, current_topology().world_size)


def _ask(length: Callable[[], int]) -> int | None:
    try:
        with _no_draws():
            return length()
    except Exception:  # such as the NotImplementedError of a dataset with no length
        return None


@contextlib.contextmanager
def _no_draws() -> Iterator[None]:
    """Some samplers shuffle in order to count their batches."""
    torch_state, python_state = torch.get_rng_state(), random.getstate()
    numpy_state: Any = np.random.get_state(legacy=False)
    try:
        yield
    finally:
        if not torch.equal(torch_state, torch.get_rng_state()):
            torch.set_rng_state(torch_state)
        if python_state != random.getstate():
            random.setstate(python_state)
        if not _is_same(numpy_state, np.random.get_state(legacy=False)):
            np.random.set_state(numpy_state)


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return all(_is_same(value, other.get(name)) for name, value in one.items())
    return bool(np.array_equal(one, other))


def reshuffler_of(loader: Any) -> Any | None:
    """The layer of the sampler that gives a new order only if ``set_epoch`` is called."""
    if not isinstance(loader, data.DataLoader) or getattr(loader, "steps_per_epoch", None) is not None:
        return None
    layers = (layer for layer in samplers.layers(index_sampler_of(loader)) if hasattr(layer, "set_epoch"))
    return next((layer for layer in layers if getattr(layer, "shuffle", True) is not False), None)


def order_of(sampler: Any) -> Hashable | None:
    """All that the order of torch's distributed sampler depends on. None for any other, whose order is not seen."""
    if getattr(type(sampler), "__iter__", None) is not data.DistributedSampler.__iter__:
        return None
    return str(sampler.seed + sampler.epoch), sampler.total_size
