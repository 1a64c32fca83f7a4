"""Tells when the children that were forked while a batch was alive are gone.

Such a child maps the same memory, so the batch's buffer may not be reused just because the parent is done with it.
"""

import os
import threading
import weakref
from typing import Protocol


class Witness:
    """The reading end of a pipe whose other end only one child, and its descendants, hold."""

    def __init__(self, descriptor: int | None) -> None:
        self._descriptor = descriptor
        self._gone = False

    def __del__(self, close: object = os.close) -> None:
        if self._descriptor is not None:
            close(self._descriptor)  # type: ignore[operator]

    def child_is_gone(self) -> bool:
        if not self._gone and self._descriptor is not None:
            try:
                self._gone = os.read(self._descriptor, 1) == b""
            except BlockingIOError:
                return False
        return self._gone


class Exposed(Protocol):
    witnesses: list[Witness]


# Everything that the user can reach just now, and that a child would inherit.
exposed: "weakref.WeakSet[Exposed]" = weakref.WeakSet()
_forking = threading.local()


def _before_fork() -> None:
    _forking.writer = None
    if not (inherited := list(exposed)):
        return
    try:
        reader, _forking.writer = os.pipe()
        os.set_blocking(reader, False)
        witness = Witness(reader)
    except OSError:  # out of descriptors: assume that the child lives for ever
        witness = Witness(None)
    for item in inherited:
        item.witnesses = [*(old for old in item.witnesses if not old.child_is_gone()), witness]


def _in_parent() -> None:
    if _forking.writer is not None:
        os.close(_forking.writer)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=exposed.clear)
