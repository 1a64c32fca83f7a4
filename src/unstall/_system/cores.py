"""How many CPU cores this process may use. A cgroup's quota can make that a fraction."""

import contextlib
import os

from unstall._system import cgroups
from unstall._system.topology import local_ranks

# The files that hold a cgroup's quota and its period: one in version 2 of cgroups, and two in version 1.
_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def usable_cores() -> float:
    """The number of cores that the CPU affinity and the cgroups' quotas allow this process."""
    cores: float = _cores_by_affinity()
    for folder in cgroups.folders("cpu"):
        for file_names in _QUOTA_FILES:
            with contextlib.suppress(OSError, ValueError):  # no such file, or the quota is "max"
                text = " ".join((folder / name).read_text() for name in file_names)
                quota, period = map(int, text.split())
                if quota > 0:
                    cores = min(cores, quota / period)
    return cores


def cores_of_this_rank() -> float:
    """This rank's share of the usable cores, which are divided between the ranks on this machine.

    A rank that its launcher has bound to cores of its own keeps them, up to an equal share of the launcher's.
    """
    cores = usable_cores()
    ranks = local_ranks()
    if ranks > 1 and hasattr(os, "sched_getaffinity"):
        with contextlib.suppress(OSError):
            bound_cores = len(os.sched_getaffinity(0))
            launcher_cores = len(os.sched_getaffinity(os.getppid()))
            is_limited_by_quota = cores != bound_cores  # the ranks share a quota, however they are bound
            if bound_cores < launcher_cores and not is_limited_by_quota:
                return min(cores, launcher_cores / ranks)
    return cores / ranks


def _cores_by_affinity() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
