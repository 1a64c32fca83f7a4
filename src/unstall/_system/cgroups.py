"""Finds this process's control groups, of either version."""

from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_OWN = Path("/proc/self/cgroup")


def folders(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it. In a container, only the top one may exist."""
    try:
        lines = _OWN.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = _ROOT / (controllers and controller)
            group = Path(path.lstrip("/"))
            yield from (root / folder for folder in (group, *group.parents))
