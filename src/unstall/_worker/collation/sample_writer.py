"""Writes single samples for another worker to collate."""

import ctypes
from collections.abc import Container
from typing import Any

import numpy as np

from unstall._inspect.copies import CopyCheck, NotCopyableError, has_identity
from unstall._transport.encoding import BatchWriter, EncodedBatch, Region, Span
from unstall._transport.messages import Rows
from unstall._worker.collation.stacking import SMALLEST_ROW


class SampleWriter(BatchWriter):
    """Puts a sample's large tensors in their rows of the batch, where they have the expected size."""

    def __init__(self, region: Region, rows: Rows, held_by_dataset: Container[int], check: CopyCheck | None) -> None:
        """`check` is None for the default collation."""
        super().__init__(region)
        self._rows, self._held_by_dataset, self._check = rows, held_by_dataset, check
        self._row = 0
        self.row_sizes: list[int] = []  # of the latest sample
        self.bytes_in_rows = 0

    def pack_sample(self, sample: Any, place: int) -> EncodedBatch:
        self._row, self.row_sizes, self.bytes_in_rows = self._rows.first + place, [], 0
        try:
            return self.pack(sample if self._check is None else self._check.wrap(sample))
        except MemoryError:
            raise
        except Exception as error:
            raise NotCopyableError from error

    def store(self, address: int, size: int) -> Span:
        if size >= SMALLEST_ROW:
            column = len(self.row_sizes)
            self.row_sizes.append(size)
            if column < len(self._rows.columns) and self._rows.columns[column][1] == size:
                offset = self._rows.columns[column][0] + self._row * size
                self._region.mapping.populate(offset, offset + size)
                ctypes.memmove(self._base + offset, address, size)
                self.bytes_in_rows += size
                return offset, size
        return super().store(address, size)

    def reducer_override(self, value: Any) -> Any:
        if has_identity(value, self._held_by_dataset):
            raise NotCopyableError
        if self._check is not None and type(value) is np.ndarray and not value.flags.forc:
            return _in_memory_order(value)
        return super().reducer_override(value)


def _in_memory_order(array: Any) -> Any:
    """``np.stack`` keeps the order of a transposed array, and the order decides which kernels a model runs."""
    axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    return np.transpose, (np.ascontiguousarray(array.transpose(axes)), np.argsort(axes).tolist())
