"""Shared memory that does not live in /dev/shm, and whose mappings hold no descriptor."""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import sys
from collections import defaultdict, deque
from collections.abc import Callable
from multiprocessing.util import Finalize
from typing import NamedTuple

from unstall._system import kernel, limits

PAGE = mmap.PAGESIZE
_SEGMENT = "segment:"  # and then its id
_MAPPINGS_KEPT = 256

_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200

if sys.platform != "win32":
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_void_p
    _libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    _libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    _libc.shmdt.argtypes = (ctypes.c_void_p,)


def view_of(address: int, size: int) -> memoryview:
    """The bytes at an address. The caller keeps their owner alive."""
    view: memoryview = _view(address, size, _WRITABLE) if size else memoryview(bytearray())
    return view


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def round_up_finely(size: int) -> int:
    """To one of four steps between two powers of two."""
    return round_up(size, 1 << max(0, size.bit_length() - 3))


class Block(NamedTuple):
    """A stretch of shared memory, by a name that every worker can open. A name always means the same stretch."""

    name: int | str  # an offset in the store's memfd, the path of a file, or a System V segment
    size: int


class Mapping:
    """One process's view of a block, which ends with this object. Pages take memory only once they are written."""

    # Defaults of the class, since Ctrl-C may interrupt the constructor.
    after_unmap: Callable[[], object] | None = None
    _unmap: Callable[[], object] | None = None

    def __init__(self, address: int, size: int, unmap: Callable[[], object]) -> None:
        self.address = address
        self.size = size
        self._unmap = unmap
        self._entered = 0

    def __del__(self, suppress: type[contextlib.suppress] = contextlib.suppress) -> None:
        unmap = self._unmap
        self._unmap = None
        if unmap is not None:
            unmap()
        if self.after_unmap is not None:
            with suppress(Exception):  # as the interpreter ends, the modules that it needs may be gone
                self.after_unmap()

    def prepare(self, start: int, stop: int) -> None:
        """As `populate`, for a block that is filled from the front. It costs nothing the second time."""
        if stop > self._entered:
            self.populate(max(start, self._entered), stop)
            self._entered = stop

    def populate(self, start: int, stop: int) -> None:
        """Map pages that are about to be written in one call, which is cheaper than a fault for each."""
        start = start // PAGE * PAGE
        if sys.platform != "linux":
            return
        error = kernel.madvise(self.address + start, stop - start, kernel.MADV_POPULATE_READ)
        if error in (errno.ENOMEM, errno.EFAULT):  # a write would end in a bus error
            raise MemoryError(
                f"Could not get {stop - start:,} more bytes of shared memory for a batch: the memory is used up, "
                "or the disk that holds it. A smaller batch_size or max_buffer_bytes needs less."
            )

    def release(self, start: int, stop: int) -> None:
        """Give the whole pages in a range back to the system. Where that cannot be done, they keep their bytes."""
        start, stop = round_up(start, PAGE), stop // PAGE * PAGE
        if start < stop and sys.platform == "linux" and self._unmap is not None:  # in a cycle, it may be gone
            kernel.madvise(self.address + start, stop - start, kernel.MADV_REMOVE)


def open_block(block: Block, memfd: int | None) -> Mapping:
    if isinstance(block.name, int):
        assert memfd is not None
        return _map_file(memfd, block.name, block.size)
    if block.name.startswith(_SEGMENT):
        try:
            address = kernel.attach_segment(int(block.name.removeprefix(_SEGMENT)))
        except OSError as error:
            raise _cannot_map(block.size, error.errno or 0) from None
        return _segment_at(address, block.size)
    with open(block.name, "r+b") as file:
        return _map_file(file.fileno(), 0, block.size)


def _create_segment(size: int) -> tuple[Block, Mapping]:
    """Linux only. Other processes can open the block for as long as any has it mapped."""
    try:
        segment, address = kernel.create_segment(size)
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise _cannot_map(size, errno.ENOMEM) from None
        raise
    return Block(f"{_SEGMENT}{segment}", size), _segment_at(address, size)


def _segment_at(address: int, size: int) -> Mapping:
    return Mapping(address, size, functools.partial(_libc.shmdt, address))


def _map_file(descriptor: int, offset: int, size: int) -> Mapping:
    if sys.platform == "win32":
        whole = mmap.mmap(descriptor, size, offset=offset)
        return Mapping(ctypes.addressof(ctypes.c_char.from_buffer(whole)), size, whole.close)
    # The mmap module would keep a descriptor open for each mapping.
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, offset)
    if address == ctypes.c_void_p(-1).value:
        raise _cannot_map(size, ctypes.get_errno())
    return Mapping(address, size, functools.partial(_libc.munmap, address, size))


def _cannot_map(size: int, error: int) -> MemoryError:
    return MemoryError(f"Could not map {size:,} bytes of shared memory for a batch: {os.strerror(error)}")


class Mappings:
    """The blocks that a worker used last, which stay mapped since their slots come round again. It owns them."""

    def __init__(self, memfd: int | None) -> None:
        self._memfd = memfd
        self._kept: dict[int | str, Mapping] = {}  # the one that was used last comes last
        self._most_bytes = limits.mapping_budget()

    def open(self, block: Block) -> Mapping:
        mapping = self._kept.pop(block.name, None)
        if mapping is None:
            self._make_room(block.size)
            mapping = open_block(block, self._memfd)
        self._kept[block.name] = mapping
        return mapping

    def _make_room(self, size: int) -> None:
        total = size + sum(mapping.size for mapping in self._kept.values())
        while self._kept and (len(self._kept) >= _MAPPINGS_KEPT or total > self._most_bytes):
            total -= self._kept.pop(next(iter(self._kept))).size


class MemfdStore:
    """Blocks cut from one sparse, nameless file, which the kernel frees however the processes end. An arena owns it.

    Once the file is as long as RLIMIT_FSIZE allows, further blocks are System V segments, which are no files.
    """

    def __init__(self) -> None:
        self.memfd = kernel.memfd_create("unstall-batches")
        self.close = Finalize(self, os.close, (self.memfd,))
        self._end = 0
        self._can_remove_pages = kernel.can_remove_pages()
        # A new range is quicker to fill, so old ones serve again only if they keep their memory, or under a limit.
        self._recycles = not self._can_remove_pages or limits.soft_limit("RLIMIT_FSIZE") != limits.UNLIMITED
        self._discarded: defaultdict[int, deque[Block]] = defaultdict(deque)  # by size

    def create(self, size: int) -> tuple[Block, Mapping]:
        """The block may hold old bytes."""
        if self._discarded.get(size):
            block = self._discarded[size].pop()
            return block, open_block(block, self.memfd)
        try:
            limits.check_file_size(self._end + size)
        except OSError:
            with contextlib.suppress(OSError):
                return _create_segment(size)
            raise
        os.ftruncate(self.memfd, self._end + size)
        block = Block(self._end, size)
        mapping = open_block(block, self.memfd)
        self._end += size
        return block, mapping

    def can_lend_many(self, block: Block) -> bool:
        """A kept batch must cost only its own pages. Segments are few: 4,096 for a whole machine."""
        return self._can_remove_pages and isinstance(block.name, int)

    def discard(self, block: Block) -> None:
        if self._recycles and isinstance(block.name, int):
            self._discarded[block.size].append(block)
