"""Files and connections that were opened before the fork, and so are shared with the other workers."""

import contextlib
import io
import os
import socket
import stat
import sys
from collections.abc import Iterable

from unstall._messages import Brief
from unstall._watch.walk import Survey


class Handles:
    """Forked processes share a file's offset, and would read each other's rows. On Linux a file can be opened anew."""

    def __init__(self, brief: Brief, forked: bool) -> None:
        self._several = brief.most_workers > 1
        self._inherited = _open_descriptors()
        self._forked = forked
        # In torch, forked streams that only read on share their place in a file, and so each gets other lines.
        self._shares_places = forked and brief.iterable
        if not self._shares_places:
            unshare_file_offsets(self._inherited)

    def settle(self, survey: Survey) -> str | None:
        """Deal with those that the dataset still holds after ``worker_init_fn``. Names one that stays unsafe."""
        if not self._forked:
            return None
        if self._shares_places and "seek" in survey.names:
            self._shares_places = False
            unshare_file_offsets(self._inherited)
        unsafe = None
        for handle in survey.objects.values():
            if issubclass(type(handle), io.IOBase | socket.socket):
                with contextlib.suppress(Exception):  # closed, or not a real file
                    unsafe = self._settle(handle) or unsafe
        if unsafe is None or not self._several:
            return None
        return (
            f"The dataset holds {unsafe} that was opened before the workers started. They all share it, and can "
            "receive each other's data. Open it lazily in __getitem__, or in worker_init_fn."
        )

    def _settle(self, handle: io.IOBase | socket.socket) -> str | None:
        descriptor = handle.fileno()
        if descriptor <= 2 or not self._is_inherited(descriptor):
            return None
        if isinstance(handle, socket.socket):
            is_connection = handle.family != socket.AF_UNIX and handle.type == socket.SOCK_STREAM
            return f"a connection to {handle.getpeername()[:2]}" if is_connection else None
        if stat.S_ISFIFO(self._inherited[descriptor].st_mode):
            return "a pipe" if handle.readable() else None
        if not self._shares_places:
            _reopen(descriptor, os.O_RDWR)
        return None

    def _is_inherited(self, descriptor: int) -> bool:
        return descriptor in self._inherited and os.path.samestat(self._inherited[descriptor], os.fstat(descriptor))


def unshare_file_offsets(descriptors: Iterable[int] | None = None) -> None:
    """Reopen the files that are open only for reading."""
    for descriptor in _open_descriptors() if descriptors is None else descriptors:
        with contextlib.suppress(OSError):
            _reopen(descriptor, os.O_RDONLY)


def _open_descriptors() -> dict[int, os.stat_result]:
    found = {}
    with contextlib.suppress(OSError):
        for descriptor in map(int, os.listdir("/proc/self/fd") if sys.platform == "linux" else ()):
            with contextlib.suppress(OSError):
                found[descriptor] = os.fstat(descriptor)
    return found


def _reopen(descriptor: int, access: int) -> None:
    import fcntl

    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    if flags & os.O_ACCMODE == access and stat.S_ISREG(os.fstat(descriptor).st_mode):
        offset = os.lseek(descriptor, 0, os.SEEK_CUR)
        own = os.open(f"/proc/self/fd/{descriptor}", flags & ~(os.O_NOFOLLOW | os.O_TMPFILE))
        os.lseek(own, offset, os.SEEK_SET)
        os.dup2(own, descriptor, os.get_inheritable(descriptor))
        os.close(own)
