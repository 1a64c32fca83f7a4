"""Compares the contents of the arrays that loading could use as scratch space."""

import functools
from typing import Any

import numpy as np
import torch

from unstall._inspect import kinds
from unstall._inspect.shallow import ShallowFingerprint
from unstall._inspect.snapshot import Change
from unstall._transport.memory import view_of
from unstall._transport.pickling import is_plain
from unstall._util.lengths import length_of

_MAX_BYTES = 16 << 20  # of all the buffers together


class Buffers:
    """The small arrays, tensors and bytearrays of one fingerprint. A thread guard keeps it as long as that."""

    def __init__(self, fingerprint: ShallowFingerprint, dataset: Any) -> None:
        self._objects = [dataset, *fingerprint.objects.values()]
        self._copies: list[tuple[Any, bytes]] = []

    def take_copies(self) -> None:
        bytes_left = _MAX_BYTES
        for value in sorted(filter(_size_if_readable, self._objects), key=_size_if_readable):
            bytes_left -= _size_if_readable(value)
            if bytes_left >= 0:
                self._copies.append((value, _bytes_of(value)))

    def changes(self) -> list[Change]:
        """Return the buffers that differ from their copies. For a table, the key is the first row that does."""
        changes = []
        for value, old in self._copies:
            new = _bytes_of(value)
            if new == old:
                continue
            if self.is_table(value) and len(new) == len(old):
                first_byte = np.argmax(np.frombuffer(new, np.uint8) != np.frombuffer(old, np.uint8))
                changes.append(Change(value, int(first_byte) * len(value) // len(new)))
            else:
                changes.append(Change(value))
        return changes

    def is_table(self, value: Any) -> bool:
        """Whether this is an array or a tensor with a row for each sample, of the dataset or of one that it wraps."""
        is_array = issubclass(type(value), np.ndarray | torch.Tensor)
        return is_array and value.ndim > 0 and len(value) in self._dataset_lengths

    @functools.cached_property
    def _dataset_lengths(self) -> set[int | None]:
        dataset, *held = self._objects
        wrapped = [value for value in held if issubclass(type(value), torch.utils.data.Dataset)]
        return set(map(length_of, [dataset, *wrapped]))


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
