"""Finds out whether memory is shared, for arrays and tensors that do not show it. It asks Linux."""

import contextlib
import functools
import sys
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import torch

# Permissions as /proc/self/maps writes them.
_WRITABLE_SHARED = b"rw-s"
_WRITABLE_PRIVATE = b"rw-p"

# Reading the mappings is slow, so the answer for each storage is kept for as long as the storage lives.
_in_shared_mapping: "weakref.WeakKeyDictionary[torch.UntypedStorage, bool]" = weakref.WeakKeyDictionary()
_in_private_mapping: "weakref.WeakKeyDictionary[torch.UntypedStorage, bool]" = weakref.WeakKeyDictionary()


def is_shared(tensor: torch.Tensor) -> bool:
    """As ``Tensor.is_shared``, but False for the private memory of ``torch.from_file(shared=False)``."""
    if not tensor.is_shared():
        return False
    storage = tensor.untyped_storage()
    if storage.resizable() or storage.filename is not None:
        return True
    if storage not in _in_private_mapping:
        _in_private_mapping[storage] = _lies_in(storage.data_ptr(), _read_mappings(_WRITABLE_PRIVATE))
    return not _in_private_mapping[storage]


class SharedMappings:
    """The process's writable shared mappings, which are read once, when they are first needed.

    Make one for each walk or question, and then drop it: it knows nothing of memory that is mapped later.
    """

    def hold(self, value: Any) -> bool:
        """Whether the bytes of an array or a dense CPU tensor lie in one of the mappings."""
        if isinstance(value, np.ndarray):
            return self._hold_array(value)
        storage = value.untyped_storage()
        if storage.resizable():  # torch has allocated it
            return False
        if storage not in _in_shared_mapping:
            _in_shared_mapping[storage] = _lies_in(storage.data_ptr(), self._ranges)
        return _in_shared_mapping[storage]

    def _hold_array(self, array: Any) -> bool:
        owner = array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if owner is None or type(owner) in (bytes, bytearray):  # NumPy or Python has allocated it
            return False
        if isinstance(owner, torch.Tensor):
            return self.hold(owner)
        return _lies_in(array.ctypes.data, self._ranges)

    @functools.cached_property
    def _ranges(self) -> list[range]:
        return _read_mappings(_WRITABLE_SHARED)


def _lies_in(address: int, ranges: list[range]) -> bool:
    return any(address in addresses for addresses in ranges)


def _read_mappings(wanted_permissions: bytes) -> list[range]:
    """The addresses of each mapping in this process that has these permissions. Empty where the system does not say."""
    ranges = []
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            for line in Path("/proc/self/maps").read_bytes().splitlines():
                span, permissions, _ = line.split(b" ", 2)
                if permissions == wanted_permissions:
                    start, stop = span.split(b"-")
                    ranges.append(range(int(start, 16), int(stop, 16)))
    return ranges
