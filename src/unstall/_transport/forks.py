"""Tells when the children that were forked while a batch was alive are gone.

Such a child maps the same memory, so the batch's block may not be reused just because the parent is done with it. The
hooks here run at every fork, whoever makes it.
"""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Protocol


class ChildSentinel:
    """Tells whether one forked child and all its descendants have ended.

    It is the reading end of a pipe whose writing end only those processes hold. The slots that the child inherited own
    it. Without a descriptor, the child is taken to live for ever.
    """

    def __init__(self, descriptor: int | None) -> None:
        self._descriptor = descriptor
        self._gone = False

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self._descriptor is not None:
            close(self._descriptor)

    def is_gone(self) -> bool:
        """Whether the child has ended. It never waits."""
        if not self._gone and self._descriptor is not None:
            try:
                self._gone = os.read(self._descriptor, 1) == b""
            except BlockingIOError:
                return False
        return self._gone


def all_gone(children: list[ChildSentinel]) -> bool:
    """Whether every one of these children has ended."""
    return all(child.is_gone() for child in children)


class LentSlot(Protocol):
    """What this module needs of the arena's slots: a list to which each fork adds its child."""

    children: list[ChildSentinel]


# The slots of all arenas that the user can reach at this moment, and that a child would therefore inherit.
lent_slots: "weakref.WeakSet[LentSlot]" = weakref.WeakSet()
_forking = threading.local()  # holds the pipe's writing end for the length of a fork


def _before_fork() -> None:
    _forking.writer = None
    inherited = list(lent_slots)
    if not inherited:
        return
    try:
        reader, _forking.writer = os.pipe()
        os.set_blocking(reader, False)
        new_child = ChildSentinel(reader)
    except OSError:  # out of descriptors
        new_child = ChildSentinel(None)
    for slot in inherited:
        living = [child for child in slot.children if not child.is_gone()]
        slot.children = [*living, new_child]


def _in_parent() -> None:
    if _forking.writer is not None:
        os.close(_forking.writer)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=lent_slots.clear)
