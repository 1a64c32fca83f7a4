"""Linux's system calls and constants, however Python was built.

Python leaves out whatever the headers of its build machine lacked, and portable builds use old headers. The module
can be imported on any system, but its calls are for Linux alone.
"""

import ctypes
import errno
import mmap
import os
import platform
import sys

CLOCK_BOOTTIME = 7
EPOLLEXCLUSIVE = 1 << 28
F_ADD_SEALS = 1033
F_GET_SEALS = 1034
F_SEAL_SHRINK = 2
F_SEAL_GROW = 4
F_SEAL_WRITE = 8
MADV_REMOVE = 9
MADV_POPULATE_READ = 22
MSG_CMSG_CLOEXEC = 0x40000000
O_TMPFILE = 0o20000000 | getattr(os, "O_DIRECTORY", 0)
POLLRDHUP = 0x2000
SCHED_BATCH = 3

_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2
_IPC_PRIVATE = 0
_IPC_RMID = 0
_SHM_NORESERVE = 0o10000
# The numbers of the system calls, by machine. glibc has functions for them only since versions 2.27 and 2.36.
_SYSCALL_NUMBERS = {
    "x86_64": {"memfd_create": 319, "pidfd_open": 434},
    "aarch64": {"memfd_create": 279, "pidfd_open": 434},
    "riscv64": {"memfd_create": 279, "pidfd_open": 434},
    "ppc64le": {"memfd_create": 360, "pidfd_open": 434},
    "s390x": {"memfd_create": 350, "pidfd_open": 434},
}

if sys.platform == "linux":
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    _libc.shmget.argtypes = (ctypes.c_int, ctypes.c_size_t, ctypes.c_int)
    _libc.shmat.restype = ctypes.c_ssize_t


def memfd_create(label: str) -> int:
    """Create a file in memory, which has no path and can be sealed. Returns its descriptor."""
    return _system_call("memfd_create", label.encode(), ctypes.c_long(_MFD_CLOEXEC | _MFD_ALLOW_SEALING))


def pidfd_open(pid: int) -> int:
    """Open a descriptor that becomes readable when the process ends."""
    return _system_call("pidfd_open", ctypes.c_long(pid), ctypes.c_long(0))


def madvise(address: int, size: int, advice: int) -> int:
    """Call ``madvise`` for a range of memory. Returns the errno instead of raising, and 0 for success."""
    if _libc.madvise(address, size, advice) != 0:
        return ctypes.get_errno()
    return 0


def can_remove_pages() -> bool:
    """Whether a part of a shared file can be given back to the system. gVisor cannot do that."""
    with mmap.mmap(-1, mmap.PAGESIZE) as page:
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        return madvise(address, mmap.PAGESIZE, MADV_REMOVE) == 0


def create_segment(size: int) -> tuple[int, int]:
    """Create System V shared memory and attach it. Returns its id and its address.

    The kernel frees the segment once no process has it attached.
    """
    segment = _check_result(_libc.shmget(_IPC_PRIVATE, size, _SHM_NORESERVE | 0o600))
    try:
        return segment, attach_segment(segment)
    finally:
        _libc.shmctl(segment, _IPC_RMID, None)  # Linux still lets other processes attach it


def attach_segment(segment: int) -> int:
    """Map a System V segment into this process. Returns its address."""
    signed_address = _check_result(_libc.shmat(segment, None, 0))  # signed, so that a failure is -1
    pointer_bits = 8 * ctypes.sizeof(ctypes.c_void_p)
    return signed_address % (1 << pointer_bits)


def _system_call(name: str, *arguments: object) -> int:
    """Make a system call through the C library's function, or by its number if the library has none."""
    if hasattr(_libc, name):
        return _check_result(getattr(_libc, name)(*arguments))
    is_64_bit = sys.maxsize > 1 << 32  # a 32-bit program has other numbers than its machine's
    if not is_64_bit or platform.machine() not in _SYSCALL_NUMBERS:
        raise OSError(errno.ENOSYS, f"The C library has no {name}")
    number = _SYSCALL_NUMBERS[platform.machine()][name]
    return _check_result(_libc.syscall(ctypes.c_long(number), *arguments))


def _check_result(result: int) -> int:
    """Return the result of a C function, or raise ``OSError`` if it has failed."""
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result
