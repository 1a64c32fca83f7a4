"""How ``default_collate`` stacks tensors here: straight into shared memory, or not at all if they lie there in rows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from unstall._transport.encoding import Region
from unstall._transport.memory import view_of
from unstall._transport.pickling import CPU, is_plain

MIN_ROW_BYTES = 16 << 10  # smaller tensors are quicker to copy than to place


def bytes_at(address: int, size: int) -> np.ndarray[Any, np.dtype[np.uint8]]:
    """Return an array over some memory. It does not keep that memory mapped."""
    return np.frombuffer(view_of(address, size), np.uint8)


def as_rows(sample: Any) -> Any:
    """Return a sample that stacks to the same batch, with each tensor as it will lie there: plain and contiguous."""
    kind = type(sample)
    if kind is tuple or kind is list:
        return kind(map(as_rows, sample))
    if kind is dict:
        return {key: as_rows(value) for key, value in sample.items()}
    if issubclass(kind, torch.Tensor):
        tensor = without_wrapper(sample)
        if is_plain(tensor):
            return tensor.contiguous()
    return sample


class Stacker:
    """Does the stacking of ``default_collate``, into a region of shared memory while it has one.

    A worker owns one for as long as it runs, and gives it a region only while the default collation or a fast fetcher
    makes a batch. The user's code might keep a tensor that it was given, and the region is used again. The main process
    makes one without a region for each batch that it collates.
    """

    def __init__(self, region: Region | None = None) -> None:
        self._region = region
        self._stacked_in_place: set[int] = set()  # the addresses of this batch's fields that needed no copy

    def write_to(self, region: Region | None) -> None:
        """Begin a batch in this region. With None, later tensors go to private memory."""
        self._region = region
        self._stacked_in_place.clear()

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Return an uninitialised tensor. It lies in the region if it is large and there is room."""
        size = math.prod(shape) * dtype.itemsize
        if self._region is not None and size >= MIN_ROW_BYTES:
            offset = self._region.allocate(size)
            if offset is not None:
                return tensor_at(self._region.mapping.address + offset, shape, dtype)
        return torch.empty(shape, dtype=dtype, device=CPU)

    def stack(self, rows: Sequence[torch.Tensor]) -> torch.Tensor:
        """Stack one field of a batch. The result has the first row's dtype and is contiguous, as in torch's workers."""
        first = without_wrapper(rows[0])
        shape = (len(rows), *first.shape)
        if not is_plain(first):
            return torch.stack(tuple(rows), out=first.new_empty(shape))
        # Two fields of a sample may be one tensor, but the batch's must be two.
        is_new = first.data_ptr() not in self._stacked_in_place
        if is_new and self._region is not None and lie_in_place(rows, self._region):
            self._stacked_in_place.add(first.data_ptr())
            return tensor_at(first.data_ptr(), shape, first.dtype)
        return torch.stack(tuple(rows), out=self.allocate(shape, first.dtype))


class BatchRows:
    """The float32 rows of one field of a batch, for samples that are written there one by one. A task owns it."""

    def __init__(self, region: Region, count: int) -> None:
        self._region = region
        self._count = count
        self._shape: tuple[int, ...] | None = None
        self._rows: Sequence[torch.Tensor] = ()

    def row_at(self, position: int, shape: tuple[int, ...]) -> torch.Tensor | None:
        """Return None if the shape is small or not that of the first row, or if the region has no room."""
        if self._shape is None:
            self._shape = shape
            row_bytes = math.prod(shape) * torch.float32.itemsize
            offset = self._region.allocate(self._count * row_bytes) if row_bytes >= MIN_ROW_BYTES else None
            if offset is not None:
                address = self._region.mapping.address + offset
                self._rows = [tensor_at(address + row * row_bytes, shape, torch.float32) for row in range(self._count)]
        if shape != self._shape or position >= len(self._rows):
            return None
        return self._rows[position]


def lie_in_place(rows: Sequence[torch.Tensor], region: Region) -> bool:
    """Whether the rows lie one after another in the region's block, just as their stack would."""
    first = rows[0]
    address = first.data_ptr()
    if not 0 <= address - region.mapping.address < region.mapping.size:
        return False
    row_bytes = first.nbytes
    return all(
        type(row) is torch.Tensor
        and row.data_ptr() == address + position * row_bytes
        and row.dtype is first.dtype
        and row.shape == first.shape
        and row.is_contiguous()
        for position, row in enumerate(rows)
    )


def tensor_at(address: int, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    return torch.frombuffer(view_of(address, size), dtype=dtype).view(shape)


def without_wrapper(tensor: torch.Tensor) -> torch.Tensor:
    """Return torchvision's images, masks and boxes as the plain tensors that they stack to.

    They stay as they are if the user has asked torchvision to keep their types.
    """
    is_wrapped = type(tensor).__module__.startswith("torchvision.tv_tensors.")
    if is_wrapped and type(tensor.new_empty(0)) is torch.Tensor:
        return tensor.as_subclass(torch.Tensor)
    return tensor
