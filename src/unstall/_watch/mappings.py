"""Finds shared memory beneath arrays and tensors that do not show who owns their bytes. It asks Linux."""

import contextlib
import functools
import sys
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import torch

_storages: "weakref.WeakKeyDictionary[torch.UntypedStorage, bool]" = weakref.WeakKeyDictionary()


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
        ranges = []
        with contextlib.suppress(OSError):
            for line in Path("/proc/self/maps").read_bytes().splitlines() if sys.platform == "linux" else ():
                span, permissions, _ = line.split(b" ", 2)
                if permissions == b"rw-s":
                    start, stop = span.split(b"-")
                    ranges.append(range(int(start, 16), int(stop, 16)))
        return ranges
