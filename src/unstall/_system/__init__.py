"""What this machine offers."""

import contextlib
import errno
import functools
import logging
import os
import select
import socket
import sys

import psutil

from unstall._system import cgroups, kernel, limits
from unstall._system.topology import local_ranks

_LOG = logging.getLogger("unstall")
# The default bound on undelivered batches is this share of the free memory, split between local ranks.
_BUFFER_SHARE = 1 / 8
_SLOT_BYTES_PER_BYTE = 4  # of a batch, at most, when address space is short
# The limit, the use, and the prefix of the names in memory.stat: in version 2 of cgroups, and in version 1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_CACHED = ("active_file", "inactive_file")
_UNWRITTEN = ("file_dirty", "file_writeback", "dirty", "writeback")  # two names for each version


def use_linux_features() -> bool:
    """Whether to use memfd, packet sockets and a nursery. ``UNSTALL_PORTABLE=1`` turns them off."""
    return sys.platform == "linux" and os.environ.get("UNSTALL_PORTABLE") != "1" and _kernel_has_features()


@functools.cache
def _kernel_has_features() -> bool:
    """Asks the kernel itself, which may be old or behind a seccomp filter."""
    feature = "memfd_create"
    try:
        os.close(kernel.memfd_create("unstall-probe"))
        feature = "packet sockets"
        for end in socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET):
            end.close()
        feature = "epoll"
        select.epoll().close()
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):  # a shortage, and no answer
            raise
        _LOG.warning("The kernel refuses %s (%s), so unstall uses its slower, portable pool.", feature, error.strerror)
        return False
    return True


def default_buffer_bytes() -> int:
    share = int(free_bytes() * _BUFFER_SHARE) // local_ranks()
    return max(1, min(share, limits.mapping_budget() // _SLOT_BYTES_PER_BYTE))


def usable_cores() -> float:
    """What affinity and the cgroups' quotas allow this process."""
    cores: float = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in cgroups.folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                cores = min(cores, quota / period) if quota > 0 else cores
    return cores


def cores_of_this_rank() -> float:
    """A rank that its launcher has bound to cores of its own need not share them."""
    cores, ranks = usable_cores(), local_ranks()
    if ranks > 1 and hasattr(os, "sched_getaffinity"):
        with contextlib.suppress(OSError):
            if len(own := os.sched_getaffinity(0)) < len(launchers := os.sched_getaffinity(os.getppid())):
                return min(cores, len(launchers) / ranks) if cores == len(own) else cores / ranks
    return cores / ranks


def free_bytes() -> int:
    free: int = psutil.virtual_memory().available
    for folder in cgroups.folders("memory"):
        for limit, used, prefix in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                most = int((folder / limit).read_text())
                free = min(free, most)
                if most < 1 << 62:
                    clean = _clean_cache_bytes((folder / "memory.stat").read_text(), prefix)
                    free = min(free, most - int((folder / used).read_text()) + clean)
    return max(0, free)


def _clean_cache_bytes(statistics: str, prefix: str) -> int:
    """The cached files that the kernel can drop at once, whether or not they were read of late."""
    details = dict(line.split() for line in statistics.splitlines())
    cached = sum(int(details.get(prefix + name, 0)) for name in _CACHED)
    unwritten = sum(int(details.get(prefix + name, 0)) for name in _UNWRITTEN)
    return max(0, cached - unwritten)


def private_bytes(pid: int) -> int:
    """What a process holds that no other does, or 0 if that cannot be read."""
    try:
        return psutil.Process(pid).memory_full_info().uss
    except (psutil.Error, OSError):
        return 0
