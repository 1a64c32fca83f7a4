"""Keeps the copy of a batch on the thread that makes it.

torch splits a large copy over a team of OpenMP threads, one team for each thread that calls it. A team spins when it
is done, on the cores that the workers need.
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
    """torch's operations start no team in this block. Other threads are not affected.

    ``torch.set_num_threads`` would not do: it also sets the number for every thread that starts later.
    """
    set_count = _find_setter()
    before = torch.get_num_threads()  # its first call on a thread sets OpenMP's number, so it must come first
    set_count(1)
    try:
        yield
    finally:
        set_count(before)


@functools.cache
def _find_setter() -> Callable[[int], object]:
    """OpenMP's function that sets the calling thread's number. Where torch has no OpenMP, one that does nothing."""
    try:
        return ctypes.PyDLL(_LIBRARY).omp_set_num_threads  # PyDLL keeps the GIL, which a busy thread could take
    except (OSError, AttributeError):
        return lambda _count: None
