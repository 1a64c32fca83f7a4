"""How a batch or a sample lies in a block of shared memory: a small pickle, and the offsets of its tensors' bytes.

The pickle treats each tensor's bytes as an out-of-band buffer of protocol 5, so the reader can choose to copy them or
to use them where they lie.
"""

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
_MAX_INLINE_PICKLE = 1024  # longer pickles go in the block too, to keep the workers' messages small
# Stands in the pickle for a tensor's bytes. The unpickler replaces it with the next of the buffers that it was given.
_NEXT_SPAN = pickle.PickleBuffer(bytearray())

# An offset and a size in the block; or the bytes themselves, which then travel in the message.
Span = tuple[int, int] | bytes


class EncodedBatch(NamedTuple):
    """A batch or a single sample, as a worker's reply names it. It is valid for as long as its slot lives."""

    pickled: Span  # the pickle
    spans: list[Span]  # the bytes of each tensor and array, in the order in which the pickle asks for them

    def decode(self, address: int, get_bytes: Callable[[int, int], ByteSource]) -> Any:
        """Rebuild the value from the block that is mapped at `address`.

        `get_bytes` takes the offset and the size of each tensor, and decides whether it is copied or lent.
        """
        if isinstance(self.pickled, bytes):
            pickled: bytes | memoryview = self.pickled
        else:
            offset, size = self.pickled
            pickled = view_of(address + offset, size)
        buffers = [span if isinstance(span, bytes) else get_bytes(*span) for span in self.spans]
        return pickle.loads(pickled, buffers=buffers)


class Region:
    """The part of a block that one task may write, filled from the front. A worker makes one for each task."""

    def __init__(self, mapping: Mapping, start: int, stop: int) -> None:
        self.mapping = mapping
        self._next = start
        self._stop = stop

    def allocate(self, size: int) -> int | None:
        """Reserve `size` bytes. Returns their offset in the block, or None if there is no room."""
        offset = self._next
        if offset + size > self._stop:
            return None
        self._next = offset + round_up(size, ALIGNMENT)
        self.mapping.prepare(offset, offset + size)
        return offset


class PlacedTensor:
    """Stands in a batch for a contiguous tensor whose bytes lie in the block already.

    `BatchWriter` encodes it as that tensor, which spares the worker the making of a real one.
    """

    __slots__ = ("address", "layout", "size")  # there is one for each field of each batch

    def __init__(self, address: int, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.address = address
        self.size = math.prod(shape) * dtype.itemsize
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        self.layout = (str(dtype), shape, strides)  # the remaining arguments of `rebuild_tensor`

    def copy(self) -> "PlacedTensor":
        """A copy that stands for a second tensor with the same bytes. Pickle makes only one tensor of one object."""
        duplicate = PlacedTensor.__new__(PlacedTensor)  # the constructor would work out the layout again
        duplicate.address = self.address
        duplicate.size = self.size
        duplicate.layout = self.layout
        return duplicate


class BatchWriter(Pickler):
    """Encodes batches into a region. A worker makes one for each task.

    Bytes that already lie in the region's block stay where they are. Those that do not fit travel in the message.
    """

    def __init__(self, region: Region) -> None:
        self._file = io.BytesIO()
        # A true result from the callback keeps a buffer in the pickle, so those of the user's own objects stay there.
        super().__init__(self._file, 5, buffer_callback=lambda buffer: buffer is not _NEXT_SPAN)
        self._region = region
        self._base = region.mapping.address
        self._block_size = region.mapping.size
        self._spans: list[Span] = []
        self.encoded_bytes = 0  # the room that the latest value needs, whether or not it fitted

    def encode(self, value: Any) -> EncodedBatch:
        """Encode one batch or sample."""
        self._spans = []
        self.encoded_bytes = 0
        self._file.seek(0)
        self._file.truncate()
        try:
            self.dump(value)
        finally:
            self.clear_memo()
        pickled = self._file.getvalue()
        self.encoded_bytes += len(pickled)
        if len(pickled) <= _MAX_INLINE_PICKLE:
            return EncodedBatch(pickled, self._spans)
        return EncodedBatch(self._write(pickled, len(pickled)), self._spans)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is PlacedTensor:
            return rebuild_tensor, (self.place(value.address, value.size), *value.layout)
        if value is rebuild_tensor:  # every batch holds it, so it skips the base class's checks
            return NotImplemented
        return super().reducer_override(value)

    def place(self, address: int, size: int) -> Any:
        offset = address - self._base
        if 0 <= offset < self._block_size:
            self._spans.append((offset, size))
        else:
            self._spans.append(self.store(address, size))
        self.encoded_bytes += round_up(size, ALIGNMENT)
        return _NEXT_SPAN

    def store(self, address: int, size: int) -> Span:
        """Copy a tensor's bytes that lie outside the block. A subclass may choose where they go."""
        return self._write(address, size)

    def _write(self, source: int | bytes, size: int) -> Span:
        """Copy bytes, or those at an address, to the region. If it is full, the result is the bytes themselves."""
        offset = self._region.allocate(size)
        if offset is not None:
            ctypes.memmove(self._base + offset, source, size)
            return offset, size
        if isinstance(source, bytes):
            return source
        return bytes(view_of(source, size))
