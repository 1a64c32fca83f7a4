"""A nested value as it lies in a block: a small pickle, and the places of its tensors' bytes."""

import ctypes
import io
import math
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from unstall._transport.memory import Mapping, round_up, view_of
from unstall._transport.pickling import ByteSource, Pickler, rebuild_tensor

ALIGNMENT = 64  # as torch's allocator: some kernels round differently on unaligned data
_LONGEST_INLINE = 1024  # longer pickles go in the block too, to keep the workers' messages small
_NEXT_SPAN = pickle.PickleBuffer(bytearray())

# An offset and a size in the block; or the bytes themselves, when the block had no room.
Span = tuple[int, int] | bytes


class EncodedBatch(NamedTuple):
    stream: Span
    spans: list[Span]

    def open(self, address: int, fetch: Callable[[int, int], ByteSource]) -> Any:
        """The value, from the block mapped at `address`. `fetch` decides what is copied and what is lent."""
        stream = self.stream
        data = stream if isinstance(stream, bytes) else view_of(address + stream[0], stream[1])
        return pickle.loads(data, buffers=[span if isinstance(span, bytes) else fetch(*span) for span in self.spans])


class Region:
    """The part of a block that one task may write, filled from the front."""

    def __init__(self, mapping: Mapping, start: int, stop: int) -> None:
        self.mapping = mapping
        self._next, self._stop = start, stop

    def allocate(self, size: int) -> int | None:
        """An offset in the block, or None if there is no room."""
        offset = self._next
        if offset + size > self._stop:
            return None
        self._next = offset + round_up(size, ALIGNMENT)
        self.mapping.prepare(offset, offset + size)
        return offset


class Placed:
    """Stands for a contiguous tensor whose bytes lie in the block already."""

    __slots__ = ("address", "layout", "size")

    def __init__(self, address: int, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.address, self.size = address, math.prod(shape) * dtype.itemsize
        self.layout = str(dtype), shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))

    def again(self) -> "Placed":
        """Another tensor from the same bytes. Pickle would make one tensor of one object."""
        twin = Placed.__new__(Placed)
        twin.address, twin.size, twin.layout = self.address, self.size, self.layout
        return twin


class BatchWriter(Pickler):
    """Writes parcels to a region. Bytes that already lie in its block stay where they are."""

    def __init__(self, region: Region) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, 5, buffer_callback=lambda buffer: buffer is not _NEXT_SPAN)
        self._region = region
        self._base, self._size = region.mapping.address, region.mapping.size
        self._spans: list[Span] = []
        self.packed_bytes = 0  # of the latest parcel

    def pack(self, value: Any) -> EncodedBatch:
        self._spans, self.packed_bytes = [], 0
        self._file.seek(0)
        self._file.truncate()
        try:
            self.dump(value)
        finally:
            self.clear_memo()
        stream = self._file.getvalue()
        self.packed_bytes += len(stream)
        return EncodedBatch(stream if len(stream) <= _LONGEST_INLINE else self._write(stream, len(stream)), self._spans)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Placed:
            return rebuild_tensor, (self.place(value.address, value.size), *value.layout)
        return NotImplemented if value is rebuild_tensor else super().reducer_override(value)

    def place(self, address: int, size: int) -> Any:
        offset = address - self._base
        self._spans.append((offset, size) if 0 <= offset < self._size else self.store(address, size))
        self.packed_bytes += round_up(size, ALIGNMENT)
        return _NEXT_SPAN

    def store(self, address: int, size: int) -> Span:
        return self._write(address, size)

    def _write(self, source: int | bytes, size: int) -> Span:
        offset = self._region.allocate(size)
        if offset is None:
            return source if isinstance(source, bytes) else bytes(view_of(source, size))
        ctypes.memmove(self._base + offset, source, size)
        return offset, size
