"""What this machine offers."""

import os
import sys
from pathlib import Path

import psutil

# The default bound on undelivered batches is this share of the free memory, split between local ranks.
_BUFFER_SHARE = 1 / 8
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def use_linux_features() -> bool:
    """Whether to use memfd, packet sockets and a nursery. ``UNSTALL_PORTABLE=1`` turns them off."""
    return sys.platform == "linux" and hasattr(os, "memfd_create") and os.environ.get("UNSTALL_PORTABLE") != "1"


def default_buffer_bytes() -> int:
    free = psutil.virtual_memory().available
    for path in _CGROUP_LIMITS:
        try:
            free = min(free, int(Path(path).read_text()))
        except (OSError, ValueError):  # no such cgroup, or "max"
            continue
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(free * _BUFFER_SHARE) // (max(1, int(ranks)) if ranks.isdecimal() else 1)
