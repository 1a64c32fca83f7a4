"""Shared memory that does not live in /dev/shm, and whose mappings hold no descriptor.

A `Block` names a stretch of it, and can be sent to another process. A `Mapping` is one process's view of a block.
"""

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
_SEGMENT_PREFIX = "segment:"  # the name of a System V segment is this, and then its id
_MAX_CACHED_MAPPINGS = 256

_memoryview_from_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_PYBUF_WRITE = 0x200
_MAP_FAILED = ctypes.c_void_p(-1).value

if sys.platform != "win32":
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_void_p
    _libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    _libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    _libc.shmdt.argtypes = (ctypes.c_void_p,)


def view_of(address: int, size: int) -> memoryview:
    """A writable view of the bytes at an address. The caller must keep their owner alive."""
    if not size:  # the address of an empty tensor may be null
        return memoryview(bytearray())
    view: memoryview = _memoryview_from_memory(address, size, _PYBUF_WRITE)
    return view


def round_up(size: int, unit: int) -> int:
    """Round up to a multiple of `unit`."""
    return -(-size // unit) * unit


def round_up_to_power_of_two(size: int) -> int:
    """Round a positive size up to a power of two."""
    return 1 << (size - 1).bit_length()


def round_up_finely(size: int) -> int:
    """Round up to one of four equal steps between two powers of two, which adds less than a quarter."""
    step = 1 << max(0, size.bit_length() - 3)
    return round_up(size, step)


class Block(NamedTuple):
    """A stretch of shared memory, by a name that every worker can open. A name always means the same stretch."""

    name: int | str  # an offset in the store's memfd, the path of a file, or the name of a System V segment
    size: int


class Mapping:
    """One process's view of a block, which is unmapped when this object dies.

    The arena owns those of its slots, and `Mappings` those of a worker's tasks. Pages take memory only once written.
    """

    # These are defaults of the class, since Ctrl-C may interrupt the constructor and `__del__` still runs.
    after_unmap: Callable[[], object] | None = None
    _unmap: Callable[[], object] | None = None

    def __init__(self, address: int, size: int, unmap: Callable[[], object]) -> None:
        self.address = address
        self.size = size
        self._unmap = unmap
        self._prepared_until = 0

    def __del__(self, suppress: type[contextlib.suppress] = contextlib.suppress) -> None:
        unmap = self._unmap
        self._unmap = None
        if unmap is not None:
            unmap()
        if self.after_unmap is not None:
            with suppress(Exception):  # as the interpreter ends, the modules that it needs may be gone
                self.after_unmap()

    def prepare(self, start: int, stop: int) -> None:
        """Like `populate`, for a block that is filled from the front. It skips all that lies before an earlier stop."""
        if stop > self._prepared_until:
            self.populate(max(start, self._prepared_until), stop)
            self._prepared_until = stop

    def populate(self, start: int, stop: int) -> None:
        """Map the pages of a range that is about to be written. One call is cheaper than a fault for each page.

        It raises ``MemoryError`` where a write would end in a bus error. It does nothing except on Linux.
        """
        if sys.platform != "linux":
            return
        start = start // PAGE * PAGE
        error_number = kernel.madvise(self.address + start, stop - start, kernel.MADV_POPULATE_READ)
        if error_number in (errno.ENOMEM, errno.EFAULT):
            raise MemoryError(
                f"Could not get {stop - start:,} more bytes of shared memory for a batch: the memory is used up, "
                "or the disk that holds it. A smaller batch_size or max_buffer_bytes needs less."
            )

    def release(self, start: int, stop: int) -> None:
        """Give the whole pages in a range back to the system. Where that cannot be done, they keep their bytes."""
        start = round_up(start, PAGE)
        stop = stop // PAGE * PAGE
        is_mapped = self._unmap is not None  # in a reference cycle, the collector may have run `__del__` already
        if start < stop and sys.platform == "linux" and is_mapped:
            kernel.madvise(self.address + start, stop - start, kernel.MADV_REMOVE)


def open_block(block: Block, memfd: int | None) -> Mapping:
    """Map a block into this process. `memfd` is the descriptor of the store that made it, if that has one."""
    if isinstance(block.name, int):
        assert memfd is not None
        return _map_file(memfd, offset=block.name, size=block.size)
    if block.name.startswith(_SEGMENT_PREFIX):
        segment = int(block.name.removeprefix(_SEGMENT_PREFIX))
        try:
            address = kernel.attach_segment(segment)
        except OSError as error:
            raise _mapping_error(block.size, error.errno or 0) from None
        return _segment_mapping(address, block.size)
    with open(block.name, "r+b") as file:
        return _map_file(file.fileno(), offset=0, size=block.size)


def _create_segment(size: int) -> tuple[Block, Mapping]:
    """Make a block of System V memory, on Linux. Other processes can open it for as long as any has it mapped."""
    try:
        segment, address = kernel.create_segment(size)
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise _mapping_error(size, errno.ENOMEM) from None
        raise
    return Block(f"{_SEGMENT_PREFIX}{segment}", size), _segment_mapping(address, size)


def _segment_mapping(address: int, size: int) -> Mapping:
    return Mapping(address, size, unmap=functools.partial(_libc.shmdt, address))


def _map_file(descriptor: int, *, offset: int, size: int) -> Mapping:
    if sys.platform == "win32":
        mapped = mmap.mmap(descriptor, size, offset=offset)
        return Mapping(ctypes.addressof(ctypes.c_char.from_buffer(mapped)), size, unmap=mapped.close)
    # The mmap module would keep a descriptor open for each mapping.
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, offset)
    if address == _MAP_FAILED:
        raise _mapping_error(size, ctypes.get_errno())
    return Mapping(address, size, unmap=functools.partial(_libc.munmap, address, size))


def _mapping_error(size: int, error_number: int) -> MemoryError:
    return MemoryError(f"Could not map {size:,} bytes of shared memory for a batch: {os.strerror(error_number)}")


class Mappings:
    """Keeps mapped the blocks that a worker used last, since the arena hands the same ones out again.

    Each worker has one for its whole life.
    """

    def __init__(self, memfd: int | None) -> None:
        self._memfd = memfd
        self._cached: dict[int | str, Mapping] = {}  # by the block's name; the one that was used last comes last
        self._max_bytes = limits.mapping_budget()

    def open(self, block: Block) -> Mapping:
        """Return this process's mapping of a block, and make one if there is none."""
        mapping = self._cached.pop(block.name, None)
        if mapping is None:
            self._make_room(block.size)
            mapping = open_block(block, self._memfd)
        self._cached[block.name] = mapping
        return mapping

    def _make_room(self, size: int) -> None:
        """Drop the least recently used mappings, until a new one of this size is within the limits."""
        total = size + sum(mapping.size for mapping in self._cached.values())
        while self._cached and (len(self._cached) >= _MAX_CACHED_MAPPINGS or total > self._max_bytes):
            oldest = next(iter(self._cached))
            total -= self._cached.pop(oldest).size


class MemfdStore:
    """Cuts blocks from one sparse, nameless file, which the kernel frees however the processes end. An arena owns it.

    Once the file is as long as RLIMIT_FSIZE allows, further blocks are System V segments, which are not files.
    """

    def __init__(self) -> None:
        self.memfd = kernel.memfd_create("unstall-batches")
        self.close = Finalize(self, os.close, (self.memfd,))
        self._file_size = 0
        self._can_remove_pages = kernel.can_remove_pages()
        # A new range is quicker to fill, so old ones serve again only if they keep their memory, or under a limit.
        self._recycles = not self._can_remove_pages or limits.soft_limit("RLIMIT_FSIZE") != limits.UNLIMITED
        self._discarded: defaultdict[int, deque[Block]] = defaultdict(deque)  # by size

    def create(self, size: int) -> tuple[Block, Mapping]:
        """Provide a block of this size, and map it. It may hold old data."""
        if self._discarded.get(size):
            block = self._discarded[size].pop()
            return block, open_block(block, self.memfd)
        try:
            limits.check_file_size(self._file_size + size)
        except OSError:
            with contextlib.suppress(OSError):  # if this fails too, the limit on files is the error to report
                return _create_segment(size)
            raise
        os.ftruncate(self.memfd, self._file_size + size)
        block = Block(self._file_size, size)
        mapping = open_block(block, self.memfd)
        self._file_size += size
        return block, mapping

    def can_lend_many(self, block: Block) -> bool:
        """Whether the user may keep batches in thousands of blocks like this one.

        For that, a kept batch must cost only its own pages. And it must not be a segment: a whole machine has 4,096.
        """
        return self._can_remove_pages and isinstance(block.name, int)

    def discard(self, block: Block) -> None:
        """Take back a block that no process will write to again."""
        if self._recycles and isinstance(block.name, int):
            self._discarded[block.size].append(block)
