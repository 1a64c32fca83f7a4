"""A cache's samples in a directory: a folder for each format, key and length, and in it a file for each sample.

A file is a header and a pickle. The header's checksum covers the key, the length, the index and the pickle, so a file
that is unfinished, damaged or out of place is only a miss. That is why files are written where they belong, with no
lock and no temporary name that a kill would leave behind.

Stored format: later runs and later versions read these folders and files.
"""

import contextlib
import errno
import os
import re
import struct
import warnings

import xxhash

from unstall._datasets.samples import SampleId

_FORMAT = 1
_MAGIC = b"unstall\0"
_HEADER = struct.Struct("<8sIQ16s")  # magic, format, size, checksum
_FILES_PER_FOLDER = 4096
_MAX_KEY_LENGTH_IN_NAME = 40  # so much of the key shows in the folder's name
_DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT)


class OnDisk:
    """The folder of one key and length. A `Store` owns it, and the files outlive them both.

    Stored format: users' pickles hold this class's path, and the attributes `_identity`, `folder` and `_is_writable`.
    """

    def __init__(self, directory: str | os.PathLike[str], key: str, length: int) -> None:
        self._identity = xxhash.xxh3_128_digest(ascii((key, length)).encode())
        readable_key = re.sub("[^A-Za-z0-9]+", "-", key)[:_MAX_KEY_LENGTH_IN_NAME]
        directory = os.path.abspath(os.path.expanduser(directory))
        self.folder = os.path.join(directory, f"v{_FORMAT}-{readable_key}-{self._identity.hex()[:16]}")
        self._is_writable = True
        try:
            os.makedirs(directory, exist_ok=True)
        except OSError as error:
            if error.errno not in _DISK_FULL_ERRORS:  # `put` will warn of those
                raise

    def get(self, sample_id: SampleId) -> bytes | None:
        """The sample's bytes, or None if its file is absent or does not match its header."""
        try:
            with open(self._path_of(sample_id), "rb", buffering=0) as file:
                header = file.read(_HEADER.size)
                data = file.read()
        except OSError:
            return None
        if header != self._header_for(sample_id, data):
            return None
        return data

    def put(self, sample_id: SampleId, data: bytes) -> None:
        """Write a sample's file. At the first failure this process warns, and then writes no more."""
        if not self._is_writable:
            return
        path = self._path_of(sample_id)
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "wb") as file:
                file.write(self._header_for(sample_id, data))
                file.write(data)
        except OSError as error:
            self._is_writable = False
            with contextlib.suppress(OSError):
                os.unlink(path)
            message = f"unstall.cache cannot write to {self.folder}: {error.strerror}. It goes on with what is there."
            warnings.warn(message, stacklevel=2)

    def _path_of(self, sample_id: SampleId) -> str:
        position, digest = sample_id
        if position is None:
            first_byte = digest >> 120
            return os.path.join(self.folder, f"x{first_byte:02x}", f"{digest:032x}")
        return os.path.join(self.folder, str(position // _FILES_PER_FOLDER), str(position))

    def _header_for(self, sample_id: SampleId, data: bytes) -> bytes:
        checksum = xxhash.xxh3_128(self._identity + sample_id.digest.to_bytes(16, "little"))
        checksum.update(data)
        return _HEADER.pack(_MAGIC, _FORMAT, len(data), checksum.digest())
