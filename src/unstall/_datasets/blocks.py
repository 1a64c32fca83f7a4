"""Bytes that never change, held once for all the processes of a machine."""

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
_LABEL = "unstall-packed-list"
# A file costs up to three descriptors, of a usual limit of 1,024. Blocks without one are ordinary bytes, which forked
# workers and unstall's spawned ones share all the same.
_SMALLEST_IN_A_FILE = 64 << 10
_MOST_FILES = 100
_COMPARED_AT_ONCE = 1 << 20

_files: "weakref.WeakSet[SharedFile]" = weakref.WeakSet()


class SharedBytes(HoldsFiles, NotInspected):
    def __init__(self, source: SharedFile | bytes | memoryview) -> None:
        self._file = source if isinstance(source, SharedFile) else None
        self.data: mmap.mmap | bytes | memoryview = source.map() if isinstance(source, SharedFile) else source

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return restore, (pickle.PickleBuffer(self.data) if int(protocol) >= 5 else bytes(self.data),)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SharedBytes":
        return self

    def reduce_for_child(self) -> Any:
        if isinstance(self.data, memoryview) and self._file is None:
            self._file = _copy(self.data)._file
        return NotImplemented if self._file is None else (SharedBytes, (self._file,))


def restore(data: Any) -> SharedBytes:
    """Bytes from a pickle's own stream move to shared memory. A buffer that came beside it is used where it lies."""
    return _copy(data) if type(data) is bytes else SharedBytes(memoryview(data).cast("B").toreadonly())


def _copy(data: bytes | memoryview) -> SharedBytes:
    writer = SharedBytesWriter()
    writer.write(data)
    return writer.finish()


class SharedBytesWriter:
    def __init__(self) -> None:
        self.size = 0
        self._private = io.BytesIO()
        self._file: SharedFile | None = None
        self._may_use_file = True
        self._hash = xxhash.xxh3_128()

    def write(self, data: bytes | memoryview) -> None:
        try:
            self._write(data)
        except OSError as error:
            if error.errno not in (errno.EFBIG, errno.EMFILE):
                raise
            _LOG.warning("A PackedList is kept in private memory, which only forks share. %s", limit_behind(error))
            self._leave_file()
            self._write(data)
        self._hash.update(data)
        self.size += len(data)

    def _write(self, data: bytes | memoryview) -> None:
        is_large = self.size + len(data) >= _SMALLEST_IN_A_FILE
        if self._file is None and self._may_use_file and is_large and len(_files) < _MOST_FILES:
            file = SharedFile.create(_LABEL)
            file.write(0, self._private.getvalue())
            self._file = file
        if self._file is None:
            self._private.write(data)
        else:
            self._file.write(self.size, data)

    def _leave_file(self) -> None:
        if self._file is not None:
            self._private = io.BytesIO(self._file.read(0, self.size))
            self._private.seek(self.size)
        self._file = None
        self._may_use_file = False

    def finish(self) -> SharedBytes:
        """If another process of this user's has made the same bytes, they are used instead."""
        if self._file is None:
            return SharedBytes(self._private.getvalue())
        file = mine = self._file
        if use_linux_features():
            _seal(mine)
            file = agree_on_file(
                self._hash.hexdigest(), mine, lambda theirs: _is_sealed(theirs) and _are_equal(mine, theirs)
            )
        _files.add(file)
        return SharedBytes(file)


def _seal(file: SharedFile) -> None:
    import fcntl

    with contextlib.suppress(OSError):
        fcntl.fcntl(
            file.descriptor, kernel.F_ADD_SEALS, kernel.F_SEAL_WRITE | kernel.F_SEAL_SHRINK | kernel.F_SEAL_GROW
        )


def _is_sealed(file: SharedFile) -> bool:
    import fcntl

    return bool(fcntl.fcntl(file.descriptor, kernel.F_GET_SEALS) & kernel.F_SEAL_WRITE)


def _are_equal(one: SharedFile, other: SharedFile) -> bool:
    starts = range(0, one.size(), _COMPARED_AT_ONCE)
    return one.size() == other.size() and all(
        one.read(start, _COMPARED_AT_ONCE) == other.read(start, _COMPARED_AT_ONCE) for start in starts
    )
