"""The decoded pixels of image files, in memory that a loader's workers share.

One sparse file holds the number of bytes used, a hash table of chains, and then the entries end to end. An entry is a
header and the pixels. It is written before anything points to it, and never changes, so readers need no lock and a
writer may be killed at any moment. The file lasts only as long as the loader, and so is no stored format.
"""

import mmap
import struct
import sys
import warnings
from typing import Any

import numpy as np

from unstall._system.causes import limit_behind
from unstall._system.memory import free_bytes
from unstall._transport.files import HoldsFiles, SharedFile
from unstall._transport.memory import round_up

_OFFSET = struct.Struct("Q")  # also the number of bytes used
_HEADER = struct.Struct("16sQQ")  # the key, the length of the pixels, and the offset of the next entry in the chain
_BYTES_PER_CHAIN = 8192  # so the table takes a thousandth of the file
_ALIGNMENT = 32
_CLAIM_TIMEOUT_SECONDS = 1.0
# Each time that the cache has grown by so much, it sees whether the system still has this much memory left.
_MEMORY_CHECK_BYTES = 32 << 20
_MIN_FREE_BYTES = 512 << 20


class ImageCache(HoldsFiles):
    """Pixels by a key of 16 bytes. The worker manager owns one across restarts, and each worker gets a view of it.

    Nothing is ever evicted: with shuffling, a full cache that stays as it is has as many hits as any other.
    """

    def __init__(self, max_bytes: int, file: SharedFile | None = None) -> None:
        """It raises ``OSError`` if the system refuses a file of this size."""
        self.max_bytes = max_bytes
        self._chains = max_bytes // _BYTES_PER_CHAIN + 1
        self._first_entry = round_up(_OFFSET.size * (1 + self._chains), _ALIGNMENT)
        self._file_bytes = max(max_bytes, self._first_entry)
        if file is None:
            file = SharedFile.create("unstall-images")
            file.write(self._file_bytes - 1, b"\0")
        self._file = file
        self._mapped: Any = None
        self._address = 0
        self._failure: str | None = None

    def reduce_for_child(self) -> Any:
        return ImageCache, (self.max_bytes, self._file)

    def open(self) -> str | None:
        """Map the file in a worker, before any other use. Returns the reason if that fails."""
        try:
            self._mapped = mmap.mmap(self._file.descriptor, self._file_bytes, mmap.MAP_SHARED, mmap.PROT_READ)
        except OSError as error:
            return f"it cannot be mapped: {limit_behind(error) or error}"
        self._address = np.frombuffer(self._mapped, np.uint8).ctypes.data
        return None

    def find(self, key: bytes, length: int) -> int | None:
        """Return the address of the pixels, which is valid for as long as this object lives."""
        (offset,) = _OFFSET.unpack_from(self._mapped, self._chain_of(key))
        limit = self._file_bytes - _HEADER.size
        while self._first_entry <= offset <= limit:
            entry_key, entry_length, next_offset = _HEADER.unpack_from(self._mapped, offset)
            if entry_key == key and entry_length == length:
                return int(self._address + offset + _HEADER.size)
            limit = offset - 1  # a chain leads to earlier entries, so not even a torn offset makes it endless
            offset = next_offset
        return None

    def why_no_room(self, length: int) -> str | None:
        """Return None if pixels of this length can be admitted."""
        if self._next_offset() + _HEADER.size + length > self._file_bytes:
            return self._failure or "it is full"
        return self._failure

    def put(self, key: bytes, pixels: bytes) -> None:
        """Keep the pixels, if there is room."""
        if self.find(key, len(pixels)) is not None:
            return
        try:
            offset = self._allocate(_HEADER.size + len(pixels))
            if offset is None:
                return
            self._file.write(offset + _HEADER.size, pixels)
            chain = self._chain_of(key)
            (next_offset,) = _OFFSET.unpack_from(self._mapped, chain)
            self._file.write(offset, _HEADER.pack(key, len(pixels), next_offset))
            # Two writers of one chain may lose an entry here. It is then decoded and admitted once more.
            self._file.write(chain, _OFFSET.pack(offset))
        except OSError as error:
            self._failure = f"it admits no more: {limit_behind(error) or error}"

    def _chain_of(self, key: bytes) -> int:
        return _OFFSET.size * (1 + int.from_bytes(key[:8], "little") % self._chains)

    def _next_offset(self) -> int:
        used: int = _OFFSET.unpack_from(self._mapped, 0)[0]
        return self._first_entry + used

    def _allocate(self, length: int) -> int | None:
        with self._file.claim(0, _CLAIM_TIMEOUT_SECONDS) as is_exclusive:
            if not is_exclusive or self.why_no_room(length - _HEADER.size) is not None:
                return None
            offset = self._next_offset()
            end = offset + round_up(length, _ALIGNMENT)
            is_check_due = end // _MEMORY_CHECK_BYTES > offset // _MEMORY_CHECK_BYTES
            if is_check_due and free_bytes() < _MIN_FREE_BYTES:
                self._failure = "it admits no more, since the system is short of memory"
                return None
            self._file.write(0, _OFFSET.pack(end - self._first_entry))
        return offset


def make_image_cache(max_bytes: int) -> ImageCache | None:
    """Return an empty cache, or None if none is wanted. If the system cannot give one, it warns and returns None."""
    if not max_bytes:
        return None
    reason: object = "it needs file locks and mappings that Windows lacks"
    if sys.platform != "win32":
        try:
            return ImageCache(max_bytes)
        except (OSError, OverflowError) as error:
            reason = limit_behind(error) or error
    warnings.warn(f"image_cache_bytes={max_bytes} has no effect: {reason}", stacklevel=2)
    return None
