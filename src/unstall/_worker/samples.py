"""Writes single samples for another worker to collate."""

import ctypes
import enum
import sys
import types
from collections.abc import Container
from typing import Any

import numpy as np
import torch

from unstall._protocol.messages import Rows
from unstall._transport.parcel import Packer, Parcel, Region, Span
from unstall._worker.stacking import SMALLEST_ROW

_SAME_AS_A_COPY = (
    torch.Tensor,
    torch.TypedStorage,
    torch.UntypedStorage,
    np.ndarray,
    np.generic,
    np.dtype,
    tuple,
    enum.Enum,
    type,
    types.FunctionType,
)


class UnshippableError(Exception):
    """``collate_fn`` could tell a copy of this sample from the sample."""


class SamplePacker(Packer):
    """Puts a sample's large tensors in their rows of the batch, where they have the expected size."""

    def __init__(self, region: Region, rows: Rows, held_by_dataset: Container[int]) -> None:
        super().__init__(region)
        self._rows, self._held_by_dataset = rows, held_by_dataset
        self._row = 0
        self.row_sizes: list[int] = []  # of the latest sample
        self.bytes_in_rows = 0

    def pack_sample(self, sample: Any, place: int) -> Parcel:
        self._row, self.row_sizes, self.bytes_in_rows = self._rows.first + place, [], 0
        try:
            return self.pack(sample)
        except MemoryError:
            raise
        except Exception as error:
            raise UnshippableError from error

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
        if not isinstance(value, _SAME_AS_A_COPY) and _has_identity(value, self._held_by_dataset):
            raise UnshippableError
        return super().reducer_override(value)


def _has_identity(value: Any, held_by_dataset: Container[int]) -> bool:
    kind = type(value)
    if isinstance(value, getattr(sys.modules.get("PIL.ImageFile"), "ImageFile", ())):  # a copy has no file name
        return True
    if kind.__eq__ is not object.__eq__ or isinstance(value, torch.dtype | torch.layout):  # type: ignore[comparison-overlap]
        return False
    is_marker = kind is object or getattr(value, "__dict__", None) == {}
    return is_marker or id(value) in held_by_dataset
