"""Batches of stock in-memory datasets, in one indexing operation for each field."""

import array
import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from unstall import _torch
from unstall._transport.pickling import is_plain

Allocate = Callable[[Sequence[int], torch.dtype], torch.Tensor]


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
        if collate_fn is default_collate and all(map(_is_column, columns)) and _torch.collation_is_stock():
            return cls(subsets, columns, as_list)
        return None

    def sizes(self) -> tuple[int, int]:
        """The bytes of one sample, and of the whole dataset."""
        sample = total = 0
        for column in self._columns:
            total += column.nbytes
            sample += column.nbytes // (column.shape[0] or 1)
        return sample, total

    def frozen(self) -> "Gatherer":
        """A copy that later edits do not reach, as they would not reach a forked worker. Shared tensors stay live."""
        columns = [
            column.copy() if type(column) is np.ndarray else column if column.is_shared() else column.clone()
            for column in self._columns
        ]
        subsets = [indices.clone() if torch.is_tensor(indices) else copy.copy(indices) for indices in self._subsets]
        return Gatherer(subsets, columns, self._as_list)

    def dataset(self) -> Any:
        """The same data as a dataset, for the batches that `gather` declines."""
        dataset = TensorDataset.__new__(TensorDataset) if self._as_list else self._columns[0]
        if self._as_list:
            dataset.tensors = self._columns
        for indices in reversed(self._subsets):
            dataset = Subset(dataset, indices)
        return dataset

    def gather(self, keys: Any, allocate: Allocate | None = None) -> Any | None:
        """The batch; or None for unusual keys, which loading one by one will serve or name in an error."""
        try:
            if type(keys[0]) is not int and not isinstance(keys[0], np.integer):
                return None
            for indices in self._subsets:
                if isinstance(indices, torch.Tensor | np.ndarray):
                    keys = indices[list(keys)].tolist()
                else:
                    keys = [indices[key] for key in keys]
                if type(keys[0]) is bool:
                    return None
            index = torch.frombuffer(array.array("q", keys), dtype=torch.int64)
            fields = [_select(column, index, allocate) for column in self._columns]
        except (TypeError, LookupError, OverflowError, RuntimeError, ValueError):
            return None
        return fields if self._as_list else fields[0]


def _is_column(column: Any) -> bool:
    # Stacking rows that are not contiguous can give another memory format than indexing does.
    if type(column) is torch.Tensor:
        return is_plain(column) and column.ndim > 0 and column.is_contiguous()
    if type(column) is np.ndarray and column.ndim > 0 and column.flags.c_contiguous:
        return column.dtype.char in "?bBhilqefdFD" and column.dtype.isnative
    return False


def _select(column: Any, index: torch.Tensor, allocate: Allocate | None) -> torch.Tensor:
    if type(column) is torch.Tensor:
        if allocate is None:
            return column.index_select(0, index)
        return torch.index_select(column, 0, index, out=allocate((len(index), *column.shape[1:]), column.dtype))
    dtype = torch.from_numpy(np.empty(0, column.dtype)).dtype
    shape = (len(index), *column.shape[1:])
    out = torch.empty(shape, dtype=dtype, device="cpu") if allocate is None else allocate(shape, dtype)
    positions = index.numpy()
    if positions.min() < 0 or positions.max() >= len(column):
        raise IndexError
    np.take(column, positions, axis=0, out=out.numpy(), mode="clip")  # the default mode goes through a buffer
    return out
