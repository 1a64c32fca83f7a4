"""Keeps a worker's freed memory for its next samples and batches.

glibc would return each large block to the kernel, and take a page fault for every 4 KB of the next. That costs ten
times as much as filling the block does.
"""

import ctypes
import os
import sys

from unstall._system.limits import is_address_space_short

# The parameters of glibc's ``mallopt``.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
_MAX_C_INT = 2**31 - 1  # ``mallopt`` takes no larger value

# The most that glibc would raise its two thresholds to by itself. It accepts no higher one for mapping a block apart.
_MAX_HEAP_BLOCK_BYTES = 32 << 20
_MIN_KEPT_BYTES = 64 << 20

_BATCHES_KEPT = 4  # the samples, the batch, and room for a collation's temporaries
_BATCHES_BETWEEN_TRIMS = 64  # blocks of varying sizes leave holes, which would otherwise stay in memory


def limit_thread_heaps() -> None:
    """Let all threads share one heap if address space is short. glibc would reserve 64 MiB for each thread's own."""
    libc = _untuned_glibc()
    if libc is not None and is_address_space_short():
        libc.mallopt(_M_ARENA_MAX, 1)


def _untuned_glibc() -> ctypes.CDLL | None:
    """Return the C library, unless it is not glibc or the user has tuned its allocator."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if sys.platform != "linux" or is_tuned:
        return None
    libc = ctypes.CDLL(None)
    return libc if hasattr(libc, "malloc_trim") else None


class Heap:
    """Tunes the allocator of the whole process to the size of its batches. A worker owns one for as long as it runs.

    It does nothing with another C library than glibc, or if the user has tuned the allocator.
    """

    def __init__(self, max_kept_bytes: int) -> None:
        """`max_kept_bytes` is the most freed memory that large batches may make this worker keep."""
        self._max_kept_bytes = min(max_kept_bytes, _MAX_C_INT)
        self._kept_bytes = _MIN_KEPT_BYTES
        self._batch_count = 0  # since the first large one
        self._libc = _untuned_glibc()
        if self._libc is not None:
            self._libc.mallopt(_M_MMAP_THRESHOLD, _MAX_HEAP_BLOCK_BYTES)
            self._libc.mallopt(_M_TRIM_THRESHOLD, self._kept_bytes)

    def record_batch(self, batch_bytes: int) -> None:
        """Keep enough freed memory for more batches like one that has just taken `batch_bytes` of private memory."""
        if self._libc is None:
            return
        needed_bytes = _BATCHES_KEPT * batch_bytes
        if self._kept_bytes < needed_bytes <= self._max_kept_bytes:
            self._kept_bytes = needed_bytes
            self._libc.mallopt(_M_MMAP_MAX, 0)
            self._libc.mallopt(_M_TRIM_THRESHOLD, needed_bytes)
        if self._kept_bytes > _MIN_KEPT_BYTES:  # all blocks come from the heap, whatever the size of later batches
            self._batch_count += 1
            if self._batch_count % _BATCHES_BETWEEN_TRIMS == 0:
                self._libc.malloc_trim(0)
