"""A faster way to the batches of torch's random samplers: they are cut from the drawn order itself.

torch's samplers pass each index through two Python generators, and hold a Python integer for every sample of the
pass. Here the order stays an array, which a copy of the sampler can read too.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from unstall import _torch
from unstall._util.iteration import next_items

_Order = NDArray[np.int64]
_TORCH_MODULES = (BatchSampler.__module__, DistributedSampler.__module__)


class DrawnOrder:
    """The order that a real sampler has drawn for one pass, so that a copy of the sampler need not draw it again.

    A cursor makes one whenever it opens the sampler. The array itself lives only as long as an iterator reads it.
    """

    def __init__(self) -> None:
        self._order: weakref.ref[_Order] | None = None
        self._state_after: torch.Tensor | None = None  # of the generator that drew it

    def record(self, draw: Callable[[], _Order], generator: torch.Generator) -> _Order:
        """For the real sampler: call `draw`, which draws from `generator`, and remember the result."""
        order = draw()
        self._state_after = generator.get_state()
        self._order = weakref.ref(order)
        return order

    def reuse(self, draw: Callable[[], _Order], generator: torch.Generator) -> _Order:
        """For a copy: return the recorded order, and move `generator` as if it had drawn it. Failing that, draw."""
        order = None if self._order is None else self._order()
        if order is None or self._state_after is None:
            return draw()
        generator.set_state(self._state_after)
        return order


_GetOrder = Callable[[Callable[[], _Order], torch.Generator], _Order]
_Open = Callable[[Iterable[Any]], Iterator[Any]]


def draw_anew(draw: Callable[[], _Order], _generator: torch.Generator) -> _Order:
    """Return an order that is shared with no other iterator."""
    return draw()


def open_sampler(
    sampler: Iterable[Any], get_order: _GetOrder = draw_anew, is_generator_kept: bool = True, open_own: _Open = iter
) -> Iterator[Any]:
    """Like ``iter(sampler)``: it gives the same batches, and makes the same draws at the same moments.

    `get_order` may be the `record` or the `reuse` of a `DrawnOrder`. Without `is_generator_kept`, nothing will use the
    sampler's generator after this pass, so a draw that only moves it is left out. `open_own` stands for ``iter``
    where a sampler's own iterator is read: that of `sampler`, or of the one inside torch's ``BatchSampler``.
    """
    if type(sampler) is BatchSampler:
        return _batches_of(sampler, get_order, is_generator_kept, open_own)
    return open_own(sampler)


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
    return _runs_torchs_code(sampler)


def _runs_torchs_code(sampler: Any) -> bool:
    return _are_unpatched(type(sampler).__iter__, BatchSampler.__iter__) and not _torch.has_default_device()


@functools.lru_cache(maxsize=16)
def _are_unpatched(*methods: Any) -> bool:
    """Return whether all the methods were defined in torch's modules of samplers."""
    return all(getattr(method, "__globals__", {}).get("__name__") in _TORCH_MODULES for method in methods)


def _batches_of(batching: Any, get_order: _GetOrder, is_generator_kept: bool, open_own: _Open) -> Iterator[list[Any]]:
    """Yield the batches of a ``BatchSampler``. Like torch's, it looks at the sampler only when it is first read."""
    sampler = batching.sampler
    kind = type(sampler)
    if kind is RandomSampler and has_default_order(batching) and len(sampler.data_source) > 0:
        yield from _shuffled_batches(batching, get_order, is_generator_kept)
    elif kind is WeightedRandomSampler and _runs_torchs_code(sampler) and _is_on_cpu(sampler.weights):
        yield from _weighted_batches(batching, get_order)
    elif kind is SubsetRandomSampler and _runs_torchs_code(sampler):
        yield from _subset_batches(batching, get_order)
    elif kind is DistributedSampler and _runs_torchs_code(sampler) and _fits_its_dataset(sampler):
        yield from _distributed_batches(batching, get_order)
    else:
        yield from _batches_index_by_index(batching, open_own)


def _shuffled_batches(batching: Any, get_order: _GetOrder, is_generator_kept: bool) -> Iterator[list[int]]:
    sampler = batching.sampler
    batch_size = batching.batch_size
    length = len(sampler.data_source)
    generator = sampler.generator
    if generator is None:
        generator = torch.Generator().manual_seed(_torch.draw_seed(None))
    permutation = get_order(lambda: torch.randperm(length, generator=generator).numpy(), generator)
    end_of_full_batches = length - length % batch_size
    for start in range(0, end_of_full_batches, batch_size):
        yield permutation[start : start + batch_size].tolist()

    # torch shuffles once more as it runs out, and uses that only if the dataset's length has changed meanwhile.
    # The user's own generator must move by that shuffle all the same.
    remaining = permutation[end_of_full_batches:].tolist()
    extra_count = len(sampler.data_source) % length
    if extra_count or (is_generator_kept and sampler.generator is not None):
        remaining += torch.randperm(length, generator=generator)[:extra_count].tolist()
    yield from BatchSampler(remaining, batch_size, batching.drop_last)


def _is_on_cpu(weights: Any) -> bool:
    return type(weights) is torch.Tensor and weights.device.type == "cpu"


def _weighted_batches(batching: Any, get_order: _GetOrder) -> Iterator[list[int]]:
    sampler = batching.sampler
    generator = sampler.generator

    def draw() -> _Order:
        return torch.multinomial(sampler.weights, sampler.num_samples, sampler.replacement, generator=generator).numpy()

    return _cut(get_order(draw, generator or torch.default_generator), batching)


def _subset_batches(batching: Any, get_order: _GetOrder) -> Iterator[list[Any]]:
    sampler = batching.sampler
    generator = sampler.generator

    def draw() -> _Order:
        return torch.randperm(len(sampler.indices), generator=generator).numpy()

    # Each index is looked up only when its batch is read, since the user may change them during the pass.
    for positions in _cut(get_order(draw, generator or torch.default_generator), batching):
        indices = sampler.indices
        yield [indices[position] for position in positions]


def _fits_its_dataset(sampler: Any) -> bool:
    """Return whether a ``DistributedSampler``'s sizes still agree. If they do not, torch's own code must say so."""
    length = len(sampler.dataset)
    can_fill = length >= sampler.total_size if sampler.drop_last else 0 < length <= sampler.total_size
    has_equal_shares = sampler.total_size == sampler.num_samples * sampler.num_replicas
    return bool(can_fill and has_equal_shares and 0 <= sampler.rank < sampler.num_replicas)


def _distributed_batches(batching: Any, get_order: _GetOrder) -> Iterator[list[int]]:
    sampler = batching.sampler
    generator = torch.Generator()

    def draw() -> _Order:
        length = len(sampler.dataset)
        # The ranks take turns, and go round to the beginning if the dataset does not divide among them.
        positions = np.arange(sampler.rank, sampler.total_size, sampler.num_replicas, dtype=np.int64)
        if not sampler.shuffle:
            return positions % length
        generator.manual_seed(sampler.seed + sampler.epoch)
        return torch.randperm(length, generator=generator).numpy().take(positions, mode="wrap")

    return _cut(get_order(draw, generator), batching)


def _cut(order: _Order, batching: Any) -> Iterator[list[int]]:
    batch_size = batching.batch_size
    end = len(order)
    if batching.drop_last:
        end -= end % batch_size
    for start in range(0, end, batch_size):
        yield order[start : start + batch_size].tolist()


def _batches_index_by_index(batching: Any, open_own: _Open) -> Iterator[list[Any]]:
    """Like ``iter(batching)``, which would call ``iter()`` on the sampler's iterator again, and so may rewind it."""
    if not _are_unpatched(BatchSampler.__iter__):
        yield from batching
        return
    indices = open_own(batching.sampler)
    batch_size = batching.batch_size
    batch = next_items(indices, batch_size)
    while len(batch) == batch_size:
        yield batch
        batch = next_items(indices, batch_size)
    if batch and not batching.drop_last:
        yield batch
