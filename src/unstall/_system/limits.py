"""This process's resource limits, and how to stay within them."""

import contextlib
import errno
import io
import os
import sys
from typing import Any

import psutil

UNLIMITED = sys.maxsize
# With this much address space left, neither the loader's buffers nor its threads come near the limit.
_AMPLE_ADDRESS_SPACE = 8 << 30
# One loader's slots may take a quarter of the address space that is left. A forked worker inherits the slots that exist
# and maps its own, and there may be a second loader.
_ADDRESS_SPACE_DIVISOR = 4


def soft_limit(name: str) -> int:
    """The value of a limit such as ``"RLIMIT_AS"``, or `UNLIMITED`."""
    if sys.platform == "win32":
        return UNLIMITED
    import resource

    soft, _ = resource.getrlimit(getattr(resource, name))
    if soft == resource.RLIM_INFINITY:
        return UNLIMITED
    return soft


def _free_address_space() -> int:
    """How many more bytes this process may map. It is the whole limit if the present use cannot be read."""
    limit = soft_limit("RLIMIT_AS")
    if limit != UNLIMITED:
        with contextlib.suppress(OSError, psutil.Error):
            return max(0, limit - psutil.Process().memory_info().vms)
    return limit


def is_address_space_short() -> bool:
    """Whether ``RLIMIT_AS`` is so near that the loader must be sparing with mappings and threads."""
    return _free_address_space() < _AMPLE_ADDRESS_SPACE


def mapping_budget() -> int:
    """How many bytes of shared memory one loader may have mapped in this process."""
    return _free_address_space() // _ADDRESS_SPACE_DIVISOR


def has_sparse_files() -> bool:
    """Whether the unwritten parts of a file cost nothing. Windows writes zeros when a file is extended."""
    return sys.platform != "win32"


def check_file_size(size: int) -> None:
    """Raise ``OSError`` if ``RLIMIT_FSIZE`` allows no file of this size.

    The kernel would give the same error, but it also sends SIGXFSZ, which may kill the process.
    """
    if size > soft_limit("RLIMIT_FSIZE"):
        raise OSError(errno.EFBIG, f"{os.strerror(errno.EFBIG)}: the loader needs one of {size:,} bytes")


class CheckedFile(io.FileIO):
    """A file that calls `check_file_size` before each write."""

    def write(self, data: Any) -> int:
        check_file_size(self.tell() + memoryview(data).nbytes)
        return super().write(data)
