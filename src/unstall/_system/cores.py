"""How many CPU cores this process may use. A cgroup's quota can make that a fraction."""

import contextlib
import os
import threading

from unstall._system import cgroups
from unstall._system.topology import local_ranks

# The files that hold a cgroup's quota and its period: one in version 2 of cgroups, and two in version 1.
_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def usable_cores() -> float:
    """The number of cores that the CPU affinity and the cgroups' quotas allow this process."""
    return _within_quotas(len(cores_in_affinity()) or os.cpu_count() or 1)


def allowed_cores() -> float:
    """The number of cores that this process could use with the widest affinity that it may give itself."""
    widest: list[int] = []

    def widen() -> None:  # an affinity belongs to a thread, and the kernel cuts it down to the cgroup's cores
        with contextlib.suppress(OSError, AttributeError):
            os.sched_setaffinity(0, range(os.cpu_count() or 1))
            widest.append(len(cores_in_affinity()))

    if len(cores_in_affinity()) not in (0, os.cpu_count()):
        thread = threading.Thread(target=widen)
        with contextlib.suppress(RuntimeError):  # no more threads are allowed
            thread.start()
            thread.join()
    return _within_quotas(widest[0]) if widest else usable_cores()


def _within_quotas(cores: float) -> float:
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


def cores_in_affinity() -> frozenset[int]:
    """The numbers of the cores that this thread may run on. It is empty where the system does not say."""
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset()
