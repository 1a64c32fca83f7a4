"""What this machine offers."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from unstall import _torch

# The default bound on undelivered batches is this share of the free memory, split between local ranks.
_BUFFER_SHARE = 1 / 8
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")
# The limit, the use, and the part of the use that is only cached files: in version 2 of cgroups, and in version 1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def use_linux_features() -> bool:
    """Whether to use memfd, packet sockets and a nursery. ``UNSTALL_PORTABLE=1`` turns them off."""
    return sys.platform == "linux" and hasattr(os, "memfd_create") and os.environ.get("UNSTALL_PORTABLE") != "1"


def default_buffer_bytes() -> int:
    return max(1, int(free_bytes() * _BUFFER_SHARE) // local_ranks())


def local_ranks() -> int:
    """How many ranks share this machine."""
    for name in _LOCAL_RANKS:
        if (value := os.environ.get(name, "")).isdecimal():
            return max(1, int(value))
    # Lightning and mp.spawn do not say. There is at most one for each GPU.
    ranks = _torch.world()[1]
    return 1 if ranks == 1 else min(ranks, torch.cuda.device_count() or ranks)


def usable_cores() -> float:
    """What affinity and the cgroups' quotas allow this process."""
    cores: float = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroups("cpu"):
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
    for folder in _cgroups("memory"):
        for limit, used, cached in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                most = int((folder / limit).read_text())
                free = min(free, most)
                if most < 1 << 62:
                    details = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                    free = min(free, most - int((folder / used).read_text()) + int(details.get(cached, 0)))
    return max(0, free)


def private_bytes(pid: int) -> int:
    """What a process holds that no other does, or 0 if that cannot be read."""
    try:
        return psutil.Process(pid).memory_full_info().uss
    except (psutil.Error, OSError):
        return 0


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it. In a container, only the top one may exist."""
    try:
        lines = _OWN_CGROUPS.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root, group = _CGROUPS / (controllers and controller), Path(path.lstrip("/"))
            yield from (root / folder for folder in (group, *group.parents))
