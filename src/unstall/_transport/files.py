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

# A claim is asked for again after this long, and then after ever longer, up to the second figure.
_SHORTEST_WAIT, _LONGEST_WAIT = 1e-4, 1e-2
_READ_AND_WRITE = 0x12019F  # Windows: FILE_GENERIC_READ | FILE_GENERIC_WRITE


class SharedFile:
    """Forked processes inherit it, and multiprocessing passes it to those that it starts otherwise."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._claims: dict[tuple[int, int], object] = {}
        weakref.finalize(self, os.close, descriptor).atexit = False

    @classmethod
    def create(cls, label: str) -> "SharedFile":
        if use_linux_features():
            return cls(kernel.memfd_create(label))
        with tempfile.TemporaryFile(prefix=label) as file:
            return cls(os.dup(file.fileno()))

    def __reduce__(self) -> tuple[Any, ...]:
        context.assert_spawning(self)
        if sys.platform == "win32":
            return _receive, (reduction.DupHandle(msvcrt.get_osfhandle(self.descriptor), _READ_AND_WRITE),)
        return _receive, (reduction.DupFd(self.descriptor),)

    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def map(self) -> mmap.mmap:
        if sys.platform == "win32":
            return mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)
        # Pages that are never written are shared all the same, and Linux before 6.7 maps a sealed file no other way.
        return mmap.mmap(self.descriptor, 0, mmap.MAP_PRIVATE, mmap.PROT_READ)

    def read(self, offset: int, size: int) -> bytes:
        """Fewer bytes, if the file ends first."""
        if sys.platform == "win32":
            if offset >= self.size():
                return b""
            with self.map() as whole:
                return whole[offset : offset + size]
        data = os.pread(self.descriptor, size, offset)
        while len(data) < size and (more := os.pread(self.descriptor, size - len(data), offset + len(data))):
            data += more
        return data

    def write(self, offset: int, data: bytes | memoryview) -> None:
        """Raises ``OSError`` if there is no room, where writing to a mapping would kill the process."""
        rest = memoryview(data).cast("B")
        limits.check_file_size(offset + len(rest))
        if sys.platform == "win32":
            if rest:
                with mmap.mmap(self.descriptor, offset + len(rest)) as whole:
                    whole[offset:] = rest
            return
        while rest:
            written = os.pwrite(self.descriptor, rest, offset)
            offset, rest = offset + written, rest[written:]

    @contextlib.contextmanager
    def claim(self, number: int, patience: float) -> Iterator[None]:
        """Keep other threads and processes from claiming this number, as far as that is possible.

        The system ends a killed process's claims, and after `patience` seconds the caller goes ahead without one.
        So a claim saves work, and nothing that must be right may depend on it.
        """
        name, mine = (os.getpid(), number), object()  # a forked child must not wait for its parent's threads
        deadline, wait = time.monotonic() + patience, _SHORTEST_WAIT
        try:
            while self._claims.setdefault(name, mine) is not mine or not self._lock(number, True):
                if time.monotonic() > deadline:
                    break
                time.sleep(wait)
                wait = min(2 * wait, _LONGEST_WAIT)
            yield
        finally:
            if self._claims.get(name) is mine:
                self._lock(number, False)
                del self._claims[name]

    def _lock(self, number: int, locked: bool) -> bool:
        """False if another process has it."""
        if sys.platform != "win32":
            try:
                fcntl.lockf(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if locked else fcntl.LOCK_UN, 1, number)
            except OSError as error:  # any other error is from a file system without locks
                return not isinstance(error, BlockingIOError | PermissionError)
        return True


def _receive(duplicate: Any) -> SharedFile:
    descriptor = duplicate.detach()
    if sys.platform == "win32":
        descriptor = msvcrt.open_osfhandle(descriptor, os.O_RDWR)
    os.set_inheritable(descriptor, False)
    return SharedFile(descriptor)


class HoldsFiles:
    """Has two pickled forms: one that is good anywhere, and one for a new process, which can share its files."""

    def __init_subclass__(cls) -> None:
        reduction.ForkingPickler.register(cls, _reduce_for_multiprocessing)

    def reduce_for_child(self) -> Any:
        """As ``__reduce__``, but it may contain a `SharedFile`. ``NotImplemented`` asks for the other form."""
        raise NotImplementedError


def _reduce_for_multiprocessing(value: HoldsFiles) -> Any:
    """What is put on a queue may be read after the sender has gone, so it gets the form that is good anywhere."""
    reduced = NotImplemented if context.get_spawning_popen() is None else value.reduce_for_child()
    return value.__reduce_ex__(4) if reduced is NotImplemented else reduced
