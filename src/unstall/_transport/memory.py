"""Shared memory that does not live in /dev/shm, and whose mappings hold no descriptor."""

import contextlib
import ctypes
import errno
import itertools
import mmap
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.util import Finalize
from typing import NamedTuple

PAGE = mmap.PAGESIZE
_MADV_REMOVE = 9
_MADV_POPULATE_READ = 22

_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200

if sys.platform != "win32":
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_void_p
    _libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    _libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    _libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def view_of(address: int, size: int) -> memoryview:
    """The bytes at an address. The caller keeps their owner alive."""
    view: memoryview = _view(address, size, _WRITABLE) if size else memoryview(bytearray())
    return view


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Block(NamedTuple):
    """A stretch of shared memory, by a name that every worker can open and that is never used again."""

    name: int | str  # an offset in the store's memfd, or the path of a file
    size: int


class Mapping:
    """One process's view of a block. Pages take memory only once they are written."""

    def __init__(self, descriptor: int, offset: int, size: int) -> None:
        self._unmap: Callable[[], object] | None = None
        self.size = size
        self._entered = 0
        if sys.platform == "win32":
            self._map = mmap.mmap(descriptor, size, offset=offset)
            self.address: int = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        else:  # the mmap module would keep a descriptor open for each mapping
            address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, offset)
            if address == ctypes.c_void_p(-1).value:
                reason = os.strerror(ctypes.get_errno())
                raise MemoryError(f"Could not map {size:,} bytes of shared memory for a batch: {reason}")
            self.address: int = address
            munmap = _libc.munmap
            self._unmap = lambda: munmap(address, size)

    def __del__(self) -> None:
        unmap, self._unmap = self._unmap, None
        if unmap is not None:
            unmap()

    def prepare(self, start: int, stop: int) -> None:
        """As `populate`, for a block that is filled from the front. It costs nothing the second time."""
        if stop > self._entered:
            self.populate(max(start, self._entered), stop)
            self._entered = stop

    def populate(self, start: int, stop: int) -> None:
        """Map pages that are about to be written in one call, which is cheaper than a fault for each."""
        start = start // PAGE * PAGE
        failed = sys.platform == "linux" and _libc.madvise(self.address + start, stop - start, _MADV_POPULATE_READ)
        if failed and ctypes.get_errno() in (errno.ENOMEM, errno.EFAULT):  # a write would end in a bus error
            raise MemoryError(
                f"Could not get {stop - start:,} more bytes of shared memory for a batch: the memory is used up, "
                "or the disk that holds it. A smaller batch_size or max_buffer_bytes needs less."
            )

    def release(self, start: int, stop: int) -> None:
        """Give the whole pages in a range back to the system, for every process that maps them."""
        start, stop = round_up(start, PAGE), stop // PAGE * PAGE
        if start < stop and sys.platform == "linux" and self._unmap is not None:  # in a cycle, it may be gone
            _libc.madvise(self.address + start, stop - start, _MADV_REMOVE)


def open_block(block: Block, memfd: int | None) -> Mapping:
    if isinstance(block.name, int):
        assert memfd is not None
        return Mapping(memfd, block.name, block.size)
    with open(block.name, "r+b") as file:
        return Mapping(file.fileno(), 0, block.size)


class MemfdStore:
    """Blocks cut from one sparse, nameless file, which the kernel frees however the processes end."""

    def __init__(self) -> None:
        self.memfd = os.memfd_create("unstall-batches")
        self._end = 0
        self.close = Finalize(self, os.close, (self.memfd,))

    def create(self, size: int) -> Block:
        os.ftruncate(self.memfd, self._end + size)
        self._end += size
        return Block(self._end - size, size)

    def forget(self, block: Block) -> None:
        """Nothing to do: a block is only a range."""


class FileStore:
    """The portable store: one temporary file for each block."""

    memfd = None

    def __init__(self) -> None:
        self.folder = tempfile.mkdtemp(prefix="unstall-")
        self._numbers = itertools.count()
        self.close = Finalize(self, shutil.rmtree, (self.folder, True), exitpriority=0)

    def create(self, size: int) -> Block:
        path = os.path.join(self.folder, str(next(self._numbers)))
        with open(path, "wb") as file:
            file.truncate(size)
        return Block(path, size)

    def forget(self, block: Block) -> None:
        with contextlib.suppress(OSError):  # Windows keeps a file that is still mapped
            os.unlink(block.name)  # type: ignore[arg-type]
