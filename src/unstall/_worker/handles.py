"""Files and connections that were opened before the fork, and so are shared with the other workers."""

import contextlib
import io
import os
import socket
import stat
import sys
import threading
from collections.abc import Iterable

from unstall._inspect.walk import Fingerprint
from unstall._system import kernel
from unstall._transport.messages import WorkerConfig

_LOCKS = (type(threading.Lock()), type(threading.RLock()))
# Of each open file, as the fork found it. The trainer may read on, but a buffered file remembers where it was.
_offsets: dict[int, tuple[os.stat_result, int]] = {}


def remember_offsets() -> None:
    """Call it in the trainer, just before a fork that workers will descend from."""
    _offsets.clear()
    for descriptor, status in _open_descriptors().items():
        if stat.S_ISREG(status.st_mode):
            with contextlib.suppress(OSError):
                _offsets[descriptor] = status, os.lseek(descriptor, 0, os.SEEK_CUR)


def warning_for_threads(fingerprint: Fingerprint) -> str | None:
    kinds = {type(value) for value in fingerprint.pinned}
    if "seek" not in fingerprint.names or not any(issubclass(kind, io.IOBase) for kind in kinds) or kinds & set(_LOCKS):
        return None
    return (
        "The dataset holds an open file and calls seek. With threads_per_worker, the threads share its offset, and "
        "can read each other's rows. Use os.pread, a lock, or a file for each thread in a threading.local."
    )


class Handles:
    """Forked processes share a file's offset, and would read each other's rows. On Linux a file can be opened anew."""

    def __init__(self, config: WorkerConfig, forked: bool) -> None:
        self._several = config.most_workers > 1
        self._inherited = _open_descriptors()
        self._forked = forked
        # In torch, forked streams that neither seek nor shard share their place in a file: each gets other lines.
        self._shares_places = forked and config.iterable
        if not self._shares_places:
            unshare_file_offsets(self._inherited)

    def settle(self, fingerprint: Fingerprint) -> str | None:
        """Deal with those that the dataset still holds after ``worker_init_fn``. Names one that stays unsafe."""
        if not self._forked:
            return None
        if self._shares_places and not fingerprint.names.isdisjoint(("seek", "get_worker_info")):
            self._shares_places = False
            unshare_file_offsets(self._inherited)
        unsafe = None
        for handle in fingerprint.objects.values():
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
    if descriptors is None:  # in a child of the trainer that is no worker
        _offsets.clear()
        descriptors = _open_descriptors()
    for descriptor in descriptors:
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
        remembered, offset = _offsets.get(descriptor, (None, 0))
        if remembered is None or not os.path.samestat(remembered, os.fstat(descriptor)):
            offset = os.lseek(descriptor, 0, os.SEEK_CUR)
        own = os.open(f"/proc/self/fd/{descriptor}", flags & ~(os.O_NOFOLLOW | kernel.O_TMPFILE))
        os.lseek(own, offset, os.SEEK_SET)
        os.dup2(own, descriptor, os.get_inheritable(descriptor))
        os.close(own)
