"""``cache``: a dataset that loads each sample once."""

import numbers
import os
from collections.abc import Callable
from typing import Any

import xxhash
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset

from unstall._datasets.keeper import Keeper
from unstall._datasets.on_disk import OnDisk
from unstall._datasets.store import Store
from unstall._inspect.sample_origin import DatasetStandIn
from unstall._util.lengths import length_or_zero
from unstall._util.package import public

_WRAPPER_ATTRIBUTES = ("dataset", "transform", "_keeper")


class CachedDataset(Dataset[Any], DatasetStandIn):
    """What `cache` returns. Attributes other than `dataset` and `transform` are read from, and set on, `dataset`."""

    # Stored format: users' pickles hold this class's path, and the names of these three attributes.
    dataset: Any
    transform: Callable[[Any], Any] | None
    _keeper: Keeper

    def __init__(self, dataset: Any, transform: Callable[[Any], Any] | None, keeper: Keeper) -> None:
        # Not through `__setattr__`, which would take the dataset for a new one and drop the samples.
        vars(self).update(dataset=dataset, transform=transform, _keeper=keeper)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        sample = self._keeper.fetch(index)
        if self.transform is None:
            return sample
        return self.transform(sample)

    def __getattr__(self, name: str) -> Any:
        if name in _WRAPPER_ATTRIBUTES or name.startswith("__"):  # such as __getitems__, which would go round the cache
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _WRAPPER_ATTRIBUTES or name.startswith("__"):
            vars(self)[name] = value
        else:
            setattr(self.dataset, name, value)
        if name == "dataset":
            self._keeper = self._keeper.for_new_dataset(value)

    def __copy__(self) -> "CachedDataset":
        """A copy shares the samples, and can be given another transform."""
        return CachedDataset(self.dataset, self.transform, self._keeper)

    def __repr__(self) -> str:
        return f"cache({self.dataset!r}, transform={self.transform!r})"


@public
def cache(
    dataset: Any,
    transform: Callable[[Any], Any] | None = None,
    max_bytes: int | None = None,
    directory: str | os.PathLike[str] | None = None,
    key: str | None = None,
    deterministic: bool = False,
) -> CachedDataset:
    """Load each sample once, for all workers and epochs, and give ``transform`` a new copy of it each time.

    Args:
        dataset: A map-style dataset that draws no random numbers. One that does is refused, with a ``ValueError``.
        transform: Called with the whole sample. Random augmentation belongs here.
        max_bytes: How much shared memory the samples may take. None is a quarter of this rank's share of what is free.
        directory: Where to keep the samples too, for those that do not fit, for other ranks and for later runs.
        key: Names the dataset and its preprocessing in `directory`. Change it whenever they change.
        deterministic: True vouches that the dataset's random draws change nothing, so that it is not refused.

    >>> squares = cache([0, 1, 4], transform=str)
    >>> squares[2]
    '4'
    """
    if isinstance(dataset, IterableDataset) or not hasattr(type(dataset), "__getitem__"):
        raise TypeError(f"cache needs a map-style dataset, which it can index, but got a {type(dataset).__name__}.")
    if transform is not None and not callable(transform):
        raise TypeError(f"transform must be callable or None, but is a {type(transform).__name__}.")
    if max_bytes is not None:
        max_bytes = _checked_max_bytes(max_bytes)
    if key is not None and not isinstance(key, str):
        raise TypeError(f"key must be a string, but is a {type(key).__name__}.")
    if deterministic not in (True, False):
        raise TypeError(f"deterministic must be True or False, but is {deterministic!r}.")

    length = length_or_zero(dataset)
    disk = None
    if directory is not None:
        if not key:
            raise ValueError(
                "cache(directory=) needs key=, a name for the dataset and its preprocessing such as 'train-224-v1', "
                "so that samples which were made another way are never served."
            )
        disk = OnDisk(directory, key + _subset_suffix(dataset), length)
    keeper = Keeper(dataset, Store(length, max_bytes, disk, deterministic=bool(deterministic)))
    keeper.start_monitoring()
    return CachedDataset(dataset, transform, keeper)


def _checked_max_bytes(max_bytes: Any) -> int:
    is_number = isinstance(max_bytes, numbers.Real) and not isinstance(max_bytes, bool)
    if not is_number:
        raise TypeError(f"max_bytes must be a number of bytes or None, but is {max_bytes!r}.")
    if not 0 <= max_bytes < 1 << 62:
        raise ValueError(f"max_bytes must be finite and not negative, but is {max_bytes!r}.")
    return int(max_bytes)


def _subset_suffix(dataset: Any) -> str:
    """What is added to the key for the indices of each ``Subset`` in the dataset. It is empty if there is none.

    One line of code, with one key, may give a different subset on each rank, or a different ``random_split`` on each
    run. Stored format: the text decides the folder's name.
    """
    if isinstance(dataset, ConcatDataset):
        suffixes = map(_subset_suffix, dataset.datasets)
        return "".join(f" {position}{suffix}" for position, suffix in enumerate(suffixes) if suffix)
    if not isinstance(dataset, Subset):
        return ""
    indices = dataset.indices.tolist() if hasattr(dataset.indices, "tolist") else list(dataset.indices)
    digest = xxhash.xxh3_128_hexdigest(ascii(indices).encode())
    return f" {digest}{_subset_suffix(dataset.dataset)}"
