"""This process's resource limits, and how to stay within them."""

import contextlib
import errno
import io
import os
import sys
from typing import Any

import psutil

UNLIMITED = sys.maxsize
# With more to spare, neither the loader's buffers nor its threads come near the limit.
_AMPLE_ADDRESS_SPACE = 8 << 30
# Of the spare address space, for one loader's slots. A forked worker inherits the slots that exist and maps its own,
# and there may be a second loader.
_SLOTS_SHARE = 4


def soft_limit(name: str) -> int:
    """The value of a limit such as ``"RLIMIT_AS"``, or `UNLIMITED`."""
    if sys.platform == "win32":
        return UNLIMITED
    import resource

    value = resource.getrlimit(getattr(resource, name))[0]
    return UNLIMITED if value == resource.RLIM_INFINITY else value


def spare_address_space() -> int:
    limit = soft_limit("RLIMIT_AS")
    if limit != UNLIMITED:
        with contextlib.suppress(OSError, psutil.Error):
            return max(0, limit - psutil.Process().memory_info().vms)
    return limit


def is_address_space_short() -> bool:
    return spare_address_space() < _AMPLE_ADDRESS_SPACE


def mapping_budget() -> int:
    """How many bytes of shared memory one loader may have mapped in this process."""
    return spare_address_space() // _SLOTS_SHARE


def has_sparse_files() -> bool:
    """Windows writes zeros when a file is extended."""
    return sys.platform != "win32"


def check_file_size(size: int) -> None:
    """Raise the kernel's error before the kernel does, since it also sends SIGXFSZ, which may kill the process."""
    if size > soft_limit("RLIMIT_FSIZE"):
        raise OSError(errno.EFBIG, f"{os.strerror(errno.EFBIG)}: the loader needs one of {size:,} bytes")


class CheckedFile(io.FileIO):
    """A file that calls `check_file_size` before each write."""

    def write(self, data: Any) -> int:
        check_file_size(self.tell() + memoryview(data).nbytes)
        return super().write(data)
