"""Keeps a worker's freed memory for its next samples and batches.

glibc would return each large block to the kernel, and take a page fault for every 4 KB of the next. That costs ten
times as much as filling the block does.
"""

import ctypes
import os
import sys

from unstall._system.limits import is_address_space_short

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_M_ARENA_MAX = -8
# The most that glibc would raise its thresholds to by itself. It accepts no higher one for mapping a block apart.
_LARGEST_ON_HEAP = 32 << 20
_ALWAYS_KEPT = 64 << 20
_BATCHES_KEPT = 4  # the samples, the batch, and room for a collation's temporaries
_BATCHES_BETWEEN_TRIMS = 64  # blocks of varying sizes leave holes, which would otherwise stay in memory


def limit_thread_heaps() -> None:
    """glibc reserves 64 MiB of address space for each thread's heap. Where that is short, let threads share one."""
    libc = _untuned_glibc()
    if libc is not None and is_address_space_short():
        libc.mallopt(_M_ARENA_MAX, 1)


def _untuned_glibc() -> ctypes.CDLL | None:
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    libc = ctypes.CDLL(None) if sys.platform == "linux" and not is_tuned else None
    return libc if hasattr(libc, "malloc_trim") else None


class Heap:
    """It does nothing with another C library, or if the user has tuned the allocator."""

    def __init__(self, allowance: int) -> None:
        """`allowance` is the most that large batches may make this worker keep."""
        self._allowance, self._kept, self._batches = allowance, _ALWAYS_KEPT, 0
        self._libc = _untuned_glibc()
        if self._libc is not None:
            self._libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_ON_HEAP)
            self._libc.mallopt(_M_TRIM_THRESHOLD, self._kept)

    def observe(self, batch_bytes: int) -> None:
        """Call it after making a batch, with the private memory that it took."""
        wanted = _BATCHES_KEPT * batch_bytes
        if self._libc is None:
            return
        if self._kept < wanted <= min(self._allowance, 2**31 - 1):
            self._kept = wanted
            self._libc.mallopt(_M_MMAP_MAX, 0)
            self._libc.mallopt(_M_TRIM_THRESHOLD, wanted)
        if self._kept > _ALWAYS_KEPT:  # all blocks come from the heap now, whatever the size of later batches
            self._batches += 1
            if self._batches % _BATCHES_BETWEEN_TRIMS == 0:
                self._libc.malloc_trim(0)
