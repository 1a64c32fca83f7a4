"""Lets processes that are not related, such as torchrun's ranks, agree on one shared file. Linux only.

The first to bind a name in the abstract socket namespace is the owner. The others ask the kernel who that is, and open
its file through /proc. Nothing is ever sent, the owner needs no thread, and the name goes when the owner does.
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

_PEER_CREDENTIALS = struct.Struct("iII")  # a pid, a user id and a group id
# An owner that has bound its name may not be listening yet.
_MAX_TRIES = 20
_PAUSE_SECONDS = 0.005
_BACKLOG = 4096  # no connection is ever accepted, so this is how many there can be


def agree_on_file(name: str, mine: SharedFile, is_same: Callable[[SharedFile], bool]) -> SharedFile:
    """Return the file that this user's processes share under `name`.

    The first process to ask becomes the owner, and gets back `mine`. A later one gets the owner's file, if that has the
    same label as `mine` and `is_same` accepts it. In every other case the result is `mine`.
    """
    if not use_linux_features():
        return mine
    address = f"\0unstall-{os.getuid()}-{name}"
    for _ in range(_MAX_TRIES):
        try:
            if _become_owner(address, mine):
                return mine
            return _open_owners_file(address, mine, is_same)
        except ConnectionRefusedError:
            time.sleep(_PAUSE_SECONDS)
        except OSError:  # a sandbox, or an owner that has just ended
            break
    return mine


def _become_owner(address: str, file: SharedFile) -> bool:
    """Bind the address for as long as `file` lives. Returns False if it cannot be bound, as when it is taken."""
    with contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        try:
            listener.bind(address)
        except OSError:
            return False
        listener.listen(_BACKLOG)
        cleanup.pop_all()
    weakref.finalize(file, listener.close)
    return True


def _open_owners_file(address: str, mine: SharedFile, is_same: Callable[[SharedFile], bool]) -> SharedFile:
    """Look among the owner's open files for the one that matches `mine`. Returns `mine` if there is none."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        connection.connect(address)
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
    owner_pid, owner_uid, _ = _PEER_CREDENTIALS.unpack(credentials)
    if owner_uid != os.geteuid():
        return mine
    label = os.readlink(f"/proc/self/fd/{mine.descriptor}")
    for descriptor in os.listdir(f"/proc/{owner_pid}/fd"):
        path = f"/proc/{owner_pid}/fd/{descriptor}"
        with contextlib.suppress(FileNotFoundError):  # the owner has closed it since
            if os.readlink(path) != label:
                continue
            theirs = SharedFile(os.open(path, os.O_RDWR))
            # The owner may be this very process, and then `mine` is among its files.
            if not os.path.sameopenfile(theirs.descriptor, mine.descriptor) and is_same(theirs):
                return theirs
    return mine
