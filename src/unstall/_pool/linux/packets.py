"""Whole messages over Linux packet sockets.

Many processes can read or write one such socket with no lock, and one that is killed never leaves half a message.
"""

import array
import contextlib
import errno
import socket
from collections.abc import Sequence

from unstall._system import kernel, limits

_MAX_PACKET_BYTES = 32 << 10  # a longer message travels in a memfd of its own
_IN_FILE = b"\0"  # no pickle begins like this
_ANCILLARY = socket.CMSG_SPACE(4 * 253)  # Linux passes no more descriptors at once
# Plain integers: combining the enum's members takes longer than the system call.
_RECEIVE = int(socket.MSG_DONTWAIT | kernel.MSG_CMSG_CLOEXEC)
_SEND = int(socket.MSG_NOSIGNAL)
_SEND_NOW = int(socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
_TRUNCATED = int(socket.MSG_CTRUNC)


def pair() -> tuple[socket.socket, socket.socket]:
    """Two connected sockets, with as large a send buffer as the system allows, up to 4 MiB."""
    ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    for end in ends:
        end.setblocking(True)  # whatever socket.setdefaulttimeout says
        with contextlib.suppress(OSError):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
    return ends


def send(
    end: socket.socket, payload: bytes, wait: bool = True, descriptors: Sequence[int] = (), head: bytes = b""
) -> bool:
    """Send one message. Returns False if the socket is full and `wait` is not set.

    A message with a `head` must be read by `receive_with_head`.
    """
    flags = _SEND if wait else _SEND_NOW
    try:
        if len(payload) > _MAX_PACKET_BYTES:
            limits.check_file_size(len(payload))
            with open(kernel.memfd_create("unstall-message"), "wb") as file:
                file.write(payload)
                file.flush()
                _send_with(end, head + _IN_FILE, [*descriptors, file.fileno()], flags)
        elif descriptors:
            _send_with(end, head + payload, descriptors, flags)
        else:
            end.send(head + payload, flags)
    except BlockingIOError:
        return False
    return True


def _send_with(end: socket.socket, payload: bytes, descriptors: Sequence[int], flags: int) -> None:
    packed = array.array("i", descriptors)
    end.sendmsg([payload], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, packed)], flags)


def receive(end: socket.socket, descriptors: list[int] | None = None) -> bytes | None:
    """The next message, None if there is none yet, or no bytes if none will come. Never waits.

    Descriptors that came with the message are added to `descriptors`, and the caller must close them.
    """
    try:
        payload, ancillary, flags, _ = end.recvmsg(_MAX_PACKET_BYTES, _ANCILLARY, _RECEIVE)
    except BlockingIOError:
        return None
    except ConnectionResetError:
        return b""
    if ancillary or flags & _TRUNCATED:
        return _complete(payload, ancillary, flags, descriptors)
    return payload


def receive_with_head(end: socket.socket, head: memoryview, buffer: memoryview) -> bytes | None:
    """As `receive`. The kernel writes the head as it takes the message, so a kill cannot come between the two."""
    try:
        size, ancillary, flags, _ = end.recvmsg_into([head, buffer], _ANCILLARY, _RECEIVE)
    except BlockingIOError:
        return None
    except ConnectionResetError:
        return b""
    payload = bytes(buffer[: max(0, size - head.nbytes)])
    return _complete(payload, ancillary, flags, None)


def new_buffer() -> memoryview:
    """A buffer for `receive_with_head`, which holds any packet."""
    return memoryview(bytearray(_MAX_PACKET_BYTES))


def _complete(
    payload: bytes, ancillary: list[tuple[int, int, bytes]], flags: int, descriptors: list[int] | None
) -> bytes:
    """Take the descriptors that came with a packet, and read the message from its memfd if it travelled in one."""
    if flags & _TRUNCATED:
        raise OSError(errno.EMFILE, "Too many open files to talk to the DataLoader's workers")
    if ancillary:
        received = list(memoryview(ancillary[0][2]).cast("i"))
        if payload == _IN_FILE:
            with open(received.pop(), "rb") as file:
                file.seek(0)
                payload = file.read()
        if descriptors is not None:
            descriptors += received
    return payload
