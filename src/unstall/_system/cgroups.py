"""Finds this process's control groups, in either version of cgroups."""

from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_OWN = Path("/proc/self/cgroup")  # lists the groups that this process belongs to


def folders(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's group and of the groups above it, for a controller such as ``"cpu"``.

    Not all of them need exist: a container may show only the top one.
    """
    try:
        lines = _OWN.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers:  # version 2 has one tree for all controllers
            root = _ROOT
        elif controller in controllers.split(","):
            root = _ROOT / controller
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            yield root / folder
