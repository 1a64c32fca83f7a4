"""A cache's samples in shared memory.

One sparse file holds the number of bytes used, a table of entries, and then the samples end to end. A sample is
written before its entry, and the entry has a checksum of both, so a writer may be killed at any moment.
"""

import logging
import struct
from contextlib import AbstractContextManager

import xxhash

from unstall._datasets.samples import Name
from unstall._system.causes import limit_behind
from unstall._transport.files import SharedFile

LABEL = "unstall-cache"

_LOG = logging.getLogger("unstall")
_USED = struct.Struct("Q")
_ENTRY = struct.Struct("QQQQ")  # tag, start, size, checksum
_MASK = (1 << 64) - 1
# Indices within the length have their own entries. Others are hashed into a table that is seldom half full.
_SPARE_FACTOR, _FEWEST_SPARE, _PROBES = 2, 1024, 32
# How long to wait for a process that is stopped or stuck, before doing the work as well.
_PATIENCE_SECONDS = 5.0
_USED_CLAIM = 0


class InMemory:
    def __init__(self, length: int, max_bytes: int, file: SharedFile) -> None:
        self.file, self._length, self._max_bytes = file, length, max_bytes
        self._spare = max(_FEWEST_SPARE, _SPARE_FACTOR * length)
        self._samples = _USED.size + _ENTRY.size * (length + self._spare + _PROBES)
        self._has_warned = False

    def claim(self, name: Name) -> AbstractContextManager[None]:
        """Held while a sample is loaded, so that others wait for it and do not load it too."""
        return self.file.claim(1 + (name.digest >> 98 if name.number is None else name.number), _PATIENCE_SECONDS)

    def get(self, name: Name) -> bytes | None:
        _, start, size, checksum = self._find(name)
        if not size or start + size > self._max_bytes:
            return None
        data = self.file.read(self._samples + start, size)
        return data if _checksum(name, data) == checksum else None

    def put(self, name: Name, data: bytes) -> None:
        """Does nothing if there is no room."""
        try:
            place = self._find(name)[0]
            if place is not None and (start := self._take(len(data))) is not None:
                self.file.write(self._samples + start, data)
                self.file.write(place, _ENTRY.pack(_tag(name), start, len(data), _checksum(name, data)))
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                _LOG.warning("unstall.cache admits no more samples to memory. %s", limit_behind(error) or error)

    def _find(self, name: Name) -> tuple[int | None, int, int, int]:
        """Where the entry is or can go, and the rest of it."""
        first = self._length + name.digest % self._spare if name.number is None else name.number
        for slot in range(first, first + (_PROBES if name.number is None else 1)):
            place = _USED.size + _ENTRY.size * slot
            tag, start, size, checksum = _ENTRY.unpack(self.file.read(place, _ENTRY.size).ljust(_ENTRY.size, b"\0"))
            if tag in (0, _tag(name)) or name.number is not None:
                return place, start, size, checksum
        return None, 0, 0, 0

    def _take(self, size: int) -> int | None:
        if self.used() + size > self._max_bytes:
            return None
        with self.file.claim(_USED_CLAIM, _PATIENCE_SECONDS):
            start = self.used()
            if start + size > self._max_bytes:
                return None
            self.file.write(0, _USED.pack(start + size))
        return start

    def used(self) -> int:
        used: int = _USED.unpack(self.file.read(0, _USED.size).ljust(_USED.size, b"\0"))[0]
        return used


def _tag(name: Name) -> int:
    return name.digest >> 64


def _checksum(name: Name, data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data, name.digest & _MASK)
