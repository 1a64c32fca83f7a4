"""Blocks of bytes that never change, held once for all the processes of a machine."""

import contextlib
import errno
import io
import logging
import mmap
import pickle
import weakref
from typing import Any, SupportsIndex

import xxhash

from unstall._inspect.kinds import NotInspected
from unstall._system import kernel, use_linux_features
from unstall._system.causes import limit_behind
from unstall._transport.files import HoldsFiles, SharedFile
from unstall._transport.rendezvous import agree_on_file

_LOG = logging.getLogger("unstall")
_FILE_LABEL = "unstall-packed-list"
# A file costs up to three descriptors, of a usual limit of 1,024. Blocks without one are ordinary bytes, which forked
# workers and unstall's spawned ones share all the same.
_MIN_BYTES_FOR_FILE = 64 << 10
_MAX_FILES = 100
_COMPARED_BYTES_AT_ONCE = 1 << 20

_open_files: "weakref.WeakSet[SharedFile]" = weakref.WeakSet()


class SharedBytes(HoldsFiles, NotInspected):
    """A block of read-only bytes, in `data`. It lives for as long as any ``PackedList`` uses it.

    A large block maps a shared file, which a new process can map too.
    """

    def __init__(self, source: SharedFile | bytes | memoryview) -> None:
        self._file: SharedFile | None = None
        self.data: mmap.mmap | bytes | memoryview
        if isinstance(source, SharedFile):
            self._file = source
            self.data = source.map()
        else:
            self.data = source

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        if int(protocol) >= 5:
            return restore, (pickle.PickleBuffer(self.data),)
        return restore, (bytes(self.data),)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SharedBytes":
        return self

    def reduce_for_child(self) -> Any:
        """Pass the file on, if there is one. A block that came beside a pickle is first copied to a file, if it may."""
        if isinstance(self.data, memoryview) and self._file is None:
            self._file = _copy_to_block(self.data)._file
        if self._file is None:
            return NotImplemented
        return SharedBytes, (self._file,)


def restore(data: Any) -> SharedBytes:
    """Rebuild a pickled block. Stored format: users' pickles hold this function's path.

    Bytes from the pickle itself move to shared memory. A buffer that came beside the pickle is used where it lies.
    """
    if type(data) is bytes:
        return _copy_to_block(data)
    return SharedBytes(memoryview(data).cast("B").toreadonly())


def _copy_to_block(data: bytes | memoryview) -> SharedBytes:
    writer = SharedBytesWriter()
    writer.write(data)
    return writer.finish()


class SharedBytesWriter:
    """Builds one block, and is dropped after `finish`.

    It starts in private memory, and moves to a shared file once the block is large enough. If a limit of the system
    stops that, it moves back for good.
    """

    def __init__(self) -> None:
        self.size = 0
        self._private = io.BytesIO()
        self._file: SharedFile | None = None
        self._may_use_file = True
        self._hasher = xxhash.xxh3_128()

    def write(self, data: bytes | memoryview) -> None:
        """Append to the block."""
        try:
            self._append(data)
        except OSError as error:
            if error.errno not in (errno.EFBIG, errno.EMFILE):
                raise
            _LOG.warning("A PackedList is kept in private memory, which only forks share. %s", limit_behind(error))
            self._move_to_private_memory()
            self._append(data)
        self._hasher.update(data)
        self.size += len(data)

    def finish(self) -> SharedBytes:
        """The finished block. If another process of this user's has made the same bytes, its file is used instead."""
        if self._file is None:
            return SharedBytes(self._private.getvalue())
        file = self._file
        if use_linux_features():
            file = _share_with_other_processes(file, name=self._hasher.hexdigest())
        _open_files.add(file)
        return SharedBytes(file)

    def _append(self, data: bytes | memoryview) -> None:
        is_large = self.size + len(data) >= _MIN_BYTES_FOR_FILE
        can_open_file = self._may_use_file and len(_open_files) < _MAX_FILES
        if self._file is None and is_large and can_open_file:
            file = SharedFile.create(_FILE_LABEL)
            file.write(0, self._private.getvalue())
            self._file = file
        if self._file is None:
            self._private.write(data)
        else:
            self._file.write(self.size, data)

    def _move_to_private_memory(self) -> None:
        if self._file is not None:
            self._private = io.BytesIO(self._file.read(0, self.size))
            self._private.seek(self.size)
        self._file = None
        self._may_use_file = False


def _share_with_other_processes(file: SharedFile, name: str) -> SharedFile:
    """Seal the file, and return an equal one that another process offers under this name, or else offer this one."""

    def can_replace_file(offered: SharedFile) -> bool:
        return _is_sealed(offered) and _have_same_bytes(file, offered)

    _seal(file)
    return agree_on_file(name, file, can_replace_file)


def _seal(file: SharedFile) -> None:
    """Ask the kernel to refuse any further change to the file."""
    import fcntl  # Windows has none

    seals = kernel.F_SEAL_WRITE | kernel.F_SEAL_SHRINK | kernel.F_SEAL_GROW
    with contextlib.suppress(OSError):
        fcntl.fcntl(file.descriptor, kernel.F_ADD_SEALS, seals)


def _is_sealed(file: SharedFile) -> bool:
    import fcntl

    return bool(fcntl.fcntl(file.descriptor, kernel.F_GET_SEALS) & kernel.F_SEAL_WRITE)


def _have_same_bytes(first: SharedFile, second: SharedFile) -> bool:
    if first.size() != second.size():
        return False
    for start in range(0, first.size(), _COMPARED_BYTES_AT_ONCE):
        if first.read(start, _COMPARED_BYTES_AT_ONCE) != second.read(start, _COMPARED_BYTES_AT_ONCE):
            return False
    return True
