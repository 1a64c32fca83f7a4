"""Where torchvision's datasets of small images keep their pixels and their labels."""

import array
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset

from unstall._worker.fused import vision


class _Layout(NamedTuple):
    pixels_type: Any
    axes: tuple[int, ...]  # those of the samples, then of any bands, then of the rows and the columns
    labels: str  # the attribute
    makes_int: bool  # whether ``__getitem__`` makes an ``int`` of the label


# By the class that defines ``__getitem__``. So CIFAR100, Fashion-MNIST, KMNIST and EMNIST are here too.
_LAYOUTS = {
    "CIFAR10": _Layout(np.ndarray, (0, 3, 1, 2), "targets", makes_int=False),
    "MNIST": _Layout(torch.Tensor, (0, 1, 2), "targets", makes_int=True),
    "SVHN": _Layout(np.ndarray, (0, 1, 2, 3), "labels", makes_int=True),
    "STL10": _Layout(np.ndarray, (0, 1, 2, 3), "labels", makes_int=True),
    "USPS": _Layout(np.ndarray, (0, 1, 2), "targets", makes_int=True),
}


class UnknownError(Exception):
    """A dataset or a transform cannot be done a batch at a time. The message says why, for the report."""


class ImageArray:
    """One of those datasets, beneath any ``Subset``. It refers to the dataset's own memory."""

    def __init__(self, dataset: Any, layout: _Layout, subset_indices: list[Any]) -> None:
        attributes = vars(dataset)
        if any(hasattr(type(dataset), name) for name in ("data", layout.labels, "transform", "target_transform")):
            raise UnknownError("its class computes its attributes")
        if attributes.get("target_transform") is not None:
            raise UnknownError("it has a target_transform")
        self.transform = attributes.get("transform")
        self.pixels = _read_pixels(attributes.get("data"), layout)  # samples, bands, rows, columns
        self._labels = _read_labels(attributes.get(layout.labels))
        self._makes_int = layout.makes_int
        self._subset_indices = subset_indices

    @classmethod
    def of(cls, dataset: Any) -> "ImageArray | None":
        """Return None for a dataset of another kind. It raises `UnknownError` for an unusual one of these kinds."""
        subset_indices = []
        while type(dataset) is Subset:
            subset_indices.append(dataset.indices)
            dataset = dataset.dataset
        layout = _LAYOUTS.get(vision.name_of_dataset(dataset) or "")
        if layout is None:
            return None
        if not all(type(indices) in (list, tuple, range, np.ndarray, torch.Tensor) for indices in subset_indices):
            raise UnknownError("the indices of its Subset are of an unusual type")
        return cls(dataset, layout, subset_indices)

    def rows_of(self, keys: Any) -> Any:
        """Return the numbers of the samples in `pixels`. It raises for keys that are unusual or out of range."""
        rows = _as_rows(keys)
        for indices in self._subset_indices:
            if isinstance(indices, np.ndarray | torch.Tensor):
                rows = _as_rows(np.asarray(indices)[rows].tolist())
            else:
                rows = _as_rows(list(map(indices.__getitem__, rows.tolist())))
        if rows.min() < 0 or rows.max() >= len(self.pixels):
            raise IndexError
        return rows

    def labels_at(self, rows: Any) -> list[Any]:
        """Return the labels as ``__getitem__`` would."""
        if type(self._labels) is not list and self._makes_int:
            return list(np.asarray(self._labels)[rows].tolist())
        labels = list(map(self._labels.__getitem__, rows.tolist()))
        return list(map(int, labels)) if self._makes_int else labels


def _as_rows(keys: Any) -> Any:
    if not {int, np.int64}.issuperset(map(type, keys)):
        raise TypeError
    return np.frombuffer(array.array("q", keys), np.int64)


def _read_pixels(data: Any, layout: _Layout) -> Any:
    is_usual_type = type(data) is layout.pixels_type
    if is_usual_type and data.dtype in (np.uint8, torch.uint8) and data.ndim == len(layout.axes):
        pixels = np.asarray(data).transpose(layout.axes)
        if pixels.ndim == 3:
            pixels = pixels[:, None]
        elif pixels.shape[1] != 3:
            raise UnknownError("its images do not have three bands")
        if pixels.size and min(pixels.strides) >= 0:
            return pixels
    raise UnknownError("its data is not the usual array of bytes")


def _read_labels(labels: Any) -> Any:
    if type(labels) is list:
        return labels
    is_array = type(labels) is np.ndarray or (type(labels) is torch.Tensor and not labels.is_floating_point())
    if is_array and labels.ndim == 1 and np.asarray(labels).dtype.kind in "iu":
        return labels
    raise UnknownError("its labels are not a list or an array of integers")
