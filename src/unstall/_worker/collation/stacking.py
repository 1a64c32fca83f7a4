"""How ``default_collate`` stacks tensors in a worker: straight into shared memory, or not at all."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from unstall._transport.encoding import Region
from unstall._transport.memory import view_of
from unstall._transport.pickling import CPU, is_plain

SMALLEST_ROW = 16 << 10  # smaller tensors are quicker to copy than to place


def bytes_at(address: int, size: int) -> np.ndarray[Any, np.dtype[np.uint8]]:
    return np.frombuffer(view_of(address, size), np.uint8)


def _tensor_at(address: int, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(view_of(address, math.prod(shape) * dtype.itemsize), dtype=dtype).view(shape)


def _without_wrapper(tensor: torch.Tensor) -> torch.Tensor:
    """torchvision's images, masks and boxes stack to plain tensors, unless the user has asked it for otherwise."""
    is_wrapped = type(tensor).__module__.startswith("torchvision.tv_tensors.")
    return tensor.as_subclass(torch.Tensor) if is_wrapped and type(tensor.new_empty(0)) is torch.Tensor else tensor


def as_rows(sample: Any) -> Any:
    """A sample that stacks to the same batch, with each tensor as it will lie there: plain and contiguous."""
    kind = type(sample)
    if kind is tuple or kind is list:
        return kind(map(as_rows, sample))
    if kind is dict:
        return {key: as_rows(value) for key, value in sample.items()}
    if issubclass(kind, torch.Tensor) and is_plain(tensor := _without_wrapper(sample)):
        return tensor.contiguous()
    return sample


class Stacker:
    """Has a region only while the stock collation runs: the user's code might keep a tensor that it was given."""

    def __init__(self) -> None:
        self._region: Region | None = None
        self._adopted: set[int] = set()

    def write_to(self, region: Region | None) -> None:
        self._region = region
        self._adopted.clear()

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if self._region is not None and size >= SMALLEST_ROW and (offset := self._region.allocate(size)) is not None:
            return _tensor_at(self._region.mapping.address + offset, shape, dtype)
        return torch.empty(shape, dtype=dtype, device=CPU)

    def stack(self, rows: Sequence[torch.Tensor]) -> torch.Tensor:
        first = _without_wrapper(rows[0])
        shape = (len(rows), *first.shape)
        # `out` has the first sample's dtype and is contiguous, as in torch's workers.
        if not is_plain(first):
            return torch.stack(tuple(rows), out=first.new_empty(shape))
        if self._lie_in_place(rows):
            self._adopted.add(first.data_ptr())
            return _tensor_at(first.data_ptr(), shape, first.dtype)
        return torch.stack(tuple(rows), out=self.allocate(shape, first.dtype))

    def _lie_in_place(self, rows: Sequence[torch.Tensor]) -> bool:
        first = rows[0]
        address, size = first.data_ptr(), first.nbytes
        if self._region is None or not 0 <= address - self._region.mapping.address < self._region.mapping.size:
            return False
        if address in self._adopted:  # two fields of a sample are one tensor, but the batch's must be two
            return False
        return all(
            type(row) is torch.Tensor
            and row.data_ptr() == address + place * size
            and row.dtype is first.dtype
            and row.shape == first.shape
            and row.is_contiguous()
            for place, row in enumerate(rows)
        )
