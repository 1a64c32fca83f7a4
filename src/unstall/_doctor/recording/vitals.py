"""What the system knows of this process. Where it does not say, the answer is zero or None."""

import os
import sys
import time
from typing import NamedTuple

import psutil

from unstall import _system
from unstall._system import kernel

_PATIENCE, _THOROUGH_PATIENCE = 1000, 50  # the pause after a reading, as a multiple of its cost
_FIRST_COST_SECONDS, _LEAST_PAUSE_SECONDS = 0.005, 0.25
_GROWTH = 32 << 20  # bytes
_BUSY_SHARE = 0.2  # of the busiest thread's CPU time
_BUSY_SECONDS = 0.1  # the system counts in ticks, and any thread may be charged a few
_FORK_CPU_SECONDS = 0.3  # a fork starts from none, and importing torch takes well over this


class Vitals(NamedTuple):
    private_bytes: int | None
    busy_threads: int | None


class Gauge:
    """Reading a large process's memory takes milliseconds, so it is read seldom, unless it is growing."""

    def __init__(self, thorough: bool) -> None:
        self._patience = _THOROUGH_PATIENCE if thorough else _PATIENCE
        self._read_at, self._cost = time.perf_counter(), _FIRST_COST_SECONDS
        self._private, self._faulted, self._grows = 0, 0, True

    def read(self, now: float) -> Vitals | None:
        """None if it is too soon."""
        pause = now - self._read_at
        if pause < _LEAST_PAUSE_SECONDS:
            return None
        if pause < self._patience * self._cost and not (self._grows and _faulted_bytes() > self._faulted + _GROWTH):
            return None
        start, before = time.thread_time(), self._private
        vitals = Vitals(_private_bytes(), _busy_threads())
        self._private, self._faulted = vitals.private_bytes or 0, _faulted_bytes()
        self._grows = self._private > before + _GROWTH / 2
        self._read_at, self._cost = now, time.thread_time() - start
        return vitals


def queued_seconds() -> float:
    """How long this thread has been ready to run, with no core to run on."""
    try:
        descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
    except OSError:
        return 0.0
    try:
        return int(os.read(descriptor, 96).split()[1]) / 1e9
    except (OSError, IndexError, ValueError):
        return 0.0
    finally:
        os.close(descriptor)


def _private_bytes() -> int | None:
    """The memory that this process shares with no other, less the batches that it has written."""
    try:
        with open("/proc/self/smaps_rollup") as file:
            sizes = {words[0]: int(words[1]) << 10 for words in map(str.split, file) if words[-1] == "kB"}
        return max(0, sizes["Private_Dirty:"] - sizes.get("Pss_Shmem:", 0))
    except (OSError, KeyError):
        return _system.private_bytes(os.getpid()) or None


def _faulted_bytes() -> int:
    """The pages that this process has touched for the first time, or copied. It costs next to nothing to ask."""
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt * resource.getpagesize()


def _busy_threads() -> int | None:
    """How many threads do a fair share of this process's computing."""
    try:
        used = [thread.user_time + thread.system_time for thread in psutil.Process().threads()]
    except (OSError, psutil.Error):
        return None
    least = max(_BUSY_SECONDS, _BUSY_SHARE * max(used, default=0.0))
    return max(1, sum(seconds > least for seconds in used))


def import_seconds() -> float:
    """The age of a worker that has only just become ready, unless it was forked."""
    if time.process_time() < _FORK_CPU_SECONDS:
        return 0.0
    try:
        born = psutil.Process().create_time()
        if sys.platform == "linux":  # which gives its boot time in whole seconds
            return max(0.0, time.clock_gettime(kernel.CLOCK_BOOTTIME) - (born - psutil.boot_time()))
        return max(0.0, time.time() - born)
    except (OSError, psutil.Error):
        return time.process_time()
