"""``default_collate`` for samples made of plain containers, without the tensors that would only be pickled again.

With small samples, making and pickling the batch's tensors takes longer than loading does. So each field is written
straight to shared memory, and the batch holds a `PlacedTensor` for it, which arrives in the main process as the tensor.
"""

import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from unstall._transport.arena import MIN_LENT_BYTES
from unstall._transport.encoding import PlacedTensor, Region
from unstall._transport.memory import view_of
from unstall._transport.pickling import is_plain
from unstall._worker.collation.stacking import MIN_ROW_BYTES, lie_in_place


class _NumberFormat(NamedTuple):
    """How a field of Python's numbers is written, given the type of the first."""

    struct_code: str
    dtype: torch.dtype
    accepted_types: set[type]  # of the others


_NUMBER_FORMATS = {
    int: _NumberFormat("q", torch.int64, {int, bool}),
    float: _NumberFormat("d", torch.float64, {float, int}),
}
_NUMBER_BYTES = 8  # in either format
_TORCH_DTYPES = {np.dtype(code): torch.from_numpy(np.empty(0, code)).dtype for code in "?bBhiqefd"}
_MAX_CACHED_VIEWS = 4096


class UnusualSamplesError(Exception):
    """These samples must be left to the default collation itself."""


class FieldWriter:
    """Collates a batch one field at a time, into shared memory. A worker owns one for as long as it runs."""

    def __init__(self, fallback: Callable[[Any], Any]) -> None:
        """`fallback` collates a field that cannot be written directly."""
        self._fallback = fallback
        # The fields of tensors that have been written for this batch, by the id of their first tensor.
        self._written: dict[int, tuple[Sequence[Any], PlacedTensor]] = {}
        # The tensor to stack into, by address, count, shape and dtype. Slots are recycled, so the same fields come to
        # the same addresses again and again.
        self._views: dict[tuple[int, int, torch.Size, torch.dtype], tuple[torch.Tensor, PlacedTensor]] = {}

    def write(self, samples: Sequence[Any], region: Region) -> Any:
        """Return the batch, ready to be encoded. If it raises anything, give the samples to the default collation."""
        try:
            return self._collate(samples, region)
        finally:
            self._written.clear()

    def _collate(self, values: Sequence[Any], region: Region) -> Any:
        first = values[0]
        kind = type(first)
        if kind is torch.Tensor:
            return self._write_tensors(values, first, region)
        if kind is dict:
            return {key: self._collate([value[key] for value in values], region) for key in first}
        if kind is tuple or kind is list:
            if set(map(type, values)) != {kind}:
                raise UnusualSamplesError
            return [self._collate(field, region) for field in zip(*values, strict=True)]
        if kind is np.ndarray and first.ndim and first.dtype in _TORCH_DTYPES:
            return self._write_arrays(values, first, region)

        number_format = _NUMBER_FORMATS.get(kind)
        if number_format is None or not number_format.accepted_types.issuperset(map(type, values)):
            return self._fallback(values)
        count = len(values)
        size = count * _NUMBER_BYTES
        address = _allocate(region, size)
        if address is None:
            return self._fallback(values)
        struct.pack_into(f"{count}{number_format.struct_code}", view_of(address, size), 0, *values)
        return PlacedTensor(address, (count,), number_format.dtype)

    def _write_tensors(self, rows: Sequence[Any], first: torch.Tensor, region: Region) -> Any:
        # Labels are often the inputs themselves, and then their bytes are written once. The main process copies a
        # small field out, and so still gets two tensors.
        written = self._written.get(id(first))
        if written is not None:
            written_rows, placed = written
            if placed.size < MIN_LENT_BYTES and all(map(operator.is_, rows, written_rows)):
                return placed.copy()

        count = len(rows)
        shape = first.shape
        dtype = first.dtype
        if not is_plain(first):
            return self._fallback(rows)
        size = count * first.nbytes
        if size >= MIN_ROW_BYTES and lie_in_place(rows, region):
            return PlacedTensor(first.data_ptr(), (count, *shape), dtype)
        address = _allocate(region, size)
        if address is None:
            return self._fallback(rows)

        view_key = address, count, shape, dtype
        view = self._views.get(view_key)
        if view is None:
            if len(self._views) >= _MAX_CACHED_VIEWS:
                self._views.clear()
            out = torch.frombuffer(view_of(address, size), dtype=dtype).view(count, *shape)
            view = out, PlacedTensor(address, (count, *shape), dtype)
            self._views[view_key] = view
        out, placed = view
        if torch.stack(rows, out=out) is not out:  # type: ignore[arg-type]
            raise UnusualSamplesError
        self._written[id(first)] = rows, placed
        return placed

    def _write_arrays(self, rows: Sequence[Any], first: Any, region: Region) -> Any:
        shape = (len(rows), *first.shape)
        dtype = first.dtype
        is_uniform = all(type(row) is np.ndarray and row.dtype == dtype and row.shape == first.shape for row in rows)
        if not is_uniform:
            return self._fallback(rows)
        if min(min(row.strides) for row in rows) < 0:  # torch refuses arrays with negative strides, and so must this
            return self._fallback(rows)
        size = math.prod(shape) * dtype.itemsize
        address = _allocate(region, size)
        if address is None:
            return self._fallback(rows)
        out = np.frombuffer(view_of(address, size), dtype).reshape(-1, *shape[2:])
        np.concatenate(rows, out=out)
        return PlacedTensor(address, shape, _TORCH_DTYPES[dtype])


def _allocate(region: Region, size: int) -> int | None:
    """Return the address of `size` bytes in the region. It is None if there is no room, or if `size` is 0."""
    if not size:
        return None
    offset = region.allocate(size)
    if offset is None:
        return None
    return region.mapping.address + offset
