"""A faster way to the batches of torch's default shuffle: they are cut from the permutation itself.

torch's samplers pass each index through two Python generators, and hold a Python integer for every sample of the
dataset.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from unstall import _torch
from unstall._util.iteration import next_items


def open_sampler(sampler: Iterable[Any]) -> Iterator[Any]:
    """Like ``iter(sampler)``: it gives the same batches, and makes the same draws at the same moments."""
    if type(sampler) is BatchSampler:
        return _batches_of(sampler)
    return iter(sampler)


def has_default_order(batching: Any) -> bool:
    """Return whether a ``BatchSampler`` gives every index once, in sequence or in torch's default shuffle.

    It is False if anything has replaced the ``__iter__`` of torch's samplers, or if a default device may be in force.
    """
    sampler = batching.sampler
    if type(sampler) is RandomSampler:
        if sampler.replacement or _torch.has_own_length(sampler):
            return False
    elif type(sampler) is not SequentialSampler:
        return False
    return _are_unpatched(type(sampler).__iter__, BatchSampler.__iter__) and not _torch.has_default_device()


@functools.lru_cache(maxsize=4)
def _are_unpatched(*methods: Any) -> bool:
    """Return whether all the methods were defined in torch's module of samplers."""
    return all(getattr(method, "__globals__", {}).get("__name__") == BatchSampler.__module__ for method in methods)


def _batches_of(batching: Any) -> Iterator[list[int]]:
    """Yield the batches of a ``BatchSampler``. Like torch's, it looks at the sampler only when it is first read."""
    sampler = batching.sampler
    batch_size = batching.batch_size
    is_default_shuffle = type(sampler) is RandomSampler and has_default_order(batching)
    if not is_default_shuffle or len(sampler.data_source) == 0:
        yield from _batches_index_by_index(batching)
        return

    length = len(sampler.data_source)
    generator = sampler.generator
    if generator is None:
        generator = torch.Generator().manual_seed(_torch.draw_seed(None))
    permutation = torch.randperm(length, generator=generator).numpy()
    end_of_full_batches = length - length % batch_size
    for start in range(0, end_of_full_batches, batch_size):
        yield permutation[start : start + batch_size].tolist()

    # torch shuffles once more as it runs out, and uses that only if the dataset's length has changed meanwhile.
    # The user's own generator must move by that shuffle all the same.
    remaining = permutation[end_of_full_batches:].tolist()
    extra_count = len(sampler.data_source) % length
    if extra_count or sampler.generator is not None:
        remaining += torch.randperm(length, generator=generator)[:extra_count].tolist()
    yield from BatchSampler(remaining, batch_size, batching.drop_last)


def _batches_index_by_index(batching: Any) -> Iterator[list[Any]]:
    """Like ``iter(batching)``, which would call ``iter()`` on the sampler's iterator again, and so may rewind it."""
    if not _are_unpatched(BatchSampler.__iter__):
        yield from batching
        return
    indices = iter(batching.sampler)
    batch_size = batching.batch_size
    batch = next_items(indices, batch_size)
    while len(batch) == batch_size:
        yield batch
        batch = next_items(indices, batch_size)
    if batch and not batching.drop_last:
        yield batch
