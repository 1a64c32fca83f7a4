"""A cache's samples in shared memory.

One sparse file holds the number of bytes used, a table of entries, and then the samples end to end. A sample is
written before its entry, and the entry has a checksum of both, so a writer may be killed at any moment.

An index within the dataset's length has its own entry, at that position in the table. Any other index is hashed into
the entries after those, and takes the first free one from there.
"""

import logging
import struct
from contextlib import AbstractContextManager

import xxhash

from unstall._datasets.samples import SampleId
from unstall._system.causes import limit_behind
from unstall._transport.files import SharedFile

FILE_LABEL = "unstall-cache"

_LOG = logging.getLogger("unstall")
_USED_BYTES = struct.Struct("Q")
_ENTRY = struct.Struct("QQQQ")  # tag, start, size, checksum
_EMPTY_TAG = 0
_LOW_64_BITS = (1 << 64) - 1
# With so many hashed entries for each sample, they are seldom half full.
_HASHED_ENTRIES_PER_SAMPLE = 2
_MIN_HASHED_ENTRIES = 1024
_MAX_PROBES = 32
# How long to wait for a process that is stopped or stuck, before doing the work as well.
_CLAIM_TIMEOUT_SECONDS = 5.0
# Claims are numbered. The first guards the number of bytes used, and the others are for samples.
_USED_BYTES_CLAIM = 0
_FIRST_SAMPLE_CLAIM = 1


class InMemory:
    """One process's view of a cache's shared file. A `Store` owns it, and the file lasts while any process has it.

    Any number of threads and processes may read and write at once. Nothing is ever evicted.
    """

    def __init__(self, length: int, max_bytes: int, file: SharedFile) -> None:
        self._file = file
        self._length = length
        self._max_bytes = max_bytes
        self._hashed_entries = max(_MIN_HASHED_ENTRIES, _HASHED_ENTRIES_PER_SAMPLE * length)
        entry_count = length + self._hashed_entries + _MAX_PROBES  # probing never wraps round
        self._samples_offset = _USED_BYTES.size + _ENTRY.size * entry_count
        self._has_warned = False

    def claim(self, sample_id: SampleId) -> AbstractContextManager[object]:
        """Held while a sample is loaded, so that others wait for it and do not load it too."""
        number = sample_id.position
        if number is None:
            number = sample_id.digest >> 98  # its top 30 bits
        return self._file.claim(_FIRST_SAMPLE_CLAIM + number, _CLAIM_TIMEOUT_SECONDS)

    def get(self, sample_id: SampleId) -> bytes | None:
        """The sample's bytes, or None if they are absent or unfinished."""
        _, start, size, checksum = self._find_entry(sample_id)
        if not size or start + size > self._max_bytes:
            return None
        data = self._file.read(self._samples_offset + start, size)
        if _checksum(sample_id, data) != checksum:
            return None
        return data

    def put(self, sample_id: SampleId, data: bytes) -> None:
        """Keep a sample's bytes. Does nothing if there is no room."""
        try:
            entry_offset, _, _, _ = self._find_entry(sample_id)
            if entry_offset is None:
                return
            start = self._allocate(len(data))
            if start is None:
                return
            self._file.write(self._samples_offset + start, data)
            self._file.write(entry_offset, _ENTRY.pack(_tag(sample_id), start, len(data), _checksum(sample_id, data)))
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                _LOG.warning("unstall.cache admits no more samples to memory. %s", limit_behind(error) or error)

    def used_bytes(self) -> int:
        """How much of `max_bytes` all the processes have taken."""
        data = self._file.read(0, _USED_BYTES.size).ljust(_USED_BYTES.size, b"\0")  # the file starts empty
        used: int = _USED_BYTES.unpack(data)[0]
        return used

    def _find_entry(self, sample_id: SampleId) -> tuple[int | None, int, int, int]:
        """The offset at which the sample's entry is or can go, or None; and that entry's start, size and checksum.

        The result is a plain tuple, since this runs for every read.
        """
        if sample_id.position is None:
            first_slot = self._length + sample_id.digest % self._hashed_entries
            probes = _MAX_PROBES
        else:
            first_slot = sample_id.position
            probes = 1
        for slot in range(first_slot, first_slot + probes):
            offset = _USED_BYTES.size + _ENTRY.size * slot
            entry = self._file.read(offset, _ENTRY.size).ljust(_ENTRY.size, b"\0")  # the file may end before it
            tag, start, size, checksum = _ENTRY.unpack(entry)
            if sample_id.position is not None or tag in (_EMPTY_TAG, _tag(sample_id)):
                return offset, start, size, checksum
        return None, 0, 0, 0

    def _allocate(self, size: int) -> int | None:
        """Take room for a sample, and return where it starts. None if it does not fit."""
        if self.used_bytes() + size > self._max_bytes:  # a full cache need not wait for the claim
            return None
        with self._file.claim(_USED_BYTES_CLAIM, _CLAIM_TIMEOUT_SECONDS):
            start = self.used_bytes()
            if start + size > self._max_bytes:
                return None
            self._file.write(0, _USED_BYTES.pack(start + size))
        return start


def _tag(sample_id: SampleId) -> int:
    """What tells apart the samples that are hashed to one entry."""
    return sample_id.digest >> 64


def _checksum(sample_id: SampleId, data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data, sample_id.digest & _LOW_64_BITS)
