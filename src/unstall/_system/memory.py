"""How much memory is free, how much a process holds, and how much a loader may fill with batches."""

import contextlib
from typing import NamedTuple

import psutil

from unstall._system import cgroups, limits
from unstall._system.topology import local_ranks

# The default bound on undelivered batches is this share of the free memory, split between local ranks.
_BUFFER_SHARE = 1 / 8
# When address space is short, a slot takes at most this many bytes for each byte of its batch.
_SLOT_BYTES_PER_BYTE = 4
# Version 1 of cgroups writes "no limit" as a number above this one.
_NO_CGROUP_LIMIT = 1 << 62


class _CgroupMemoryFiles(NamedTuple):
    """What one version of cgroups calls the files of its memory controller."""

    limit: str
    usage: str
    stat_prefix: str  # what the names in memory.stat begin with


_CGROUP_VERSIONS = (
    _CgroupMemoryFiles(limit="memory.max", usage="memory.current", stat_prefix=""),
    _CgroupMemoryFiles(limit="memory.limit_in_bytes", usage="memory.usage_in_bytes", stat_prefix="total_"),
)
# The entries of memory.stat for cached files, and for the part of them that has yet to be written to disk.
_CACHED_STATS = ("active_file", "inactive_file")
_UNWRITTEN_STATS = ("file_dirty", "file_writeback", "dirty", "writeback")  # two names for each version


def default_buffer_bytes() -> int:
    """The bound on a loader's undelivered batches, for a user who has not set ``max_buffer_bytes``."""
    by_free_memory = int(free_bytes() * _BUFFER_SHARE) // local_ranks()
    by_address_space = limits.mapping_budget() // _SLOT_BYTES_PER_BYTE
    return max(1, min(by_free_memory, by_address_space))


def free_bytes() -> int:
    """The memory that this process could still take, within the limits of the machine and of its cgroups."""
    free: int = psutil.virtual_memory().available
    for folder in cgroups.folders("memory"):
        for files in _CGROUP_VERSIONS:
            with contextlib.suppress(OSError, ValueError):  # no such file, or the limit is "max"
                limit = int((folder / files.limit).read_text())
                free = min(free, limit)  # this holds even if the other files cannot be read
                if limit < _NO_CGROUP_LIMIT:
                    droppable = _clean_cache_bytes((folder / "memory.stat").read_text(), files.stat_prefix)
                    used = int((folder / files.usage).read_text())
                    free = min(free, limit - used + droppable)
    return max(0, free)


def _clean_cache_bytes(stat_text: str, prefix: str) -> int:
    """The size of the cached files that the kernel can drop at once, whether or not they were read of late."""
    stats = dict(line.split() for line in stat_text.splitlines())
    cached = sum(int(stats.get(prefix + name, 0)) for name in _CACHED_STATS)
    unwritten = sum(int(stats.get(prefix + name, 0)) for name in _UNWRITTEN_STATS)
    return max(0, cached - unwritten)


def private_bytes(pid: int) -> int:
    """The memory that a process shares with no other, or 0 if that cannot be read."""
    try:
        return psutil.Process(pid).memory_full_info().uss
    except (psutil.Error, OSError):
        return 0
