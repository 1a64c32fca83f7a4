"""Lets a conversion write its floats straight to their row of the batch, which saves stacking them.

A row lies in shared memory that is used again, so none of the user's code may get hold of it. It is therefore offered
only for torchvision's own datasets, which return what their transform returns, and keep nothing.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset

from unstall._inspect.sample_origin import DatasetStandIn
from unstall._transport.pickling import is_plain
from unstall._worker.collation.stacking import without_wrapper
from unstall._worker.fused import vision

# Each returns a float32 row of some shape, or None: that at a position, and that of the present sample.
RowAt = Callable[[int, tuple[int, ...]], torch.Tensor | None]
TakeRow = Callable[[tuple[int, ...]], torch.Tensor | None]

_KNOWN_DATASETS = frozenset({"DatasetFolder", "CIFAR10", "MNIST", "SVHN", "STL10", "USPS"})


class _Offer:
    """A row, on its way from the task to the dataset's own ``Compose``. There is one for the process."""

    def __init__(self) -> None:
        self.transform_ids: frozenset[int] = frozenset()
        self.take_row: TakeRow | None = None

    def accept(self, compose: Any) -> TakeRow | None:
        """Return the offer, once, if this is the transform that it is meant for."""
        take_row = self.take_row
        if take_row is None or id(compose) not in self.transform_ids:
            return None
        self.take_row = None
        return take_row


OFFER = _Offer()


def transforms_that_end_samples(dataset: Any) -> list[Any]:
    """Return the transforms whose results go unseen into the samples. It is empty unless all samples are made so."""
    if type(dataset) is Subset:
        return transforms_that_end_samples(dataset.dataset)
    if type(dataset) is ConcatDataset:
        parts = [transforms_that_end_samples(part) for part in dataset.datasets]
        return [transform for part in parts for transform in part] if all(parts) else []
    transform = vars(dataset).get("transform") if vision.name_of_dataset(dataset) in _KNOWN_DATASETS else None
    return [transform] if vision.name_of_transform(transform) in ("v1.Compose", "v2.Compose") else []


class RowFiller(DatasetStandIn):
    """Stands for the dataset in one task, and returns each sample with its image in its row, if it can have one."""

    def __init__(self, dataset: Any, transform_ids: frozenset[int], row_at: RowAt) -> None:
        self.position = 0  # of the next sample, in the task's batch or part
        self.dataset = dataset
        self._transform_ids = transform_ids
        self._row_at = row_at

    def __getitem__(self, key: Any) -> Any:
        position = self.position
        self.position += 1
        OFFER.transform_ids = self._transform_ids
        OFFER.take_row = functools.partial(self._row_at, position)
        try:
            image, label = self.dataset[key]
        finally:
            OFFER.take_row = None
        return self._in_row(image, position), label

    def _in_row(self, image: Any, position: int) -> Any:
        """Copy an image that was made elsewhere, so that the batch needs no second place."""
        plain = without_wrapper(image) if isinstance(image, torch.Tensor) else None
        if type(plain) is not torch.Tensor or plain.dtype is not torch.float32 or not is_plain(plain):
            return image
        row = self._row_at(position, plain.shape)
        if row is None:
            return image
        if plain.data_ptr() != row.data_ptr() or not plain.is_contiguous():
            row.copy_(plain)
        return row
