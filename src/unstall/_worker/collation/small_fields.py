"""``default_collate`` for samples made of plain containers, without the tensors that would only be pickled again.

With small samples, making and pickling the batch's tensors takes longer than loading does. So each field is written
straight to shared memory, and the batch holds a `Placed` for it, which arrives in the trainer as the tensor.
"""

import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from unstall._transport.arena import SMALLEST_LOAN
from unstall._transport.encoding import Placed, Region
from unstall._transport.memory import view_of
from unstall._transport.pickling import is_plain

_MOST_VIEWS = 4096
_NUMBERS = {int: ("q", torch.int64, {int, bool}), float: ("d", torch.float64, {float, int})}
_FROM_NUMPY = {np.dtype(code): torch.from_numpy(np.empty(0, code)).dtype for code in "?bBhiqefd"}


class UnusualError(Exception):
    """These samples are for the stock collation itself."""


class FieldWriter:
    def __init__(self, otherwise: Callable[[Any], Any]) -> None:
        """`otherwise` collates a field of any other type."""
        self._otherwise = otherwise
        self._written: dict[int, tuple[Sequence[Any], Placed]] = {}  # the fields of this batch, by their first tensor
        # Slots are recycled, so the same fields come to the same addresses again and again.
        self._views: dict[tuple[int, int, torch.Size, torch.dtype], tuple[torch.Tensor, Placed]] = {}

    def write(self, samples: Sequence[Any], region: Region) -> Any:
        try:
            return self._collate(samples, region)
        finally:
            self._written.clear()

    def _collate(self, samples: Sequence[Any], region: Region) -> Any:
        first = samples[0]
        kind = type(first)
        if kind is torch.Tensor:
            return self._tensors(samples, first, region)
        if kind is dict:
            return {key: self._collate([sample[key] for sample in samples], region) for key in first}
        if kind is tuple or kind is list:
            if set(map(type, samples)) != {kind}:
                raise UnusualError
            return [self._collate(field, region) for field in zip(*samples, strict=True)]
        if kind in _NUMBERS:
            code, dtype, alike = _NUMBERS[kind]
            if alike.issuperset(map(type, samples)) and (address := _take(region, 8 * len(samples))):
                struct.pack_into(f"{len(samples)}{code}", view_of(address, 8 * len(samples)), 0, *samples)
                return Placed(address, (len(samples),), dtype)
        elif kind is np.ndarray and first.ndim and first.dtype in _FROM_NUMPY:
            return self._arrays(samples, first, region)
        return self._otherwise(samples)

    def _tensors(self, rows: Sequence[Any], first: torch.Tensor, region: Region) -> Any:
        # Labels are often the inputs themselves. The trainer copies a small field out, and so still gets two tensors.
        twin = self._written.get(id(first))
        if twin is not None and twin[1].size < SMALLEST_LOAN and all(map(operator.is_, rows, twin[0])):
            return twin[1].again()
        count, shape, dtype = len(rows), first.shape, first.dtype
        if not (is_plain(first) and (address := _take(region, count * first.nbytes))):
            return self._otherwise(rows)
        view = self._views.get(key := (address, count, shape, dtype))
        if view is None:
            if len(self._views) >= _MOST_VIEWS:
                self._views.clear()
            out = torch.frombuffer(view_of(address, count * first.nbytes), dtype=dtype).view(count, *shape)
            view = self._views[key] = out, Placed(address, (count, *shape), dtype)
        if torch.stack(rows, out=view[0]) is not view[0]:  # type: ignore[arg-type]
            raise UnusualError
        self._written[id(first)] = rows, view[1]
        return view[1]

    def _arrays(self, rows: Sequence[Any], first: Any, region: Region) -> Any:
        shape, dtype = (len(rows), *first.shape), first.dtype
        size = math.prod(shape) * dtype.itemsize
        # torch refuses arrays with negative strides, and so must this.
        is_uniform = all(type(row) is np.ndarray and row.dtype == dtype and row.shape == first.shape for row in rows)
        if not (is_uniform and min(min(row.strides) for row in rows) >= 0 and (address := _take(region, size))):
            return self._otherwise(rows)
        np.concatenate(rows, out=np.frombuffer(view_of(address, size), dtype).reshape(-1, *shape[2:]))
        return Placed(address, shape, _FROM_NUMPY[dtype])


def _take(region: Region, size: int) -> int | None:
    offset = region.allocate(size) if size else None
    return None if offset is None else region.mapping.address + offset
