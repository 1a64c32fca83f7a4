"""Keeps a forked child from freeing things whose release calls CUDA.

torch calls CUDA when it frees an event, GPU memory that had ``record_stream``, or pinned memory that a copy has read.
In a fork that call fails, inside a destructor, and the process aborts. So a child keeps all of ours for good, whoever
forked it. That costs nothing: they are the parent's.
"""

import ctypes
import os
import threading
import weakref

_kept: "weakref.WeakValueDictionary[int, object]" = weakref.WeakValueDictionary()  # by id
_forking = threading.local()  # holds strong references for the length of a fork


def keep_in_forks(value: object) -> None:
    """Keep every forked child from freeing this event or storage. This process frees it as usual.

    Give it a tensor's storage, not the tensor: a view keeps the memory when the tensor is gone.
    """
    _kept[id(value)] = value


def _before_fork() -> None:
    """Take the references here. By the child's own hook, Python has dropped what the other threads held."""
    references = _kept.valuerefs()  # unlike values(), safe while other threads add more
    _forking.held = [reference() for reference in references]


def _in_parent() -> None:
    _forking.held = None


def _in_child() -> None:
    # A reference that is never given up, since a global would be cleared when the child exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_forking.held))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
