"""Batches of stock in-memory datasets, in one indexing operation for each field."""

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
Positions = np.ndarray[Any, np.dtype[np.int64]]
_INT64 = np.dtype(np.int64)


class Gatherer:
    """Gives what ``default_collate`` would make of the samples, without making them."""

    def __init__(self, subsets: list[Any], columns: Sequence[Any], as_list: bool) -> None:
        self._subsets, self._columns, self._as_list = subsets, columns, as_list

    @classmethod
    def of(cls, dataset: Any, collate_fn: Any) -> "Gatherer | None":
        """None unless the types are exactly the stock ones."""
        subsets = []
        while type(dataset) is Subset:
            subsets.append(dataset.indices)
            dataset = dataset.dataset
        as_list = type(dataset) is TensorDataset
        columns = dataset.tensors if as_list else (dataset,)
        for column in columns:
            if not _is_column(column):
                return None
        return cls(subsets, columns, as_list) if _torch.is_default_collation(collate_fn) else None

    def fits(self, most_bytes: int, most_sample_bytes: int) -> bool:
        total = 0
        for column in self._columns:
            total += column.nbytes
        if total > most_bytes:
            return False
        return total <= most_sample_bytes or total <= most_sample_bytes * self._columns[0].shape[0]

    def frozen(self) -> "Gatherer":
        """A copy that later edits do not reach, as they would not reach a forked worker."""
        return Gatherer(list(map(_freeze, self._subsets)), list(map(_freeze, self._columns)), self._as_list)

    def dataset(self) -> Any:
        """The same data as a dataset, for the batches that `fetch` declines."""
        dataset = TensorDataset.__new__(TensorDataset) if self._as_list else self._columns[0]
        if self._as_list:
            dataset.tensors = self._columns
        for indices in reversed(self._subsets):
            dataset = Subset(dataset, indices)
        return dataset

    def fetch(self, keys: Any, allocate: Allocate | None = None) -> Any | None:
        """The batch; or None for unusual keys, which loading one by one will serve or name in an error."""
        try:
            positions = _positions(keys)
            for indices in self._subsets:
                is_array = isinstance(indices, np.ndarray | torch.Tensor)
                positions = _positions(np.asarray(indices)[positions] if is_array else _pick(indices, positions))
            if not self._as_list:
                return _select(self._columns[0], positions, allocate)
            return [_select(column, positions, allocate) for column in self._columns]
        except (TypeError, LookupError, OverflowError, RuntimeError, ValueError):
            return None


def _positions(keys: Any) -> Positions:
    if type(keys) is np.ndarray and keys.dtype is _INT64 and keys.ndim == 1 and len(keys) and keys.flags.carray:
        return keys
    if type(keys[0]) is not int and not isinstance(keys[0], np.integer):
        raise TypeError
    return np.frombuffer(array.array("q", keys), _INT64)


def _pick(indices: Sequence[Any], positions: Positions) -> list[Any]:
    return list(map(indices.__getitem__, positions.tolist()))


def _freeze(values: Any) -> Any:
    """Shared tensors and memory maps stay live, as they do for a forked worker."""
    if isinstance(values, torch.Tensor):
        is_shared = values.untyped_storage().is_shared() or SharedMappings().hold(values)
        return values if is_shared else values.clone()
    if isinstance(values, np.ndarray):
        is_shared = values.base is not None and (sharing_of(values) is not None or SharedMappings().hold(values))
        return values if is_shared else values.copy()
    if type(values) is list and set(map(type, values)) == {int}:
        return np.fromiter(values, _INT64, len(values))
    return copy.copy(values)


def _is_column(column: Any) -> bool:
    # Stacking rows that are not contiguous can give another memory format than indexing does.
    if type(column) is torch.Tensor:
        is_dense = column.is_cpu and column.layout is torch.strided and not (column.is_nested or column.is_quantized)
        return is_dense and not column.requires_grad and column.ndim > 0 and column.is_contiguous()
    if type(column) is np.ndarray and column.ndim > 0 and column.flags.c_contiguous:
        return column.dtype.char in "?bBhilqefdFD" and column.dtype.isnative
    return False


def _select(column: Any, positions: Positions, allocate: Allocate | None) -> torch.Tensor:
    if type(column) is torch.Tensor:
        index = torch.from_numpy(positions)
        if allocate is None:
            return column.index_select(0, index)
        return torch.index_select(column, 0, index, out=allocate((len(positions), *column.shape[1:]), column.dtype))
    dtype = torch.from_numpy(np.empty(0, column.dtype)).dtype
    shape = (len(positions), *column.shape[1:])
    out = torch.empty(shape, dtype=dtype, device="cpu") if allocate is None else allocate(shape, dtype)
    if positions.min() < 0 or positions.max() >= len(column):
        raise IndexError
    np.take(column, positions, axis=0, out=out.numpy(), mode="clip")  # the default mode goes through a buffer
    return out
