"""Lets processes that are not related, such as torchrun's ranks, agree on one shared file. Linux only.

The first to bind a name in the abstract socket namespace is the host. Others ask the kernel who that is, and open
its file through /proc. Nothing is ever sent, the host needs no thread, and the name goes when the host does.
"""

import contextlib
import os
import socket
import struct
import time
import weakref
from collections.abc import Callable

from unstall._system import use_linux_features
from unstall._transport.files import SharedFile

_CREDENTIALS = struct.Struct("iII")
# A host that has bound its name may not be listening yet.
_TRIES, _PAUSE_SECONDS = 20, 0.005
_BACKLOG = 4096  # no guest is accepted, so this is how many there can be


def agree_on_file(name: str, mine: SharedFile, is_same: Callable[[SharedFile], bool]) -> SharedFile:
    """The host's file, if it has the label of `mine` and `is_same` agrees. Otherwise `mine`, perhaps as the host."""
    if use_linux_features():
        address = f"\0unstall-{os.getuid()}-{name}"
        for _ in range(_TRIES):
            try:
                return mine if _host(address, mine) else _visit(address, mine, is_same)
            except ConnectionRefusedError:
                time.sleep(_PAUSE_SECONDS)
            except OSError:  # a sandbox, or a host that has just ended
                break
    return mine


def _host(address: str, file: SharedFile) -> bool:
    with contextlib.ExitStack() as undo:
        sign = undo.enter_context(socket.socket(socket.AF_UNIX))
        try:
            sign.bind(address)
        except OSError:
            return False
        sign.listen(_BACKLOG)
        undo.pop_all()
    weakref.finalize(file, sign.close)
    return True


def _visit(address: str, mine: SharedFile, is_same: Callable[[SharedFile], bool]) -> SharedFile:
    with socket.socket(socket.AF_UNIX) as caller:
        caller.setblocking(False)
        caller.connect(address)
        host, user, _ = _CREDENTIALS.unpack(caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    if user != os.geteuid():
        return mine
    label = os.readlink(f"/proc/self/fd/{mine.descriptor}")
    for number in os.listdir(f"/proc/{host}/fd"):
        with contextlib.suppress(FileNotFoundError):
            path = f"/proc/{host}/fd/{number}"
            if os.readlink(path) == label:
                theirs = SharedFile(os.open(path, os.O_RDWR))
                if not os.path.sameopenfile(theirs.descriptor, mine.descriptor) and is_same(theirs):
                    return theirs
    return mine
