"""A cache's samples in a directory: a folder for each format, key and length, and in it a file for each sample.

A file is a header and a pickle. The header's checksum covers the key, the length, the index and the pickle, so a file
that is unfinished, damaged or out of place is only a miss. That is why files are written where they belong, with no
lock and no temporary name that a kill would leave behind.
"""

import contextlib
import errno
import os
import re
import struct
import warnings

import xxhash

from unstall._datasets.samples import Name

_FORMAT = 1
_MAGIC = b"unstall\0"
_HEADER = struct.Struct("<8sIQ16s")  # magic, format, size, checksum
_FILES_IN_A_FOLDER = 4096
_READABLE_PART = 40  # of the key, in the folder's name
_FULL = (errno.ENOSPC, errno.EDQUOT)


class OnDisk:
    def __init__(self, directory: str | os.PathLike[str], key: str, length: int) -> None:
        self._identity = xxhash.xxh3_128_digest(ascii((key, length)).encode())
        readable = re.sub("[^A-Za-z0-9]+", "-", key)[:_READABLE_PART]
        directory = os.path.abspath(os.path.expanduser(directory))
        self.folder = os.path.join(directory, f"v{_FORMAT}-{readable}-{self._identity.hex()[:16]}")
        self._is_writable = True
        try:
            os.makedirs(directory, exist_ok=True)
        except OSError as error:
            if error.errno not in _FULL:
                raise

    def get(self, name: Name) -> bytes | None:
        try:
            with open(self._path(name), "rb", buffering=0) as file:
                header, data = file.read(_HEADER.size), file.read()
        except OSError:
            return None
        return data if header == self._header(name, data) else None

    def put(self, name: Name, data: bytes) -> None:
        """After one failure, this process writes no more."""
        if not self._is_writable:
            return
        path = self._path(name)
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "wb") as file:
                file.write(self._header(name, data))
                file.write(data)
        except OSError as error:
            self._is_writable = False
            with contextlib.suppress(OSError):
                os.unlink(path)
            text = f"unstall.cache cannot write to {self.folder}: {error.strerror}. It goes on with what is there."
            warnings.warn(text, stacklevel=2)

    def _path(self, name: Name) -> str:
        if name.number is None:
            return os.path.join(self.folder, f"x{name.digest >> 120:02x}", f"{name.digest:032x}")
        return os.path.join(self.folder, str(name.number // _FILES_IN_A_FOLDER), str(name.number))

    def _header(self, name: Name, data: bytes) -> bytes:
        checksum = xxhash.xxh3_128(self._identity + name.digest.to_bytes(16, "little"))
        checksum.update(data)
        return _HEADER.pack(_MAGIC, _FORMAT, len(data), checksum.digest())
