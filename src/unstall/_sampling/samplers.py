"""What can be known of a sampler without running it."""

import copy
from collections.abc import Iterator
from random import SystemRandom
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from unstall._config.settings import Settings
from unstall._rng.generators import GENERATORS, global_generators, is_global_generator, name_of

DRAWING = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_KNOWN = (*DRAWING, SequentialSampler, DistributedSampler, range)
_DEEPEST = 8
_EPOCH_NAMES = ("epoch", "_epoch")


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
    values = (getattr(layer, name, None) for layer in layers(sampler) for name in _EPOCH_NAMES)
    return tuple(int(value) for value in values if value is not None and hasattr(value, "__index__"))


def set_epoch(sampler: Any, epoch: int) -> None:
    """Tell the outermost layer that listens, whose job it is to tell the others."""
    for layer in layers(sampler):
        if callable(getattr(layer, "set_epoch", None)):
            layer.set_epoch(epoch)
            return


def restore_epochs(sampler: Any, epochs: tuple[int, ...]) -> None:
    """Undo whatever has changed `epochs_of` since it gave this."""
    now = epochs_of(sampler)
    if now == epochs or len(now) != len(epochs):
        return
    set_epoch(sampler, epochs[0])
    places = [(layer, name) for layer in layers(sampler) for name in _EPOCH_NAMES]
    places = [(layer, name) for layer, name in places if hasattr(getattr(layer, name, None), "__index__")]
    for (layer, name), epoch in zip(places, epochs, strict=False):  # counters that advance by themselves
        if type(getattr(layer, "__dict__", {}).get(name)) is int:
            setattr(layer, name, epoch)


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


def drawing_from(settings: Settings, generator: torch.Generator | None, epoch: int | None = None) -> Any:
    """A copy of a known sampler, with another generator or epoch."""
    batching: Any = settings.index_sampler
    core = copy.copy(known_core(batching, settings.batched))
    if generator is not None:
        core.generator = generator
    if epoch is not None:
        core.epoch = epoch
    return BatchSampler(core, batching.batch_size, batching.drop_last) if settings.batched else core


def generators_of(settings: Settings) -> dict[str, Any]:
    """All that the sampler may draw from."""
    core = known_core(settings.index_sampler, settings.batched)
    if core is None:
        return {**dict(zip(("torch", "random", "numpy"), global_generators(), strict=True)), **own_generators(settings)}
    if type(core) not in DRAWING:
        return {}
    return (
        {"torch": torch.default_generator} if core.generator is None else {name_of(0, core.generator): core.generator}
    )


def own_generators(settings: Settings) -> dict[str, Any]:
    """``generator=``, and those that the sampler, or one that it wraps, stores."""
    found: list[Any] = [settings.generator]
    holders = [] if settings.iterable else [settings.index_sampler]
    for holder in holders:
        for name, value in getattr(holder, "__dict__", {}).items():
            if isinstance(value, GENERATORS):
                found.append(value)
            elif "sampler" in f"{name}{type(value).__name__}".lower() and len(holders) < 4 * _DEEPEST:
                holders.append(value)
    return {
        name_of(place, generator): generator
        for place, generator in enumerate(found)
        if generator is not None and not is_global_generator(generator) and not isinstance(generator, SystemRandom)
    }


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
