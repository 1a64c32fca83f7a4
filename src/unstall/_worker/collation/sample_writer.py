"""Writes single samples to shared memory, for the process that will collate their batch."""

import ctypes
import math
from collections.abc import Container
from typing import Any

import numpy as np
import torch

from unstall._inspect.copies import CopyCheck, NotCopyableError, has_identity
from unstall._transport.encoding import BatchWriter, EncodedBatch, Region, Span
from unstall._transport.messages import Rows
from unstall._worker.collation.stacking import MIN_ROW_BYTES, tensor_at


class SampleWriter(BatchWriter):
    """Encodes the samples of one `LoadSamples` task, which owns it.

    A large tensor that has the expected size goes straight to its row of the batch, so that it needs no stacking.
    """

    def __init__(
        self, region: Region, rows: Rows, held_by_dataset: Container[int], copy_check: CopyCheck | None
    ) -> None:
        """`held_by_dataset` has the ids of the dataset's objects. `copy_check` is None for the default collation."""
        super().__init__(region)
        self._rows = rows
        self._held_by_dataset = held_by_dataset
        self._copy_check = copy_check
        self._given_offset: int | None = None  # of the latest row that `row_at` has returned
        # These three describe the latest sample.
        self._row = 0
        self.row_sizes: list[int] = []  # in bytes, of each tensor that is large enough for a row
        self.bytes_in_rows = 0

    def pack_sample(self, sample: Any, position: int) -> EncodedBatch:
        """Encode the sample at a position in the task. It raises `NotCopyableError` if a copy of it will not do."""
        self._row = self._rows.first + position
        self.row_sizes = []
        self.bytes_in_rows = 0
        try:
            if self._copy_check is not None:
                return self.encode(self._copy_check.wrap(sample))
            return self.encode(sample)
        except MemoryError:
            raise
        except Exception as error:
            raise NotCopyableError from error

    def row_at(self, position: int, shape: tuple[int, ...]) -> torch.Tensor | None:
        """Return the float32 row of a sample's first large tensor, if that is expected to have this shape's size."""
        if not self._rows.columns:
            return None
        column_offset, size = self._rows.columns[0]
        if size != math.prod(shape) * torch.float32.itemsize:
            return None
        offset = column_offset + (self._rows.first + position) * size
        if offset != self._given_offset:
            self._region.mapping.populate(offset, offset + size)
            self._given_offset = offset
        return tensor_at(self._base + offset, shape, torch.float32)

    def place(self, address: int, size: int) -> Any:
        if address - self._base == self._given_offset:  # it has been written to its row already
            self.row_sizes.append(size)
            self.bytes_in_rows += size
        return super().place(address, size)

    def store(self, address: int, size: int) -> Span:
        """Copy a tensor's bytes to their row, if they are to have one, and otherwise to the task's region."""
        if size < MIN_ROW_BYTES:
            return super().store(address, size)
        column = len(self.row_sizes)
        self.row_sizes.append(size)
        if column >= len(self._rows.columns):
            return super().store(address, size)
        column_offset, expected_size = self._rows.columns[column]
        if size != expected_size:
            return super().store(address, size)
        offset = column_offset + self._row * size
        self._region.mapping.populate(offset, offset + size)
        ctypes.memmove(self._base + offset, address, size)
        self.bytes_in_rows += size
        return offset, size

    def reducer_override(self, value: Any) -> Any:
        if has_identity(value, self._held_by_dataset):
            raise NotCopyableError
        # ``forc`` is NumPy's flag for an array that is contiguous in either Fortran's order or C's.
        if self._copy_check is not None and type(value) is np.ndarray and not value.flags.forc:
            return _reduce_in_memory_order(value)
        return super().reducer_override(value)


def _reduce_in_memory_order(array: Any) -> Any:
    """Pickle an array so that its copy has its axes in the same order in memory.

    ``np.stack`` keeps the order of a transposed array, and the order decides which kernels a model runs.
    """
    axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    contiguous = np.ascontiguousarray(array.transpose(axes))
    original_axes = np.argsort(axes).tolist()
    return np.transpose, (contiguous, original_axes)
