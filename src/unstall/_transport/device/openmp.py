"""Keeps the copy of a batch on the thread that makes it.

torch splits a large copy over OpenMP threads, with a separate set of them for each thread that calls it. Those spin
when they are done, on the cores that the workers need.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator

import torch

# On Windows a function is looked up in one library. Elsewhere None searches the process, where torch has put OpenMP.
_LIBRARY = "libiomp5md" if sys.platform == "win32" else None


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Run torch's operations in this block on the calling thread alone. Other threads are not affected.

    ``torch.set_num_threads`` would not do: it also sets the number for every thread that starts later.
    """
    set_num_threads = _find_set_num_threads()
    previous = torch.get_num_threads()  # its first call on a thread sets OpenMP's number, so it must come first
    set_num_threads(1)
    try:
        yield
    finally:
        set_num_threads(previous)


@functools.cache
def _find_set_num_threads() -> Callable[[int], object]:
    """Find OpenMP's function, which acts on the calling thread alone. Without OpenMP, the result does nothing."""
    try:
        return ctypes.PyDLL(_LIBRARY).omp_set_num_threads  # PyDLL keeps the GIL, which a busy thread could take
    except (OSError, AttributeError):
        return lambda _count: None
