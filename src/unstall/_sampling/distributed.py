"""What is done for a ``DistributedSampler``: leaving out its padding, and dealing the rest of a pass out anew.

Its ranks take turns along one order of the whole dataset. So after the same number of batches on each, they have had
exactly the first so many samples of that order.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler

from unstall._config.settings import Settings


def distributed_sampler_of(settings: Settings) -> Any | None:
    """Return the loader's ``DistributedSampler``, of any subclass, unless it has none or batches it in its own way."""
    sampler: Any = settings.index_sampler
    if settings.batched:
        if type(sampler) is not BatchSampler:
            return None
        sampler = sampler.sampler
    return sampler if isinstance(sampler, DistributedSampler) else None


def padded_samples(settings: Settings) -> int:
    """Return how many samples ``uneven="allow"`` leaves out at the end of this rank's pass: one, or none."""
    sampler = distributed_sampler_of(settings) if settings.uneven == "allow" else None
    if sampler is None or not pads_as_torch(sampler):
        return 0
    return int(sampler.num_samples) - len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))


def pads_as_torch(sampler: Any) -> bool:
    """Return whether a sampler has the sizes that torch's own has when it pads, or divides evenly."""
    share = math.ceil(len(sampler.dataset) / sampler.num_replicas)
    return bool(len(sampler) == sampler.num_samples == share and sampler.total_size == share * sampler.num_replicas)


def batches_in_pass(settings: Settings) -> int:
    """Return the length of the index sampler, less a batch that holds only padding."""
    batching: Any = settings.index_sampler
    padded = padded_samples(settings)
    if not padded:
        return len(batching)
    if not settings.batched:
        return len(batching) - padded
    return len(BatchSampler(range(len(batching.sampler) - padded), batching.batch_size, batching.drop_last))


def without_padding(batches: Iterator[Any], settings: Settings, samples_read: int) -> Iterator[Any]:
    """Yield a pass's batches, from after so many samples, and leave out the last sample."""
    batching: Any = settings.index_sampler
    sampler = distributed_sampler_of(settings)
    assert sampler is not None
    samples_left = len(sampler) - padded_samples(settings) - samples_read
    for keys in batches:
        size = len(keys) if settings.batched else 1
        if size <= samples_left:
            yield keys
        elif samples_left > 0 and not batching.drop_last:
            yield keys[:samples_left]
        samples_left -= size


def rest_of_pass(settings: Settings, dealt: int) -> Any:
    """Return this rank's batches of what is left of the pass, once all ranks together have had `dealt` samples."""
    sampler = distributed_sampler_of(settings)
    assert sampler is not None
    length = len(sampler.dataset)
    order: Any = np.arange(length)
    if sampler.shuffle:
        generator = torch.Generator().manual_seed(sampler.seed + sampler.epoch)
        order = torch.randperm(length, generator=generator, device="cpu").numpy()
    positions = _positions_left(settings, dealt)
    indices = map(int, order.take(np.arange(positions.start, positions.stop, positions.step), mode="wrap"))
    return _batched(indices, settings)


def batches_in_rest(settings: Settings, dealt: int) -> int:
    """Return how many batches `rest_of_pass` gives."""
    return len(_batched(_positions_left(settings, dealt), settings))


def _positions_left(settings: Settings, dealt: int) -> range:
    """The positions in the whole order that fall to this rank. Those beyond its end are padding."""
    sampler = distributed_sampler_of(settings)
    assert sampler is not None
    left = max(0, len(sampler.dataset) - dealt)
    if sampler.drop_last:
        left -= left % sampler.num_replicas
    elif settings.uneven != "allow":
        left += -left % sampler.num_replicas
    return range(dealt + sampler.rank, dealt + left, sampler.num_replicas)


def _batched(indices: Any, settings: Settings) -> Any:
    batching: Any = settings.index_sampler
    return BatchSampler(indices, batching.batch_size, batching.drop_last) if settings.batched else indices
