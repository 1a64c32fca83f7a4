"""What is known about each exact type of sampler. To support another type, add an adapter to `_ADAPTERS`.

A sampler with an adapter is *known*: a copy of it gives the same order, so its batches can be predicted. A subclass
may do anything, and is not known.
"""

import copy
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from unstall._rng.generators import name_of
from unstall._rng.seeds import mix


class SamplerAdapter:
    """Answers questions about one known sampler of single indices, without running it.

    It holds nothing but the sampler, so callers make one whenever they need it. This base class describes a sampler
    that gives the same order in every pass.
    """

    # False spares `samplers.epochs_of` its search of the sampler's attributes.
    may_have_epoch = True
    # True if a saved state holds all that the order depends on, so that a replay needs no check.
    replays_exactly = False

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler

    def generator(self) -> torch.Generator | None:
        """Return the generator that the sampler draws from, or None if it moves none."""
        return None

    def named_generators(self) -> dict[str, Any]:
        """Return that generator, if there is one, under the name that saved states have for it."""
        return {}

    def draws_one_seed(self) -> bool:
        """Return whether each pass takes just a seed from the global generator, and shuffles with a private one."""
        return False

    def copy_with(self, generator: torch.Generator | None, epochs: tuple[int, ...] | None) -> Any:
        """Return a shallow copy that draws from `generator` and is set to `epochs`, as far as it has either.

        `epochs` is in the form that `samplers.epochs_of` gives. None leaves that part as it is.
        """
        return copy.copy(self.sampler)

    def shuffled_indices(self) -> Any | None:
        """Return the indices, if each pass visits each of them once in a new random order. Otherwise return None."""
        return None

    def draw_size(self) -> int:
        """Return how many values the sampler must work through before it can give the first index of a pass."""
        return 0

    def shared_order_digest(self) -> int | None:
        """Hash the arguments that decide the order, if all ranks share them. It is saved, so it must not change."""
        return None


class _SequentialAdapter(SamplerAdapter):
    may_have_epoch = False
    replays_exactly = True


class _DrawingAdapter(SamplerAdapter):
    """For a sampler that draws from its ``generator`` attribute, or from the global generator if that is None."""

    def generator(self) -> torch.Generator | None:
        return self.sampler.generator or torch.default_generator

    def named_generators(self) -> dict[str, Any]:
        generator = self.sampler.generator
        if generator is None:
            return {"torch": torch.default_generator}
        return {name_of(0, generator): generator}

    def copy_with(self, generator: torch.Generator | None, epochs: tuple[int, ...] | None) -> Any:
        copied = copy.copy(self.sampler)
        if generator is not None:
            copied.generator = generator
        return copied


class _RandomAdapter(_DrawingAdapter):
    may_have_epoch = False
    replays_exactly = True

    def draws_one_seed(self) -> bool:
        return self.sampler.generator is None

    def shuffled_indices(self) -> Any | None:
        sampler = self.sampler
        if sampler.replacement or sampler.num_samples != len(sampler.data_source):
            return None
        return range(sampler.num_samples)

    def draw_size(self) -> int:
        return 0 if self.sampler.replacement else len(self.sampler.data_source)


class _WeightedAdapter(_DrawingAdapter):
    def draw_size(self) -> int:
        return max(len(self.sampler.weights), len(self.sampler))


class _SubsetRandomAdapter(_DrawingAdapter):
    def shuffled_indices(self) -> Any | None:
        indices = self.sampler.indices
        return indices if _are_distinct_ints(indices) else None

    def draw_size(self) -> int:
        return len(self.sampler)


def _are_distinct_ints(indices: Any) -> bool:
    """Return whether there are indices, all of them integers and no two equal. Seeds depend on the answer.

    It is asked in every pass, so it sorts an array, which takes a fraction of a set's time and memory.
    """
    if type(indices) is range:
        return len(indices) > 0
    if type(indices) is torch.Tensor and indices.dtype in (torch.int32, torch.int64):
        indices = indices.cpu().numpy()
    if type(indices) is np.ndarray and indices.ndim == 1 and indices.dtype.kind in "iu":
        array = indices.copy()
    else:
        values = indices.tolist() if hasattr(indices, "tolist") else indices
        if set(map(type, values)) != {int}:
            return False
        try:
            array = np.fromiter(values, np.int64, len(values))
        except OverflowError:
            return len(set(values)) == len(values)
    array.sort()
    return len(array) > 0 and not np.any(array[1:] == array[:-1])


class _DistributedAdapter(SamplerAdapter):
    """``DistributedSampler`` shuffles with a private generator, which it seeds with its seed plus its epoch."""

    def copy_with(self, generator: torch.Generator | None, epochs: tuple[int, ...] | None) -> Any:
        copied = copy.copy(self.sampler)
        if epochs is not None:
            (copied.epoch,) = epochs
        return copied

    def draw_size(self) -> int:
        return int(self.sampler.total_size)

    def shared_order_digest(self) -> int | None:
        return mix(self.sampler.seed, self.sampler.shuffle)


_ADAPTERS: dict[type[Any], type[SamplerAdapter]] = {
    RandomSampler: _RandomAdapter,
    SubsetRandomSampler: _SubsetRandomAdapter,
    WeightedRandomSampler: _WeightedAdapter,
    SequentialSampler: _SequentialAdapter,
    DistributedSampler: _DistributedAdapter,
    range: SamplerAdapter,
}


def adapter_for(index_sampler: Any, batched: bool) -> SamplerAdapter | None:
    """Return the adapter for a loader's sampler of single indices, or None if that or its batching is not known.

    If `batched`, `index_sampler` yields lists of indices, and only torch's own ``BatchSampler`` is known to do that.
    """
    sampler = index_sampler
    if batched:
        if type(index_sampler) is not BatchSampler:
            return None
        sampler = index_sampler.sampler
    adapter_class = _ADAPTERS.get(type(sampler))
    if adapter_class is None:
        return None
    return adapter_class(sampler)


def may_have_epoch(sampler: Any) -> bool:
    """Return False if the sampler is of a type that is known to keep no epoch."""
    return _ADAPTERS.get(type(sampler), SamplerAdapter).may_have_epoch
