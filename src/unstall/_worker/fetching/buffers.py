"""Compares the contents of the arrays that loading could use as scratch space."""

import functools
from typing import Any

import numpy as np
import torch
import xxhash

from unstall._inspect import kinds
from unstall._inspect.shallow import ShallowFingerprint
from unstall._inspect.snapshot import Change
from unstall._transport.memory import view_of
from unstall._transport.pickling import is_plain
from unstall._util.lengths import length_of

_MAX_COPIED_BYTES = 16 << 20  # of all the buffers together
_MAX_DIGESTED_BUFFERS = 64
# A digest covers so many runs of bytes, spread over the buffer. Scratch space is filled whole or from the front.
_RUNS = 16
_RUN_BYTES = 512


class Buffers:
    """The arrays, tensors and bytearrays of one fingerprint. A thread guard keeps it as long as that."""

    def __init__(self, fingerprint: ShallowFingerprint, dataset: Any) -> None:
        self._objects = [dataset, *fingerprint.objects.values()]
        self._copies: list[tuple[Any, bytes]] = []
        self._digests: list[tuple[Any, int]] = []

    def remember(self, in_full: bool) -> None:
        """Note the contents, for `changes`. Without `in_full` it is quick enough for every batch, and skips tables."""
        bytes_left = _MAX_COPIED_BYTES if in_full else 0
        self._copies = []
        self._digests = []
        for value in self._readable:
            bytes_left -= _size_if_readable(value)
            if bytes_left >= 0:
                self._copies.append((value, _bytes_of(value)))
            elif len(self._digests) < _MAX_DIGESTED_BUFFERS and not self.is_table(value):
                self._digests.append((value, digest_of_buffer(value)))

    def changes(self) -> list[Change]:
        """Return the buffers that differ from what was noted. For a table, the key is the first row that does."""
        changes = [Change(value) for value, old in self._digests if digest_of_buffer(value) != old]
        for value, old_bytes in self._copies:
            new_bytes = _bytes_of(value)
            if new_bytes == old_bytes:
                continue
            if self.is_table(value) and len(new_bytes) == len(old_bytes):
                first_byte = np.argmax(np.frombuffer(new_bytes, np.uint8) != np.frombuffer(old_bytes, np.uint8))
                changes.append(Change(value, int(first_byte) * len(value) // len(new_bytes)))
            else:
                changes.append(Change(value))
        return changes

    def is_table(self, value: Any) -> bool:
        """Whether this is an array or a tensor with a row for each sample, of the dataset or of one that it wraps."""
        is_array = issubclass(type(value), np.ndarray | torch.Tensor)
        return is_array and value.ndim > 0 and len(value) in self._dataset_lengths

    @functools.cached_property
    def _readable(self) -> list[Any]:
        return sorted(filter(_size_if_readable, self._objects), key=_size_if_readable)

    @functools.cached_property
    def _dataset_lengths(self) -> set[int | None]:
        dataset, *held = self._objects
        wrapped = [value for value in held if issubclass(type(value), torch.utils.data.Dataset)]
        return set(map(length_of, [dataset, *wrapped]))


def is_buffer(value: Any) -> bool:
    return _size_if_readable(value) > 0


def digest_of_buffer(buffer: Any) -> int:
    """Hash some parts of a buffer, at a cost that does not grow with its size."""
    values = buffer
    if type(buffer) is torch.Tensor:
        values = view_of(buffer.data_ptr(), buffer.nbytes)
    elif type(buffer) is np.ndarray:
        values = buffer.flat
    run_length = max(1, _RUN_BYTES // getattr(buffer, "itemsize", 1))
    starts = range(0, len(values), max(run_length, len(values) // _RUNS))
    return xxhash.xxh3_64_intdigest(b"".join(_bytes_of(values[start : start + run_length]) for start in starts))


def _size_if_readable(value: Any) -> int:
    if type(value) is bytearray:
        return len(value)
    is_array = type(value) is np.ndarray and not value.dtype.hasobject
    is_tensor = type(value) is torch.Tensor and is_plain(value) and value.is_contiguous()
    if (is_array or is_tensor) and kinds.sharing_of(value) is None:
        return int(value.nbytes)
    return 0


def _bytes_of(buffer: Any) -> bytes:
    if type(buffer) is torch.Tensor:
        return bytes(view_of(buffer.data_ptr(), buffer.nbytes))
    return bytes(buffer) if type(buffer) is bytearray else bytes(buffer.tobytes())
