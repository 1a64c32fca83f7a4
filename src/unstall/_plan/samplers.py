"""What can be known of a sampler without running it."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

DRAWING = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_KNOWN = (*DRAWING, SequentialSampler, DistributedSampler, range)
_DEEPEST = 8


def layers(sampler: Any) -> Iterator[Any]:
    """The sampler, and those that it wraps."""
    for _ in range(_DEEPEST):
        yield sampler
        inner = getattr(sampler, "batch_sampler", None)
        sampler = getattr(sampler, "sampler", None) if inner is None else inner
        if sampler is None:
            return


def epochs_of(sampler: Any) -> tuple[int, ...]:
    """What ``set_epoch`` last set, in each layer that keeps it under a usual name."""
    if type(sampler) is BatchSampler:
        sampler = sampler.sampler
    if type(sampler) is RandomSampler or type(sampler) is SequentialSampler:
        return ()
    values = (getattr(layer, name, None) for layer in layers(sampler) for name in ("epoch", "_epoch"))
    return tuple(int(value) for value in values if value is not None and hasattr(value, "__index__"))


def set_epoch(sampler: Any, epoch: int) -> None:
    """Tell the outermost layer that listens, whose job it is to tell the others."""
    for layer in layers(sampler):
        if callable(getattr(layer, "set_epoch", None)):
            layer.set_epoch(epoch)
            return


def rank_of(sampler: Any) -> int:
    return next((rank for layer in layers(sampler) if type(rank := getattr(layer, "rank", None)) is int), 0)


def known_core(index_sampler: Any, batched: bool) -> Any:
    """The sampler of single indices, if it and the batching are of exact types that a copy can forecast."""
    if not batched:
        core = index_sampler
    elif type(index_sampler) is BatchSampler:
        core = index_sampler.sampler
    else:
        return None
    return core if type(core) in _KNOWN else None


def shuffled_indices(core: Any) -> Any | None:
    """The indices of a stock shuffle, which visits each once in an order of its own; None for other samplers."""
    if type(core) is RandomSampler and not core.replacement and core.num_samples == len(core.data_source):
        return range(core.num_samples)
    if type(core) is SubsetRandomSampler:
        indices = core.indices.tolist() if hasattr(core.indices, "tolist") else core.indices
        if set(map(type, indices)) == {int} and len(set(indices)) == len(indices):
            return core.indices
    return None


def is_unshuffled(sampler: Any) -> bool:
    *_, core = layers(sampler)
    return isinstance(core, SequentialSampler | range | list | tuple) or getattr(core, "shuffle", None) is False
