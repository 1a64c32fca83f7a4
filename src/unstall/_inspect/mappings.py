"""Finds out whether memory is shared, for arrays and tensors that do not show it. It asks Linux."""

import contextlib
import functools
import sys
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import torch

_storages: "weakref.WeakKeyDictionary[torch.UntypedStorage, bool]" = weakref.WeakKeyDictionary()
_private_files: "weakref.WeakKeyDictionary[torch.UntypedStorage, bool]" = weakref.WeakKeyDictionary()


def is_shared(tensor: torch.Tensor) -> bool:
    """As ``Tensor.is_shared``, which is also true of the private memory from ``torch.from_file(shared=False)``."""
    if not tensor.is_shared():
        return False
    storage = tensor.untyped_storage()
    if storage.resizable() or storage.filename is not None:
        return True
    if storage not in _private_files:
        _private_files[storage] = any(storage.data_ptr() in addresses for addresses in _mapped_with(b"rw-p"))
    return not _private_files[storage]


class SharedMappings:
    """The process's writable shared mappings, read at most once. Use it only for objects that exist already."""

    def hold(self, value: Any) -> bool:
        """Whether an array's or a dense CPU tensor's bytes lie in one."""
        if isinstance(value, np.ndarray):
            owner: Any = value
            while isinstance(owner, np.ndarray):
                owner = owner.base
            if isinstance(owner, torch.Tensor):
                return self.hold(owner)
            return owner is not None and type(owner) not in (bytes, bytearray) and self._contain(value.ctypes.data)
        storage = value.untyped_storage()
        if storage.resizable():  # torch has allocated it
            return False
        if storage not in _storages:
            _storages[storage] = self._contain(storage.data_ptr())
        return _storages[storage]

    def _contain(self, address: int) -> bool:
        return any(address in addresses for addresses in self._ranges)

    @functools.cached_property
    def _ranges(self) -> list[range]:
        return _mapped_with(b"rw-s")


def _mapped_with(wanted_permissions: bytes) -> list[range]:
    """The addresses of each such mapping in this process."""
    ranges = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines() if sys.platform == "linux" else ():
            span, permissions, _ = line.split(b" ", 2)
            if permissions == wanted_permissions:
                start, stop = span.split(b"-")
                ranges.append(range(int(start, 16), int(stop, 16)))
    return ranges
