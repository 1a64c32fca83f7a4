"""A file without a name, which processes share and the system frees however they end."""

import contextlib
import mmap
import os
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator
from multiprocessing import context, reduction
from typing import Any

from unstall._system import kernel, limits, use_linux_features

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

# The pause between two tries at a claim doubles, from the first of these to the second.
_MIN_PAUSE_SECONDS = 1e-4
_MAX_PAUSE_SECONDS = 1e-2
_READ_AND_WRITE = 0x12019F  # Windows: FILE_GENERIC_READ | FILE_GENERIC_WRITE


class SharedFile:
    """An open file without a name. It owns its descriptor, and closes that when it is dropped.

    Forked processes inherit it, and multiprocessing passes it to those that it starts otherwise. It can be pickled only
    while multiprocessing starts a process.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        # The token of the thread that holds each claim, by pid and number. A file lock does not keep threads apart.
        self._claims: dict[tuple[int, int], object] = {}
        finalizer = weakref.finalize(self, os.close, descriptor)
        finalizer.atexit = False

    @classmethod
    def create(cls, label: str) -> "SharedFile":
        """Make an empty file: in memory on Linux, and in the temporary folder elsewhere."""
        if use_linux_features():
            return cls(kernel.memfd_create(label))
        with tempfile.TemporaryFile(prefix=label) as file:
            return cls(os.dup(file.fileno()))

    def __reduce__(self) -> tuple[Any, ...]:
        context.assert_spawning(self)
        if sys.platform == "win32":
            handle = msvcrt.get_osfhandle(self.descriptor)
            return _rebuild_shared_file, (reduction.DupHandle(handle, _READ_AND_WRITE),)
        return _rebuild_shared_file, (reduction.DupFd(self.descriptor),)

    def size(self) -> int:
        """The length of the file in bytes, which another process may have changed."""
        return os.fstat(self.descriptor).st_size

    def map(self) -> mmap.mmap:
        """Map the whole file, read-only."""
        if sys.platform == "win32":
            return mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)
        # Pages that are never written are shared all the same, and Linux before 6.7 maps a sealed file no other way.
        return mmap.mmap(self.descriptor, 0, mmap.MAP_PRIVATE, mmap.PROT_READ)

    def read(self, offset: int, size: int) -> bytes:
        """Read `size` bytes at `offset`, or fewer if the file ends first."""
        if sys.platform == "win32":
            if offset >= self.size():
                return b""
            with self.map() as mapped:
                return mapped[offset : offset + size]
        data = os.pread(self.descriptor, size, offset)
        while len(data) < size:
            more = os.pread(self.descriptor, size - len(data), offset + len(data))
            if not more:
                break
            data += more
        return data

    def write(self, offset: int, data: bytes | memoryview) -> None:
        """Write all of `data` at `offset`, extending the file if need be.

        It raises ``OSError`` if there is no room, where writing to a mapping would kill the process.
        """
        remaining = memoryview(data).cast("B")
        limits.check_file_size(offset + len(remaining))
        if sys.platform == "win32":
            if remaining:
                with mmap.mmap(self.descriptor, offset + len(remaining)) as mapped:
                    mapped[offset:] = remaining
            return
        while remaining:
            written = os.pwrite(self.descriptor, remaining, offset)
            offset += written
            remaining = remaining[written:]

    @contextlib.contextmanager
    def claim(self, number: int, patience: float) -> Iterator[bool]:
        """Keep other threads and processes from claiming this number, as far as that is possible.

        The system ends a killed process's claims, and after `patience` seconds the caller goes ahead without one.
        So a claim saves work, and nothing that must be right may depend on it unless the context gives True.
        """
        key = (os.getpid(), number)  # with the pid, so that a forked child does not wait for its parent's threads
        token = object()
        deadline = time.monotonic() + patience
        pause = _MIN_PAUSE_SECONDS
        try:
            while True:
                is_exclusive = self._claims.setdefault(key, token) is token and self._set_lock(number, locked=True)
                if is_exclusive is not False or time.monotonic() > deadline:
                    break
                time.sleep(pause)
                pause = min(2 * pause, _MAX_PAUSE_SECONDS)
            yield bool(is_exclusive)
        finally:
            if self._claims.get(key) is token:
                self._set_lock(number, locked=False)
                del self._claims[key]

    def _set_lock(self, number: int, *, locked: bool) -> bool | None:
        """Lock or unlock the byte at offset `number`, without waiting.

        It returns False if another process has it, and None if there are no locks.
        """
        if sys.platform == "win32":
            return None
        operation = (fcntl.LOCK_EX | fcntl.LOCK_NB) if locked else fcntl.LOCK_UN
        try:
            fcntl.lockf(self.descriptor, operation, 1, number)
        except (BlockingIOError, PermissionError):
            return False
        except OSError:  # the file system has no locks
            return None
        return True


def _rebuild_shared_file(duplicate: Any) -> SharedFile:
    """Runs in the new process, with the descriptor or handle that multiprocessing has passed to it."""
    descriptor = duplicate.detach()
    if sys.platform == "win32":
        descriptor = msvcrt.open_osfhandle(descriptor, os.O_RDWR)
    os.set_inheritable(descriptor, False)
    return SharedFile(descriptor)


class HoldsFiles:
    """The base of classes that hold a `SharedFile`, and so have two pickled forms.

    The usual form is good anywhere. The other is for a process that is being started, which can share the files.
    """

    def __init_subclass__(cls) -> None:
        reduction.ForkingPickler.register(cls, _reduce_for_multiprocessing)

    def reduce_for_child(self) -> Any:
        """Like ``__reduce__``, but the result may contain a `SharedFile`. ``NotImplemented`` means the usual form."""
        raise NotImplementedError


def _reduce_for_multiprocessing(value: HoldsFiles) -> Any:
    # What is put on a queue may be read after the sender has gone, so it gets the form that is good anywhere.
    is_starting_a_process = context.get_spawning_popen() is not None
    if is_starting_a_process:
        reduced = value.reduce_for_child()
        if reduced is not NotImplemented:
            return reduced
    return value.__reduce_ex__(4)
