"""Makes the kernel refuse a system call to this process and its children, as a sandbox does."""

import ctypes
import errno
import platform
import struct
import sys

NUMBERS = {
    "x86_64": {"memfd_create": 319, "pidfd_open": 434, "madvise": 28, "shmget": 29},
    "aarch64": {"memfd_create": 279, "pidfd_open": 434, "madvise": 233, "shmget": 194},
}
IS_AVAILABLE = sys.platform == "linux" and platform.machine() in NUMBERS
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
ALLOW, FAIL = 0x7FFF0000, 0x50000
NUMBER_OFFSET, THIRD_ARGUMENT_OFFSET = 0, 32
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, MODE_FILTER = 22, 38, 2


def refuse(name, third_argument=None):
    """It cannot be undone, so call it in a process of the test's own."""
    checks = [(NUMBER_OFFSET, NUMBERS[platform.machine()][name])]
    if third_argument is not None:
        checks.append((THIRD_ARGUMENT_OFFSET, third_argument))
    steps = []
    for offset, value in checks:
        steps += [(LOAD, 0, 0, offset), (JUMP_IF_EQUAL, 1, 0, value), (RETURN, 0, 0, ALLOW)]
    steps.append((RETURN, 0, 0, FAIL | errno.ENOSYS))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert prctl(PR_SET_SECCOMP, ctypes.c_ulong(MODE_FILTER), program) == 0
