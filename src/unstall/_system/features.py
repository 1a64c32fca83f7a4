"""Chooses between the fast implementation, which needs Linux, and the portable one."""

import errno
import functools
import logging
import os
import select
import socket
import sys

from unstall._system import kernel

_LOG = logging.getLogger("unstall")
# These errors mean that something has run out for the moment. They do not tell whether the kernel has a feature.
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def use_linux_features() -> bool:
    """Whether to use memfd, packet sockets and a fork server. ``UNSTALL_PORTABLE=1`` turns them off."""
    if sys.platform != "linux" or os.environ.get("UNSTALL_PORTABLE") == "1":
        return False
    return _kernel_has_features()


@functools.cache
def _kernel_has_features() -> bool:
    """Try each feature once, since the kernel may be old or behind a seccomp filter."""
    feature = "memfd_create"
    try:
        os.close(kernel.memfd_create("unstall-probe"))
        feature = "packet sockets"
        for end in socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET):
            end.close()
        feature = "epoll"
        select.epoll().close()
    except OSError as error:
        if error.errno in _SHORTAGES:
            raise
        _LOG.warning("The kernel refuses %s (%s), so unstall uses its slower, portable pool.", feature, error.strerror)
        return False
    return True
