"""Makes batches of a tensor, an array or a ``TensorDataset`` with one indexing operation for each field."""

import array
import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from unstall import _torch
from unstall._inspect.kinds import sharing_of
from unstall._inspect.mappings import SharedMappings

Allocate = Callable[[Sequence[int], torch.dtype], torch.Tensor]
_Rows = np.ndarray[Any, np.dtype[np.int64]]  # row numbers

_INT64 = np.dtype(np.int64)
_GATHERED_DTYPE_CODES = "?bBhilqefdFD"  # NumPy's booleans, signed integers, bytes, floats and complex numbers


class Gatherer:
    """A `FastFetcher` that gives what ``default_collate`` would make of the samples, without making the samples.

    A column is a tensor or an array that has a row for each sample. The gatherer refers to the dataset's own columns,
    unless it was made by `frozen`.
    """

    def __init__(self, subset_indices: list[Any], columns: Sequence[Any], is_tensor_dataset: bool) -> None:
        """`subset_indices` has the indices of each ``Subset`` around the data, the outermost first."""
        self._subset_indices = subset_indices
        self._columns = columns
        self._is_tensor_dataset = is_tensor_dataset

    @classmethod
    def of(cls, dataset: Any, collate_fn: Any) -> "Gatherer | None":
        """Return None unless the collation is the default, and the dataset's types are exactly torch's or NumPy's."""
        subset_indices = []
        while type(dataset) is Subset:
            subset_indices.append(dataset.indices)
            dataset = dataset.dataset
        is_tensor_dataset = type(dataset) is TensorDataset
        columns = dataset.tensors if is_tensor_dataset else (dataset,)
        for column in columns:
            if not _can_gather(column):
                return None
        if not _torch.is_default_collation(collate_fn):
            return None
        return cls(subset_indices, columns, is_tensor_dataset)

    def fits(self, max_bytes: int, max_sample_bytes: int) -> bool:
        total_bytes = 0
        for column in self._columns:
            total_bytes += column.nbytes
        if total_bytes > max_bytes:
            return False
        if total_bytes <= max_sample_bytes:
            return True
        row_count: int = self._columns[0].shape[0]
        return total_bytes <= max_sample_bytes * row_count

    def frozen(self) -> "Gatherer":
        subset_indices = list(map(_freeze, self._subset_indices))
        columns = list(map(_freeze, self._columns))
        return Gatherer(subset_indices, columns, self._is_tensor_dataset)

    def dataset(self) -> Any:
        dataset: Any
        if self._is_tensor_dataset:
            dataset = TensorDataset.__new__(TensorDataset)  # the constructor would refuse columns of unequal lengths
            dataset.tensors = self._columns
        else:
            dataset = self._columns[0]
        for indices in reversed(self._subset_indices):
            dataset = Subset(dataset, indices)
        return dataset

    def fetch(self, keys: Any, allocate: Allocate | None = None) -> Any | None:
        """Return the batch. It declines unusual keys, which loading one by one will serve or name in an error."""
        try:
            rows = _as_rows(keys)
            for indices in self._subset_indices:
                if isinstance(indices, np.ndarray | torch.Tensor):
                    rows = _as_rows(np.asarray(indices)[rows])
                else:
                    rows = _as_rows(list(map(indices.__getitem__, rows.tolist())))
            if self._is_tensor_dataset:
                return [_select(column, rows, allocate) for column in self._columns]
            return _select(self._columns[0], rows, allocate)
        except (TypeError, LookupError, OverflowError, RuntimeError, ValueError):
            return None


def _as_rows(keys: Any) -> _Rows:
    """Return integer keys as an array that torch can wrap. It raises for any other keys, and if there are none."""
    if type(keys) is np.ndarray:
        is_int64_vector = keys.dtype is _INT64 and keys.ndim == 1
        if is_int64_vector and len(keys) and keys.flags.carray:
            return keys
    if type(keys[0]) is not int and not isinstance(keys[0], np.integer):
        raise TypeError
    return np.frombuffer(array.array("q", keys), _INT64)


def _freeze(values: Any) -> Any:
    """Copy a column or a subset's indices. Shared tensors and memory maps stay live, as they do for a forked worker."""
    if isinstance(values, torch.Tensor):
        is_shared = values.untyped_storage().is_shared() or SharedMappings().hold(values)
        if is_shared:
            return values
        return values.clone()
    if isinstance(values, np.ndarray):
        is_view = values.base is not None
        if is_view and (sharing_of(values) is not None or SharedMappings().hold(values)):
            return values
        return values.copy()
    if type(values) is list and set(map(type, values)) == {int}:
        return np.fromiter(values, _INT64, len(values))
    return copy.copy(values)


def _can_gather(column: Any) -> bool:
    """Whether indexing this gives exactly the tensor that stacking its rows would."""
    # Stacking rows that are not contiguous can give another memory format than indexing does.
    if type(column) is torch.Tensor:
        is_dense = column.is_cpu and column.layout is torch.strided and not (column.is_nested or column.is_quantized)
        return is_dense and not column.requires_grad and column.ndim > 0 and column.is_contiguous()
    if type(column) is np.ndarray and column.ndim > 0 and column.flags.c_contiguous:
        return column.dtype.char in _GATHERED_DTYPE_CODES and column.dtype.isnative
    return False


def _select(column: Any, rows: _Rows, allocate: Allocate | None) -> torch.Tensor:
    """Copy some rows of a column into a new tensor. It raises for a row number that is negative or too large."""
    if type(column) is torch.Tensor:
        index = torch.from_numpy(rows)
        if allocate is None:
            return column.index_select(0, index)
        out = allocate((len(rows), *column.shape[1:]), column.dtype)
        return torch.index_select(column, 0, index, out=out)
    dtype = torch.from_numpy(np.empty(0, column.dtype)).dtype
    shape = (len(rows), *column.shape[1:])
    out = torch.empty(shape, dtype=dtype, device="cpu") if allocate is None else allocate(shape, dtype)
    if rows.min() < 0 or rows.max() >= len(column):
        raise IndexError
    np.take(column, rows, axis=0, out=out.numpy(), mode="clip")  # the default mode goes through a buffer
    return out
