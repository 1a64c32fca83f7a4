"""The batches of a stock shuffle, cut from the permutation itself.

torch's samplers pass each index through two generators, and hold a Python integer for every sample of the dataset.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from unstall import _torch
from unstall._util.iteration import next_items


def open_sampler(sampler: Iterable[Any]) -> Iterator[Any]:
    """As ``iter(sampler)``, with the same draws at the same moments."""
    return _shuffled_batches(sampler) if type(sampler) is BatchSampler else iter(sampler)


def has_default_order(batching: Any) -> bool:
    """Whether a `BatchSampler` gives every index once, in turn or in a stock shuffle, with none of torch replaced."""
    core = batching.sampler
    if type(core) is RandomSampler:
        if core.replacement or _torch.has_own_length(core):
            return False
    elif type(core) is not SequentialSampler:
        return False
    return _are_stock(type(core).__iter__, BatchSampler.__iter__) and not _torch.has_default_device()


@functools.lru_cache(maxsize=4)
def _are_stock(*methods: Any) -> bool:
    return all(getattr(method, "__globals__", {}).get("__name__") == BatchSampler.__module__ for method in methods)


def _batches_of(batching: Any) -> Iterator[list[Any]]:
    """As ``iter(batching)``, which would call ``iter()`` on the sampler's iterator again, and so may rewind it."""
    if not _are_stock(BatchSampler.__iter__):
        yield from batching
        return
    indices = iter(batching.sampler)
    size = batching.batch_size
    while len(batch := next_items(indices, size)) == size:
        yield batch
    if batch and not batching.drop_last:
        yield batch


def _shuffled_batches(batching: Any) -> Iterator[list[int]]:
    core, size = batching.sampler, batching.batch_size
    if not (type(core) is RandomSampler and has_default_order(batching) and len(core.data_source) > 0):
        yield from _batches_of(batching)
        return
    count = len(core.data_source)
    generator = core.generator or torch.Generator().manual_seed(_torch.draw_seed(None))
    cursor, whole = torch.randperm(count, generator=generator).numpy(), count - count % size
    for start in range(0, whole, size):
        yield cursor[start : start + size].tolist()
    # torch shuffles once more as it runs out, and uses that only if the dataset's length has changed meanwhile.
    rest, extra = cursor[whole:].tolist(), len(core.data_source) % count
    if extra or core.generator is not None:
        rest += torch.randperm(count, generator=generator)[:extra].tolist()
    yield from BatchSampler(rest, size, batching.drop_last)
