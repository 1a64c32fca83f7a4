"""What can be learnt about any sampler without running it: its layers, epochs, rank and generators.

This goes by the names that samplers usually give their attributes. What is known of exact types is in `adapters`.
"""

from collections.abc import Iterator
from random import SystemRandom
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, SequentialSampler

from unstall._config.settings import Settings
from unstall._rng.generators import GENERATORS, global_generators, is_global_generator, name_of
from unstall._sampling import adapters

# These end a search in which samplers refer to each other.
_MAX_LAYERS = 8
_MAX_SEARCHED_SAMPLERS = 32
_EPOCH_NAMES = ("epoch", "_epoch")
_GLOBAL_GENERATOR_NAMES = ("torch", "random", "numpy")  # as saved states have them


class _EpochAttribute(NamedTuple):
    """An attribute in which one layer of a sampler keeps its epoch."""

    layer: Any
    name: str
    value: Any


def layers(sampler: Any) -> Iterator[Any]:
    """Yield the sampler, and then those that it wraps, from the outside in."""
    for _ in range(_MAX_LAYERS):
        yield sampler
        inner = getattr(sampler, "batch_sampler", None)
        if inner is None:
            inner = getattr(sampler, "sampler", None)
        if inner is None:
            return
        sampler = inner


def epochs_of(sampler: Any) -> tuple[int, ...]:
    """Return what ``set_epoch`` last set, in each layer that keeps it under a usual name.

    An iterable dataset may be passed as well, here and to the two functions below.
    """
    if type(sampler) is BatchSampler:
        sampler = sampler.sampler
    if not adapters.may_have_epoch(sampler):
        return ()
    return tuple(int(attribute.value) for attribute in _epoch_attributes(sampler))


def set_epoch(sampler: Any, epoch: int) -> None:
    """Call ``set_epoch`` on the outermost layer that has it. It is that layer's job to tell the others."""
    for layer in layers(sampler):
        if callable(getattr(layer, "set_epoch", None)):
            layer.set_epoch(epoch)
            return


def restore_epochs(sampler: Any, epochs: tuple[int, ...]) -> None:
    """Put back the epochs that `epochs_of` gave earlier. Nothing is done if the sampler has another number of them."""
    current = epochs_of(sampler)
    if current == epochs or len(current) != len(epochs):
        return
    set_epoch(sampler, epochs[0])
    # Some layers count their own passes, and ``set_epoch`` does not reach those counters.
    for attribute, epoch in zip(_epoch_attributes(sampler), epochs, strict=False):
        instance_attributes = getattr(attribute.layer, "__dict__", {})
        if type(instance_attributes.get(attribute.name)) is int:
            setattr(attribute.layer, attribute.name, epoch)


def _epoch_attributes(sampler: Any) -> list[_EpochAttribute]:
    attributes = []
    for layer in layers(sampler):
        for name in _EPOCH_NAMES:
            value = getattr(layer, name, None)
            if hasattr(value, "__index__"):
                attributes.append(_EpochAttribute(layer, name, value))
    return attributes


def rank_of(sampler: Any) -> int:
    """Return the ``rank`` of the outermost layer that has one, or 0."""
    for layer in layers(sampler):
        rank = getattr(layer, "rank", None)
        if type(rank) is int:
            return rank
    return 0


def ranks_of(settings: Settings) -> tuple[int, int]:
    """Return this process's rank and the sampler's. The pair goes into seeds, so it must stay a plain tuple."""
    return settings.topology.rank, rank_of(settings.index_sampler)


def copy_sampler(settings: Settings, generator: torch.Generator | None, epochs: tuple[int, ...] | None = None) -> Any:
    """Return a copy of a known sampler, batched as the original is, with another generator or other epochs."""
    index_sampler: Any = settings.index_sampler
    adapter = adapters.adapter_for(index_sampler, settings.batched)
    assert adapter is not None
    copied = adapter.copy_with(generator, epochs)
    if settings.batched:
        return BatchSampler(copied, index_sampler.batch_size, index_sampler.drop_last)
    return copied


def generators_of(settings: Settings) -> dict[str, Any]:
    """Return every generator that the sampler may draw from, by the name that its state is saved under."""
    adapter = adapters.adapter_for(settings.index_sampler, settings.batched)
    if adapter is not None:
        return adapter.named_generators()
    named_globals = dict(zip(_GLOBAL_GENERATOR_NAMES, global_generators(), strict=True))
    return named_globals | own_generators(settings)


def own_generators(settings: Settings) -> dict[str, Any]:
    """Return the loader's ``generator=`` and those that its samplers store, by name. Global ones are left out."""
    # The names hold these positions, so the first is the loader's even when it has no generator.
    candidates = [settings.generator]
    if not settings.iterable:
        candidates += _stored_generators(settings.index_sampler)
    named = {}
    for position, generator in enumerate(candidates):
        has_state = generator is not None and not isinstance(generator, SystemRandom)
        if has_state and not is_global_generator(generator):
            named[name_of(position, generator)] = generator
    return named


def _stored_generators(sampler: Any) -> list[Any]:
    """Return the generators among a sampler's attributes, and among those of anything in it that is named a sampler."""
    generators = []
    to_search = [sampler]
    for holder in to_search:  # which grows as it is read
        for name, value in getattr(holder, "__dict__", {}).items():
            if isinstance(value, GENERATORS):
                generators.append(value)
            elif _looks_like_sampler(name, value) and len(to_search) < _MAX_SEARCHED_SAMPLERS:
                to_search.append(value)
    return generators


def _looks_like_sampler(attribute_name: str, value: Any) -> bool:
    return "sampler" in f"{attribute_name}{type(value).__name__}".lower()


def is_unshuffled(sampler: Any) -> bool:
    """Return whether the innermost layer plainly gives the same order in every pass."""
    *_, innermost = layers(sampler)
    if isinstance(innermost, SequentialSampler | range | list | tuple):
        return True
    return getattr(innermost, "shuffle", None) is False
