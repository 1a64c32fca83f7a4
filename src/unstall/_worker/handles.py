"""Deals with files and connections that were opened before the fork, and so are shared with the other workers.

Forked processes share a file's offset, and would read each other's rows. On Linux, a file can be opened anew under the
same descriptor, which gives the process an offset of its own. A pipe or a connection cannot, and gets a warning.
"""

import contextlib
import io
import os
import socket
import stat
import sys
import threading
from collections.abc import Iterable
from typing import NamedTuple

from unstall._inspect.walk import Fingerprint
from unstall._system import kernel
from unstall._transport.messages import WorkerConfig

LOCK_TYPES = (type(threading.Lock()), type(threading.RLock()))
_STDERR = 2  # the last of the three standard descriptors


class _FileAtFork(NamedTuple):
    """An open file, as the fork found it."""

    status: os.stat_result  # which shows whether the descriptor still means the same file
    offset: int


# By descriptor. The main process may read on after the fork, but a worker's buffered file remembers where it was.
_files_at_fork: dict[int, _FileAtFork] = {}


def remember_offsets() -> None:
    """Note the offset of each open file. Call it in the main process, just before a fork that workers descend from."""
    _files_at_fork.clear()
    for descriptor, status in _open_descriptors().items():
        if stat.S_ISREG(status.st_mode):
            with contextlib.suppress(OSError):
                _files_at_fork[descriptor] = _FileAtFork(status, os.lseek(descriptor, 0, os.SEEK_CUR))


def unshare_file_offsets(descriptors: Iterable[int] | None = None) -> None:
    """Give this process its own offset in each of these files that is open only for reading.

    A child of the main process that is not a worker gives no `descriptors`. All its files then keep their present
    offsets, and not those that were remembered for workers.
    """
    if descriptors is None:
        _files_at_fork.clear()
        descriptors = _open_descriptors()
    for descriptor in descriptors:
        with contextlib.suppress(OSError):
            _reopen(descriptor, os.O_RDONLY)


class InheritedHandles:
    """The descriptors that were open when a worker started. The worker's loop owns it, and uses it while setting up.

    Making it unshares the files that are open only for reading, so make it before any of the user's code runs.
    """

    def __init__(self, config: WorkerConfig, forked: bool) -> None:
        self._has_other_workers = config.max_workers > 1
        self._inherited = _open_descriptors()
        self._forked = forked
        # In torch, forked streams that neither seek nor shard share their offset in a file: each gets other lines.
        self._keeps_offsets_shared = forked and config.iterable
        if not self._keeps_offsets_shared:
            unshare_file_offsets(self._inherited)

    def unshare_held(self, fingerprint: Fingerprint) -> str | None:
        """Unshare the inherited files that the dataset still holds after ``worker_init_fn``.

        It returns a warning that names a handle which stays shared and unsafe, if there is one.
        """
        if not self._forked:
            return None
        seeks_or_shards = not fingerprint.names.isdisjoint(("seek", "get_worker_info"))
        if self._keeps_offsets_shared and seeks_or_shards:
            self._keeps_offsets_shared = False
            unshare_file_offsets(self._inherited)
        unsafe_handle = None
        for value in fingerprint.objects.values():
            if issubclass(type(value), io.IOBase | socket.socket):
                with contextlib.suppress(Exception):  # closed, or not a real file
                    unsafe_handle = self._unshare(value) or unsafe_handle
        if unsafe_handle is None or not self._has_other_workers:
            return None
        return (
            f"The dataset holds {unsafe_handle} that was opened before the workers started. They all share it, and "
            "can receive each other's data. Open it lazily in __getitem__, or in worker_init_fn."
        )

    def _unshare(self, handle: io.IOBase | socket.socket) -> str | None:
        """Reopen a file that is open for both reading and writing. For a handle that stays unsafe, say what it is."""
        descriptor = handle.fileno()
        if descriptor <= _STDERR or not self._is_inherited(descriptor):
            return None
        if isinstance(handle, socket.socket):
            is_connection = handle.family != socket.AF_UNIX and handle.type == socket.SOCK_STREAM
            if not is_connection:
                return None
            return f"a connection to {handle.getpeername()[:2]}"
        if stat.S_ISFIFO(self._inherited[descriptor].st_mode):
            return "a pipe" if handle.readable() else None
        if not self._keeps_offsets_shared:
            _reopen(descriptor, os.O_RDWR)
        return None

    def _is_inherited(self, descriptor: int) -> bool:
        """Whether a descriptor was open when the worker started, and still means the same file."""
        return descriptor in self._inherited and os.path.samestat(self._inherited[descriptor], os.fstat(descriptor))


def _open_descriptors() -> dict[int, os.stat_result]:
    """Return the status of each descriptor that this process has open. Only on Linux are any found."""
    statuses: dict[int, os.stat_result] = {}
    if sys.platform != "linux":
        return statuses
    with contextlib.suppress(OSError):
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                statuses[descriptor] = os.fstat(descriptor)
    return statuses


def _reopen(descriptor: int, access_mode: int) -> None:
    """Open a file anew under the same descriptor, if it is a regular file that is open in this access mode."""
    import fcntl  # here, since Windows has no such module

    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    if flags & os.O_ACCMODE != access_mode or not stat.S_ISREG(os.fstat(descriptor).st_mode):
        return
    at_fork = _files_at_fork.get(descriptor)
    if at_fork is not None and os.path.samestat(at_fork.status, os.fstat(descriptor)):
        offset = at_fork.offset
    else:
        offset = os.lseek(descriptor, 0, os.SEEK_CUR)
    reopened = os.open(f"/proc/self/fd/{descriptor}", flags & ~(os.O_NOFOLLOW | kernel.O_TMPFILE))
    os.lseek(reopened, offset, os.SEEK_SET)
    os.dup2(reopened, descriptor, os.get_inheritable(descriptor))
    os.close(reopened)
