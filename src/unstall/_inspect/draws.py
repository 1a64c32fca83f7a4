"""Tells whether loading a sample drew random numbers, without moving any generator.

``unstall.cache`` refuses a dataset that draws, since caching would freeze its augmentation.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from unstall._inspect.fingerprint import fingerprint_worker
from unstall._rng.generators import comparable_state, get_state, global_generators, set_state
from unstall._system import use_linux_features

# For messages, in the order of `global_generators`.
GLOBAL_NAMES = ("torch's global generator", "the random module", "NumPy's global generator")
# Reading a dataset's objects copies their pages into a worker. Past its budget, the walk still skims for generators.
_BUDGET_SECONDS = 0.01
# Where another thread may be what moved a generator, the first few samples are loaded twice and compared, and after
# that one in every so many. A dataset that tosses a coin passes the first few only once in 256 times.
_INITIAL_RETRIES = 8
_RETRY_INTERVAL = 16
# The low three bits of a Linux clock id that mean "the CPU time of one thread". The rest is the thread's id, inverted.
_THREAD_CPU_CLOCK = 6


class DrawDetector:
    """The global generators and those that one dataset stores.

    A cache's store makes one in each process that loads a sample, and keeps it.
    """

    def __init__(self, dataset: Any) -> None:
        self.pid = os.getpid()
        self.has_drawn = False  # set by the store: once the dataset has drawn, any later move is blamed on it
        self._generators = global_generators() + _stored_generators(dataset)
        self._has_searched_again = False
        self._unexplained_moves = 0

    def begin_check(self) -> "DrawCheck":
        """Note the generators' states, just before a sample is loaded."""
        return DrawCheck(self._generators)

    @contextlib.contextmanager
    def undoing_draws(self) -> Iterator[None]:
        """Undo what the block draws, unless another thread may have drawn too: it would get its numbers again."""
        cpu_times = _cpu_times_of_other_threads()
        states = list(map(get_state, self._generators))
        yield
        if _no_other_thread_ran_since(cpu_times):
            for generator, state in zip(self._generators, states, strict=True):
                set_state(generator, state)

    def have_grown(self, dataset: Any) -> bool:
        """Search the dataset again after its first load, and return whether that load stored a new generator.

        Later calls do not search, and return False.
        """
        if self._has_searched_again:
            return False
        known = set(map(id, self._generators))
        added = [generator for generator in _stored_generators(dataset) if id(generator) not in known]
        self._generators = self._generators + added  # a new list, since a check in another thread may hold the old one
        self._has_searched_again = True
        return bool(added)

    def should_retry(self) -> bool:
        """Count a move that another thread may have caused, and return whether to load the sample again to see."""
        self._unexplained_moves += 1
        return self._unexplained_moves <= _INITIAL_RETRIES or self._unexplained_moves % _RETRY_INTERVAL == 0


class DrawCheck:
    """The states of the generators, and the CPU times of other threads, from before one load. It serves that load."""

    def __init__(self, generators: list[Any]) -> None:
        self._generators = generators
        self._cpu_times = _cpu_times_of_other_threads()
        self._states = [comparable_state(generator) for generator in generators]

    def moved(self) -> str | None:
        """Name a generator that has moved, in words for a message. Returns None if none has."""
        for position, generator in enumerate(self._generators):
            if comparable_state(generator) == self._states[position]:
                continue
            if position < len(GLOBAL_NAMES):
                return GLOBAL_NAMES[position]
            return "a generator that it stores"
        return None

    def was_alone(self) -> bool:
        """Return True if no other thread can have drawn anything."""
        return _no_other_thread_ran_since(self._cpu_times)


def _stored_generators(dataset: Any) -> list[Any]:
    return fingerprint_worker([dataset], _BUDGET_SECONDS, hashing=False).generators


def _no_other_thread_ran_since(cpu_times: dict[int, int] | None) -> bool:
    return cpu_times is not None and cpu_times == _cpu_times_of_other_threads()


def _cpu_times_of_other_threads() -> dict[int, int] | None:
    """Return the nanoseconds that each has used, by its native id, or None if that cannot be known."""
    thread_ids = [thread.native_id for thread in threading.enumerate() if thread is not threading.current_thread()]
    if not thread_ids:
        return {}
    if sys.platform != "linux" or not use_linux_features() or None in thread_ids:
        return None
    return {thread_id: _cpu_time(thread_id) for thread_id in thread_ids if thread_id}


def _cpu_time(thread_id: int) -> int:
    # This is the clock that pthread_getcpuclockid would give, but that call crashes if the thread has just ended.
    clock_id = (~thread_id << 3) | _THREAD_CPU_CLOCK
    try:
        return time.clock_gettime_ns(clock_id)
    except OSError:  # the thread has ended, so give a value that equals no earlier one
        return time.monotonic_ns()
