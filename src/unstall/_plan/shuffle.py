"""The batches of a stock shuffle, cut from the permutation itself.

torch's samplers pass each index through two generators, and hold a Python integer for every sample of the dataset.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, RandomSampler

from unstall import _torch


def open_sampler(sampler: Iterable[Any]) -> Iterator[Any]:
    """As ``iter(sampler)``, with the same draws at the same moments."""
    return _shuffled_batches(sampler) if type(sampler) is BatchSampler else iter(sampler)


def _is_plain_shuffle(core: Any) -> bool:
    if type(core) is not RandomSampler or core.replacement or _torch.has_own_length(core):
        return False
    methods = RandomSampler.__iter__, BatchSampler.__iter__
    is_stock = all(getattr(method, "__globals__", {}).get("__name__") == BatchSampler.__module__ for method in methods)
    return is_stock and not _torch.has_default_device() and len(core.data_source) > 0


def _shuffled_batches(batching: Any) -> Iterator[list[int]]:
    core, size = batching.sampler, batching.batch_size
    if not _is_plain_shuffle(core):
        yield from batching
        return
    count = len(core.data_source)
    generator = core.generator or torch.Generator().manual_seed(_torch.draw_seed(None))
    order, whole = torch.randperm(count, generator=generator).numpy(), count - count % size
    for start in range(0, whole, size):
        yield order[start : start + size].tolist()
    # torch shuffles once more as it runs out, and uses that only if the dataset's length has changed meanwhile.
    rest, extra = order[whole:].tolist(), len(core.data_source) % count
    if extra or core.generator is not None:
        rest += torch.randperm(count, generator=generator)[:extra].tolist()
    yield from BatchSampler(rest, size, batching.drop_last)
